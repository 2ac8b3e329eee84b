//! Recent usage: how it adds up and decays, whom it puts first, and how it is recovered.

use std::collections::BTreeMap;
use std::f64::consts::LN_2;
use std::time::Duration;

use crate::quotas::{eight, job};
use crate::support::driver::*;
use crate::support::*;
use fastrand::Rng;
use proptest::prelude::*;
use tightknit_scheduler::cluster::State::Granted;
use tightknit_scheduler::cluster::{Cluster, Command, Event};

const HALF_LIFE: u64 = 3600;
const COUNTING: &str = "preemption: false\nusage_half_life_seconds: 3600
queues: [{name: lab, queues: [{name: a}, {name: b}]}, {name: c, usage_half_life_seconds: 0}]";

fn of_user(user: &str, gpus: usize) -> String {
    job("a", gpus, &format!(r#", "user": "{user}""#))
}

/// Lets time pass as a service does, with a tick whenever the core asks for one.
fn pass_with_ticks(driver: &mut Driver, seconds: u64) {
    let end = driver.now + Duration::from_secs(seconds);
    while let Some(deadline) = driver.cluster.poll_deadline().filter(|&deadline| deadline <= end) {
        driver.now = driver.now.max(deadline);
        driver.send(Command::Tick).unwrap();
    }
    driver.now = end;
}

fn run(driver: &mut Driver, fields: &str, seconds: u64) {
    let name = format!("past{}", driver.stored.len());
    assert_eq!(driver.ask(&name, fields), Granted);
    pass_with_ticks(driver, seconds);
    driver.release(&name);
}

fn gpu_seconds(driver: &Driver, queue: &str) -> Option<f64> {
    driver.cluster.recent_gpu_time(queue, driver.now).map(|time| time.as_secs_f64())
}

/// The GPU-seconds that are left of one GPU's run from `start` to `end`, at the time `now`.
fn decayed(start: u64, end: u64, now: u64) -> f64 {
    let left_of = |time: u64| 0.5_f64.powf((now - time) as f64 / HALF_LIFE as f64);
    (left_of(end) - left_of(start)) * HALF_LIFE as f64 / LN_2
}

#[track_caller]
fn assert_near(actual: Option<f64>, expected: f64) {
    assert!((actual.unwrap() - expected).abs() < 0.5, "{actual:?} is not {expected}");
}

/// Restarts from what a store keeps: only the last record of each queue's usage and of each
/// allocation, with the allocations in no order of time.
fn recover(driver: &mut Driver) {
    let mut records = BTreeMap::new();
    for event in &driver.stored {
        let key = match event {
            Event::Queues(_) => (0, String::new()),
            Event::RecentUsage(queue, _) => (1, queue.to_string()),
            Event::Node(name, _) => (2, name.to_string()),
            Event::Allocation(allocation) => (3, allocation.id.to_string().chars().rev().collect()),
            _ => continue,
        };
        records.insert(key, event.clone());
    }
    driver.cluster = Cluster::default();
    for event in records.into_values() {
        driver.cluster.apply(event);
    }
    driver.send(Command::Resume).unwrap();
}

#[test]
fn usage_halves_with_each_half_life() {
    let mut driver = eight(COUNTING);
    run(&mut driver, &of_user("ann", 4), 600);
    let at_release = gpu_seconds(&driver, "a").unwrap();
    assert_near(Some(at_release), 4.0 * decayed(0, 600, 600));
    for part in [0.5, 0.25, 0.125] {
        pass_with_ticks(&mut driver, HALF_LIFE);
        assert_near(gpu_seconds(&driver, "a"), at_release * part);
        assert_near(gpu_seconds(&driver, "lab"), at_release * part);
    }
    assert_eq!([gpu_seconds(&driver, "b"), gpu_seconds(&driver, "c")], [Some(0.0), None]);
}

#[test]
fn ticks_are_asked_for_only_while_they_can_matter() {
    let mut driver = eight(COUNTING);
    driver.ask("running", &job("a", 8, ""));
    assert_eq!(driver.cluster.poll_deadline(), None);
    driver.ask("waiting", &job("b", 1, ""));
    assert_eq!(driver.cluster.poll_deadline(), Some(Duration::from_secs(60)));

    pass_with_ticks(&mut driver, 90);
    driver.release("waiting");
    driver.release("running");
    assert_eq!(driver.cluster.poll_deadline(), Some(Duration::from_secs(120)));
    pass_with_ticks(&mut driver, 30);
    assert_eq!(driver.cluster.poll_deadline(), None);
}

#[test]
fn a_tick_updates_a_bounded_number_of_accounts_and_the_next_goes_on() {
    let mut driver = eight(COUNTING);
    for user in 0..2100 {
        driver.ask(&user.to_string(), &of_user(&user.to_string(), 8));
        driver.now += Duration::from_millis(20);
        driver.release(&user.to_string());
    }
    driver.ask("last", &job("b", 1, ""));
    driver.now = Duration::from_secs(60);
    for expected in [&["lab", "a"][..], &["b"]] {
        driver.stored.clear();
        // A waiting job keeps the ticks coming after the releases are in records.
        driver.ask(&format!("before {}", expected[0]), &job("c", 8, ""));
        driver.send(Command::Tick).unwrap();
        let updated = driver.stored.iter().filter_map(|event| match event {
            Event::RecentUsage(queue, _) => Some(&**queue),
            _ => None,
        });
        assert_eq!(Vec::from_iter(updated), expected);
    }
}

#[test]
fn a_new_file_keeps_the_usage_of_the_queues_that_still_count() {
    let before = 4.0 * decayed(0, 600, 600);
    for (name, file, usage) in [
        ("the queue moves", "usage_half_life_seconds: 3600\nqueues: [{name: a}]", Some(before)),
        ("its half-life changes", "queues: [{name: a, usage_half_life_seconds: 60}]", Some(before)),
        ("it stops counting", "queues: [{name: a}]", None),
        ("it is removed", "usage_half_life_seconds: 3600\nqueues: [{name: b}]", None),
    ] {
        let mut driver = eight(COUNTING);
        run(&mut driver, &job("a", 4, ""), 600);
        driver.queues(file).unwrap();
        recover(&mut driver);
        assert_eq!(gpu_seconds(&driver, "a").map(f64::round), usage.map(f64::round), "{name}");

        driver.queues(COUNTING).unwrap();
        recover(&mut driver);
        assert_near(gpu_seconds(&driver, "a"), usage.unwrap_or(0.0));
    }
}

/// The order in which some requests are granted, where each needs the whole node.
fn order_of_service(driver: &mut Driver, requests: &[(&'static str, String)]) -> Vec<&'static str> {
    assert_eq!(driver.ask("in the way", &job("c", 8, "")), Granted);
    for (name, fields) in requests {
        driver.ask(name, fields);
    }
    pass_with_ticks(driver, 1);
    driver.release("in the way");
    let mut order = Vec::new();
    while let Some((name, _)) = requests.iter().find(|(name, _)| driver.state(name) == Granted) {
        order.push(*name);
        driver.release(name);
    }
    order
}

#[test]
fn the_queue_that_has_lately_used_less_goes_first() {
    const EQUAL: &str = "{name: a, guaranteed: 4}, {name: b, guaranteed: 4}";
    const A_LARGER: &str = "{name: a, guaranteed: 6}, {name: b, guaranteed: 2}";
    const A_ALONE: &str = "{name: a, guaranteed: 4}, {name: b}";
    // `a` runs on 8 GPUs, time passes, and then `b` runs on 8 GPUs. All in seconds.
    for (name, half_life, siblings, [a_runs, gap, b_runs], first) in [
        ("without a half-life, age decides", 0, EQUAL, [600, 0, 300], "a1"),
        ("more usage goes later", HALF_LIFE, EQUAL, [600, 0, 300], "b"),
        ("old usage counts less", HALF_LIFE, EQUAL, [600, 2 * HALF_LIFE, 300], "a1"),
        ("usage is measured by the guarantee", HALF_LIFE, A_LARGER, [600, 0, 300], "a1"),
        ("usage never keeps a queue from its guarantee", HALF_LIFE, A_ALONE, [6000, 0, 1], "a1"),
    ] {
        let mut driver = eight(&format!(
            "preemption: false\nusage_half_life_seconds: {half_life}\nqueues: [{siblings}, {{name: c}}]"
        ));
        run(&mut driver, &job("a", 8, ""), a_runs);
        pass_with_ticks(&mut driver, gap);
        run(&mut driver, &job("b", 8, ""), b_runs);
        // The oldest request holds the reservation, so the order shows in the other two.
        let requests = [("head", job("c", 8, "")), ("a1", job("a", 8, "")), ("b", job("b", 8, ""))];
        let mut order = order_of_service(&mut driver, &requests);
        order.retain(|&name| name != "head");
        assert_eq!(order[0], first, "{name}");
    }
}

#[test]
fn the_user_who_has_lately_used_less_goes_first() {
    // Ann runs on 8 GPUs, time passes, and then Bob does. Cy has never run. All in seconds.
    for (name, [ann_runs, gap, bob_runs], anns_priority, restarts, expected) in [
        ("less usage goes first", [600, 0, 300], 0, false, ["cy", "bob", "ann"]),
        ("also after a restart", [600, 0, 300], 0, true, ["cy", "bob", "ann"]),
        ("old usage counts less", [600, 2 * HALF_LIFE, 300], 0, false, ["cy", "ann", "bob"]),
        ("priority comes before usage", [600, 0, 300], 1, false, ["ann", "cy", "bob"]),
        (
            "forgotten usage leaves it to age",
            [1, 40 * HALF_LIFE, 300],
            0,
            false,
            ["ann", "cy", "bob"],
        ),
    ] {
        let mut driver = eight(COUNTING);
        run(&mut driver, &of_user("ann", 8), ann_runs);
        pass_with_ticks(&mut driver, gap);
        run(&mut driver, &of_user("bob", 8), bob_runs);
        if restarts {
            recover(&mut driver);
        }
        let urgency = format!(r#", "priority": {anns_priority}"#);
        let requests = [
            ("head", job("c", 8, "")),
            ("ann", of_user("ann", 8) + &urgency),
            ("bob", of_user("bob", 8)),
            ("cy", of_user("cy", 8)),
        ];
        let mut order = order_of_service(&mut driver, &requests);
        order.retain(|&name| name != "head");
        assert_eq!(order, expected, "{name}");
    }
}

/// Plays random grants, releases, waits, reloads and restarts. After each step, every account must
/// equal the sum over the jobs that have run.
fn check_against_the_jobs(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let mut driver = Driver::with("n", &tree(8, &[]));
    // A real clock, whose large numbers cost the sums some precision.
    driver.now = Duration::from_secs(1_800_000_000);
    // With preemption, notices replace the records of running jobs too.
    let file = COUNTING.replace("preemption: false", "");
    driver.queues(&file).unwrap();
    let mut names = Vec::new();
    for step in 0..80 {
        match rng.u8(..10) {
            0..3 => {
                let queue = rng.choice(["a", "b"]).unwrap();
                let user = rng.u8(..3);
                let more = format!(r#", "user": "u{user}", "priority": {}"#, rng.u8(..2));
                names.push(step.to_string());
                driver.ask(&step.to_string(), &job(queue, rng.usize(1..5), &more));
            }
            3 | 4 if !names.is_empty() => driver.release(rng.choice(&names).unwrap()),
            5 => recover(&mut driver),
            6 => driver.queues(&format!("backfill_seconds: {step}\n{file}")).unwrap(),
            // Downtime, in which no tick comes.
            7 => driver.now += Duration::from_secs(rng.u64(..HALF_LIFE)),
            _ => pass_with_ticks(&mut driver, rng.u64(..300)),
        }

        let now = driver.now.as_secs();
        let mut by_user: BTreeMap<_, f64> = BTreeMap::new();
        for job in names.iter().map(|name| driver.get(name)) {
            let Some(granted_ms) = job.granted_ms else { continue };
            let end = job.released_ms.map_or(now, |released_ms| released_ms / 1000);
            let account = (job.spec.queue_name(), job.spec.user.clone().unwrap());
            *by_user.entry(account).or_default() +=
                job.spec.gpus as f64 * decayed(granted_ms / 1000, end, now);
        }
        assert_near(gpu_seconds(&driver, "lab"), by_user.values().sum());
        for ((queue, user), expected) in by_user {
            let usage = driver.cluster.recent_usage(queue, driver.now).unwrap();
            let gpu_ms = usage.users.get(&user).copied().unwrap_or(0);
            assert_near(Some(gpu_ms as f64 / 1000.0), expected);
        }
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn any_history_counts_each_gpu_second_once(seed: u64) {
        check_against_the_jobs(seed);
    }
}
