//! A pause of the service moves leases, notices and agents' deadlines on by its length.

use std::time::Duration;

use tightknit_scheduler::cluster::{Command, Event, NodeAdmission, NodeName, State};

use crate::support::driver::*;
use crate::support::*;

/// A timer of 30 s on node `a`, and how to tell that it has fired.
struct Case {
    name: &'static str,
    start: fn(&mut Driver),
    has_fired: fn(&Driver) -> bool,
}

const LEASE: Case = Case {
    name: "lease",
    start: |driver| assert_eq!(driver.ask("job", r#""ttl_seconds": 30"#), State::Granted),
    has_fired: |driver| driver.state("job") == State::Expired,
};
const NOTICE: Case = Case {
    name: "notice",
    start: |driver| {
        driver.ask("job", "");
        driver.admit("a", NodeAdmission::Draining(30));
    },
    has_fired: |driver| driver.state("job") == State::Preempted,
};
const AGENT: Case = Case {
    name: "agent",
    start: |driver| driver.report("a", |_| {}).unwrap(),
    has_fired: |driver| driver.cluster.node(&NodeName::new("a").unwrap()).unwrap().health.silent,
};
const RUN_LIMIT: Case = Case {
    name: "run limit",
    start: |driver| assert_eq!(driver.ask("job", r#""max_run_seconds": 30"#), State::Granted),
    has_fired: |driver| driver.state("job") == State::Expired,
};

/// The seconds that a timer has left after it has run for 20 s and is then interrupted.
fn seconds_left(case: &Case, interrupt: fn(&mut Driver)) -> u64 {
    let mut driver = Driver::with("a", &tree(2, &[]));
    // An earlier pause must not matter to a later timer.
    driver.pause(500);
    (case.start)(&mut driver);
    driver.pass(20);
    interrupt(&mut driver);
    let fires_now = |_: &u64| {
        driver.pass(1);
        (case.has_fired)(&driver)
    };
    (1..100).find(fires_now).unwrap()
}

#[test]
fn each_timer_keeps_what_can_be_known_to_be_left_of_it() {
    let two_pauses = |driver: &mut Driver| {
        driver.pause(3);
        driver.pause(4);
    };
    let restart = |driver: &mut Driver| driver.restart(7);
    let reload = |driver: &mut Driver| {
        let left = driver.cluster.time_left(driver.now);
        driver.restart(7);
        driver.send(Command::SetTimeLeft(left)).unwrap();
    };
    for (case, expected) in [
        (LEASE, [10, 30, 10]),
        (NOTICE, [10, 10, 10]),
        (AGENT, [10, 30, 10]),
        (RUN_LIMIT, [3, 3, 3]),
    ] {
        let left = [two_pauses, restart, reload].map(|interrupt| seconds_left(&case, interrupt));
        assert_eq!(left, expected, "{}", case.name);
    }
}

#[test]
fn a_notice_gets_no_more_than_its_grace_if_the_downtime_is_overestimated() {
    let overestimate =
        |driver: &mut Driver| driver.send(Command::Postpone(Duration::from_secs(400))).unwrap();
    assert_eq!(seconds_left(&NOTICE, overestimate), 30);
}

fn many_agents_and_leases(count: usize) -> Driver {
    let mut driver = Driver::default();
    for index in 0..count {
        let name = format!("n{index}");
        driver.register(&name, tree(1, &[])).unwrap();
        driver.report(&name, |_| {}).unwrap();
        driver.ask(&name, r#""ttl_seconds": 30"#);
    }
    driver
}

#[test]
fn a_pause_is_one_event_for_all_leases_and_agents() {
    let driver = many_agents_and_leases(20);
    let pause = Duration::from_secs(5);
    let events = driver.cluster.decide(Command::Postpone(pause), pause).unwrap();
    assert_eq!(events, [Event::Postponed(pause)]);
}

#[test]
fn a_bounded_tick_fires_a_few_timers_and_leaves_the_rest_due() {
    let mut driver = many_agents_and_leases(150);
    driver.now = Duration::from_secs(40);
    let expired_and_silent = |driver: &Driver| {
        let expired = driver.cluster.live_from(0).filter(|job| job.state == State::Expired);
        let silent = driver.cluster.nodes_from(None).filter(|node| node.health.silent);
        (expired.count(), silent.count())
    };
    driver.send(Command::TickUpTo(Duration::from_secs(29))).unwrap();
    assert_eq!(expired_and_silent(&driver), (0, 0));

    for fired in [64, 128, 150] {
        assert!(driver.cluster.poll_deadline().is_some_and(|due| due <= driver.now));
        driver.send(Command::TickUpTo(driver.now)).unwrap();
        assert_eq!(expired_and_silent(&driver), (fired, fired));
    }
}
