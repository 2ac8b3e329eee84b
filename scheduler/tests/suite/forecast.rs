//! The expected start of waiting allocations.

use tightknit_scheduler::cluster::State;

use crate::support::driver::*;
use crate::support::*;

fn expected_start(driver: &Driver, name: &str) -> Option<u64> {
    let wait = driver.cluster.explain_wait(driver.get(name), driver.now)?;
    wait.expected_start.map(|start| start.as_secs())
}

fn wait(driver: &mut Driver, name: &str, gpus: usize, run_seconds: u32) {
    driver.ask(name, &format!(r#""gpus": {gpus}, "max_run_seconds": {run_seconds}, "wait": true"#));
}

#[test]
fn allocations_of_one_size_start_when_they_were_expected_to() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let gpus = [1, 2, 4][random.usize(..3)];
        let mut driver = Driver::with("a b c", &tree(4, &[]));
        let names = Vec::from_iter((0..12 / gpus + 16).map(|number| number.to_string()));
        for name in &names {
            wait(&mut driver, name, gpus, random.u32(1..100));
        }
        let waiting = &names[12 / gpus..];
        let expected = Vec::from_iter(waiting.iter().map(|name| expected_start(&driver, name)));

        // Each allocation runs until its limit, and is released at once.
        while driver.state(names.last().unwrap()) == State::Queued {
            driver.pass(1);
            for name in &names {
                if driver.state(name) == State::Expired {
                    driver.release(name);
                }
            }
        }
        let starts = waiting.iter().map(|name| driver.get(name).granted_ms.map(|ms| ms / 1000));
        assert_eq!(Vec::from_iter(starts), expected, "seed {seed}");
    }
}

#[test]
fn a_gang_waits_for_its_last_node_and_nobody_has_a_start_behind_an_unlimited_one() {
    let mut driver = Driver::with("a b", &tree(4, &[]));
    wait(&mut driver, "short", 4, 100);
    wait(&mut driver, "long", 4, 300);
    driver.ask("gang", r#""gpus": 4, "containers": 2, "max_run_seconds": 1000, "wait": true"#);
    driver.ask("unlimited", r#""gpus": 4, "containers": 2, "wait": true"#);
    wait(&mut driver, "last", 4, 5000);
    let starts = ["gang", "unlimited", "last"].map(|name| expected_start(&driver, name));
    assert_eq!(starts, [Some(300), Some(1300), None]);
}

#[test]
fn the_work_is_bounded_however_long_the_line_is() {
    let mut driver = Driver::with("a", &tree(1, &[]));
    driver.is_unchecked = true;
    for number in 0..500 {
        wait(&mut driver, &number.to_string(), 1, 10);
    }
    let steps_for = |name: &str| {
        let before = driver.cluster.steps();
        (expected_start(&driver, name), driver.cluster.steps() - before)
    };
    let (start, steps_at_16) = steps_for("16");
    assert_eq!(start, Some(160));
    let (start, steps_at_499) = steps_for("499");
    assert_eq!(start, None);
    assert!(steps_at_499 < steps_at_16, "{steps_at_499} and {steps_at_16}");
}
