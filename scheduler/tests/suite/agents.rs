//! Nodes with an agent: silence is not release, and one bad GPU costs only itself.

use crate::support::driver::*;
use crate::support::*;
use tightknit_scheduler::cluster::{Command, NodeName, State};

fn watched(names: &str) -> Driver {
    let mut driver = Driver::with(names, &pairs_on_two_sockets());
    for name in names.split(' ') {
        driver.report(name, |_| {}).unwrap();
    }
    driver
}

fn busy(driver: &mut Driver, name: &str, gpus: &str) {
    driver.report(name, |report| report.busy = gpus.parse().unwrap()).unwrap();
}

#[test]
fn released_gpus_come_back_only_after_a_later_look_finds_them_idle() {
    let mut driver = watched("a");
    driver.ask("old", r#""gpus": 8"#);
    driver.ask("new", r#""gpus": 8, "wait": true"#);
    driver.release("old");
    assert!(
        driver.reason("new").contains("1 has GPUs of an ended job that are not yet reported idle")
    );
    driver.report("a", |report| report.release_epoch = 0).unwrap();
    driver.report("a", |report| report.release_epoch = 9).unwrap();
    driver.restart(1000);
    busy(&mut driver, "a", "3");
    assert_eq!(driver.state("new"), State::Queued);
    driver.report("a", |_| {}).unwrap();
    assert_eq!(driver.state("new"), State::Granted);
}

#[test]
fn an_expired_gang_is_released_once_every_node_is_idle_or_confirmed() {
    let mut driver = watched("a b");
    driver.ask("gang", r#""gpus": 8, "containers": 2, "ttl_seconds": 5"#);
    driver.report("a", |_| {}).unwrap();
    driver.pass(5);
    driver.report("a", |_| {}).unwrap();
    busy(&mut driver, "b", "0");
    assert_eq!(driver.state("gang"), State::Expired);
    driver.send(Command::Confirm(NodeName::new("b").unwrap())).unwrap();
    assert_eq!(
        (driver.state("gang"), driver.get("gang").ended_as),
        (State::Released, Some(State::Expired))
    );
    assert_eq!(driver.ask("next", r#""gpus": 8, "containers": 2"#), State::Granted);
}

#[test]
fn a_process_that_is_back_holds_its_expired_gang_again() {
    let mut driver = watched("a b");
    driver.ask("gang", r#""gpus": 8, "containers": 2, "ttl_seconds": 5"#);
    driver.pass(5);
    driver.report("a", |_| {}).unwrap();
    busy(&mut driver, "a", "0");
    driver.report("b", |_| {}).unwrap();
    assert_eq!(driver.state("gang"), State::Expired);
}

#[test]
fn an_agents_new_node_takes_no_job_before_its_first_report() {
    let mut driver = watched("a");
    driver.ask("first", r#""gpus": 8"#);
    driver.ask("second", r#""gpus": 2, "wait": true"#);
    driver
        .send(Command::RegisterByAgent(NodeName::new("b").unwrap(), pairs_on_two_sockets().into()))
        .unwrap();
    assert_eq!(driver.state("second"), State::Queued);
    busy(&mut driver, "b", "0-5");
    assert_eq!(driver.place("second"), "b:6,7");
}

#[test]
fn a_faulty_or_busy_gpu_leaves_the_pool_alone_and_returns() {
    let mut driver = watched("a");
    driver.ask("job", r#""gpus": 2"#);
    driver
        .report("a", |report| {
            report.faults.extend([(1, "Xid 79".into()), (2, "Xid 48".into())]);
            report.busy = "0,4".parse().unwrap();
        })
        .unwrap();
    assert_eq!(
        driver.cluster.explain_faults(driver.get("job")),
        ["GPU 1 of node a is faulty: Xid 79"]
    );
    assert!(driver.refusal(r#""gpus": 5"#).contains("1 has a GPU that is busy"));
    assert!(driver.refusal(r#""gpus": 6"#).contains("1 has a faulty GPU"));
    assert_eq!(driver.ask("six", r#""gpus": 6, "wait": true"#), State::Queued);
    driver.ask("pair", r#""gpus": 2"#);
    assert_eq!(driver.place("pair"), "a:6,7");
    driver.release("pair");
    driver.report("a", |_| {}).unwrap();
    assert_eq!(driver.state("six"), State::Granted);
}

#[test]
fn a_silent_node_takes_no_job_and_frees_none_and_downtime_does_not_count() {
    let mut driver = watched("a");
    driver.ask("job", r#""gpus": 2"#);
    driver.restart(1000);
    driver.pass(29);
    assert_eq!(driver.ask("second", r#""gpus": 1"#), State::Granted);
    driver.pass(1);
    assert!(driver.refusal(r#""gpus": 1"#).contains("1 has a silent agent"));
    assert_eq!(
        (driver.state("job"), driver.cluster.explain_faults(driver.get("job")).len()),
        (State::Granted, 1)
    );
    driver.send(Command::ForgetAgent(NodeName::new("a").unwrap())).unwrap();
    driver.release("job");
    assert_eq!(driver.ask("third", r#""gpus": 7"#), State::Granted);
}

#[test]
fn a_victim_that_is_slow_to_leave_costs_no_second_victim() {
    let mut driver = watched("a b");
    driver.queues("grace_seconds: 1\nqueues: [{name: default}]").unwrap();
    for name in ["x", "y"] {
        driver.ask(name, r#""gpus": 8"#);
    }
    driver.ask("urgent", r#""gpus": 8, "priority": 1, "wait": true"#);
    driver.pass(1);
    let victim = driver.noticed();
    let node = driver.get(&victim).containers[0].node.to_string();
    driver.release(&victim);
    busy(&mut driver, &node, "0-7");
    driver.pass(5);
    assert_eq!((driver.noticed().as_str(), driver.state("urgent")), ("", State::Queued));
    driver.report(&node, |_| {}).unwrap();
    assert_eq!(driver.state("urgent"), State::Granted);
}

#[test]
fn released_allocations_are_forgotten_after_a_week() {
    let mut driver = Driver::with("a", &pairs_on_two_sockets());
    for (name, seconds) in [("old", 3 * 86_400), ("recent", 5 * 86_400), ("new", 0)] {
        driver.ask(name, "");
        driver.release(name);
        driver.pass(seconds);
    }
    assert_eq!(
        ["old", "recent"].map(|name| driver.cluster.allocation(&id(name)).is_some()),
        [false, true]
    );
}
