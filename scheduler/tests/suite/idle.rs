//! GPUs that are held but idle: how they are shown, and the notice that a queue can give for them.

use std::time::Duration;

use tightknit_scheduler::cluster::{
    Cause, Event, GpuUtilization, Interruption, NodeAdmission, NodeName, State,
};

use crate::support::driver::*;
use crate::support::*;

const QUEUES: &str = "
grace_seconds: 20
queues:
- name: lab
  max_idle_seconds: 100
  queues: [{name: default}, {name: exempt, max_idle_seconds: 0}]";

/// Reports each GPU's percentage and idle seconds, from GPU 0 on.
fn report(driver: &mut Driver, node: &str, gpus: &[(u8, u64)]) {
    let reported = driver.report(node, |report| {
        for (gpu, &(percent, idle_seconds)) in gpus.iter().enumerate() {
            let idle_time = Duration::from_secs(idle_seconds);
            report.utilization.insert(gpu, GpuUtilization { percent, idle_time });
        }
    });
    reported.unwrap();
}

/// The percentage, the idle seconds and the idle GPUs.
fn utilization(driver: &Driver, name: &str) -> Option<(u8, u64, usize)> {
    let found = driver.cluster.utilization(driver.get(name))?;
    Some((found.percent, found.idle_time.as_secs(), found.idle_gpus))
}

#[test]
fn only_what_was_measured_since_the_grant_counts() {
    let mut driver = Driver::with("a", &tree(2, &[]));
    report(&mut driver, "a", &[(0, 5000), (0, 5000)]);
    driver.pass(1);
    driver.ask("job", r#""gpus": 2"#);
    assert_eq!(utilization(&driver, "job"), None);

    driver.pass(12);
    driver.stored.clear();
    report(&mut driver, "a", &[(0, 5013), (0, 5013)]);
    assert_eq!(utilization(&driver, "job"), Some((0, 12, 2)));
    let is_unstored =
        |event: &Event| matches!(event, Event::Utilization(..) | Event::Heartbeat(..));
    assert!(driver.stored.iter().all(is_unstored));

    report(&mut driver, "a", &[(95, 0), (0, 5013)]);
    assert_eq!(utilization(&driver, "job"), Some((48, 0, 1)));
    let node = driver.cluster.node(&NodeName::new("a").unwrap()).unwrap();
    let [idle] = node.idle[..] else { panic!("{:?}", node.idle) };
    assert_eq!((idle.queue, idle.gpus), (Some("default"), set("1")));

    report(&mut driver, "a", &[(0, 5013)]);
    assert_eq!(utilization(&driver, "job"), None, "one GPU cannot be measured");
    report(&mut driver, "a", &[(0, 5013), (0, 5013)]);
    driver.pass(31);
    assert_eq!(utilization(&driver, "job"), None, "the agent is silent");
}

#[test]
fn a_gang_gets_notice_once_all_its_gpus_have_been_idle_for_the_limit() {
    let mut driver = Driver::with("a b c", &tree(1, &[]));
    driver.queues(QUEUES).unwrap();
    driver.ask("exempt", r#""queue": "exempt", "node": "c""#);
    driver.ask("gang", r#""containers": 2"#);
    driver.pass(500);
    report(&mut driver, "c", &[(0, 500)]);
    for (idle_on_b, noticed) in [(99, ""), (100, "gang")] {
        report(&mut driver, "b", &[(0, idle_on_b)]);
        report(&mut driver, "a", &[(0, 500)]);
        assert_eq!(driver.noticed(), noticed);
    }

    // No pending allocation needs this notice, and yet it stays, through work and a restart.
    report(&mut driver, "a", &[(90, 0)]);
    driver.restart(0);
    driver.pass(19);
    assert_eq!((driver.state("gang"), driver.noticed().as_str()), (State::Granted, "gang"));
    driver.pass(1);
    assert_eq!(driver.state("gang"), State::Preempted);
    driver.release("gang");
    let interruption = driver.get("gang").interruption.as_deref();
    assert_eq!(interruption, Some(&Interruption::Notice(Cause::Idle)));
}

#[test]
fn a_released_allocation_keeps_what_cut_it_short() {
    type Interrupt = fn(&mut Driver);
    let cases: [(&str, Interrupt, Option<&str>); 6] = [
        ("", |_| {}, None),
        ("", |driver| driver.admit("a", NodeAdmission::Draining(9)), Some("node was drained")),
        (r#""max_run_seconds": 5"#, |driver| driver.pass(5), Some("`max_run_seconds` have passed")),
        (
            r#""ttl_seconds": 5, "max_run_seconds": 6"#,
            |driver| {
                driver.pass(5);
                driver.pass(5);
            },
            Some("lease was not renewed"),
        ),
        ("", |driver| driver.pass(31), Some("the agent of node a was silent")),
        (
            "",
            |driver| driver.report("a", |all| all.faults = [(0, "Xid 79".into())].into()).unwrap(),
            Some("GPU 0 of node a was faulty"),
        ),
    ];
    for (fields, interrupt, cause) in cases {
        let mut driver = Driver::with("a", &tree(1, &[]));
        report(&mut driver, "a", &[]);
        driver.ask("job", fields);
        interrupt(&mut driver);
        driver.release("job");
        match (driver.cluster.explain_ending(driver.get("job"), driver.now), cause) {
            (Some(reason), Some(cause)) => assert!(reason.contains(cause), "{reason}"),
            (reason, cause) => assert_eq!(reason.as_deref(), cause),
        }
    }
}
