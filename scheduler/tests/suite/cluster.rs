//! The core, on a fake clock.

use crate::support::driver::*;
use crate::support::*;
use tightknit_scheduler::Require;
use tightknit_scheduler::cluster::{
    AllocationSpec, Command, Event, NodeAdmission, NodeName, NodeSettings, Refusal, State,
};
use tightknit_topology::Topology;

fn with_uuids(uuids: &[&str]) -> Topology {
    with_gpu_field(&tree(uuids.len(), &[]), "uuid", |gpu| uuids[gpu].into())
}

#[test]
fn a_job_goes_to_the_cheapest_node_and_among_equals_the_fullest() {
    let mut driver = Driver::default();
    driver.register("a-simulated", tree(4, &[(4, "NV36")]).into_simulated()).unwrap();
    driver.register("a-pcie", tree(4, &[(4, "PIX")])).unwrap();
    driver.register("b-large", tree(8, &[(8, "NV18")])).unwrap();
    driver.register("c-small", tree(4, &[(4, "NV18")])).unwrap();
    for (job, node) in [("1", "c-small"), ("2", "b-large"), ("3", "b-large"), ("4", "a-pcie")] {
        assert_eq!(
            driver.allocate(job, AllocationSpec::new(4)).unwrap().containers[0].node.to_string(),
            node
        );
    }
}

#[test]
fn a_refusal_counts_nodes_by_reason() {
    let mut driver = Driver::default();
    let nvlink = || spec(4, |spec| spec.require = Some(Require::Nvlink));
    assert_eq!(
        driver.allocate("x", nvlink()).unwrap_err().to_string(),
        "0 of 0 nodes fit: no node is registered"
    );
    driver.register("a", tree(2, &[])).unwrap();
    driver.register("b", tree(3, &[])).unwrap();
    driver.register("c", pairs_on_two_sockets()).unwrap();
    assert_eq!(
        driver.allocate("x", nvlink()).unwrap_err().to_string(),
        "0 of 3 nodes fit: 2 have under 4 free GPUs, 1 has no NVLink set of 4"
    );
    assert!(matches!(
        driver.allocate("x", spec(9, |spec| spec.wait = true)),
        Err(Refusal::NeverFits(_))
    ));
}

#[test]
fn waiting_jobs_are_served_by_priority_then_age() {
    let mut driver = Driver::default();
    driver.register("a", tree(2, &[])).unwrap();
    driver.allocate("running", AllocationSpec::new(2)).unwrap();
    for (job, priority) in [("old", 0), ("young", 0), ("urgent", 1), ("withdrawn", 2)] {
        let queued = driver.allocate(
            job,
            spec(2, |spec| {
                spec.wait = true;
                spec.priority = priority;
            }),
        );
        assert_eq!(queued.unwrap().state, State::Queued);
    }
    driver.send(Command::Release(id("withdrawn"))).unwrap();
    driver.send(Command::Release(id("running"))).unwrap();
    assert_eq!(["urgent", "old"].map(|job| driver.state(job)), [State::Granted, State::Queued]);
    driver.register("b", tree(2, &[])).unwrap();
    assert_eq!(["old", "young"].map(|job| driver.state(job)), [State::Granted, State::Queued]);
}

#[test]
fn an_expired_job_keeps_its_gpus_and_downtime_does_not_count() {
    let mut driver = Driver::default();
    driver.register("a", tree(1, &[])).unwrap();
    driver.allocate("job", spec(1, |spec| spec.ttl_seconds = Some(10))).unwrap();
    driver.pass(9);
    driver.send(Command::Renew(id("job"))).unwrap();
    driver.pass(9);
    driver.restart(1000);
    driver.pass(9);
    assert_eq!(driver.state("job"), State::Granted);
    driver.pass(1);
    assert_eq!((driver.state("job"), driver.cluster.poll_deadline()), (State::Expired, None));
    assert!(matches!(
        driver.send(Command::Renew(id("job"))),
        Err(Refusal::NotGranted(_, State::Expired))
    ));
    assert!(matches!(driver.allocate("next", AllocationSpec::new(1)), Err(Refusal::NoFit(_))));
    driver.send(Command::Release(id("job"))).unwrap();
    driver.allocate("next", AllocationSpec::new(1)).unwrap();
}

#[test]
fn no_registration_gives_a_gpu_a_second_owner() {
    let mut driver = Driver::default();
    driver.register("a", with_uuids(&["GPU-a", "GPU-b"])).unwrap();
    assert!(matches!(
        driver.register("alias", with_uuids(&["gpu-B"])),
        Err(Refusal::UuidTaken { .. })
    ));
    driver.allocate("job", AllocationSpec::new(2)).unwrap();
    for changed in [with_uuids(&["GPU-b", "GPU-a"]), with_uuids(&["GPU-a"]), tree(2, &[])] {
        assert!(matches!(driver.register("a", changed), Err(Refusal::GpuInUse { .. })));
    }
    driver.register("a", with_uuids(&["GPU-a", "GPU-b", "GPU-c"])).unwrap();
    let added = driver.allocate("next", AllocationSpec::new(1)).unwrap();
    assert_eq!(added.containers[0].uuids, Some(vec!["GPU-c".to_owned()]));
}

#[test]
fn the_checker_sees_a_gpu_with_two_owners() {
    let mut driver = Driver::default();
    driver.register("a", tree(2, &[])).unwrap();
    let mut twin = driver.allocate("job", AllocationSpec::new(1)).unwrap();
    twin.id = id("twin");
    twin.sequence = 99;
    driver.cluster.apply(Event::Allocation(twin));
    assert!(driver.cluster.check().unwrap_err().to_string().contains("another owner"));
}

#[test]
fn recovery_takes_what_the_limits_on_requests_would_refuse() {
    let mut driver = Driver::with("a", &tree(2, &[]));
    let mut running = driver.allocate("running", AllocationSpec::new(2)).unwrap();
    let mut waiting = driver.allocate("waiting", asks(r#""wait": true"#)).unwrap();
    running.spec.user = Some("u".repeat(300).into());
    waiting.spec.containers = 20_000;
    for stored in [running, waiting] {
        let as_new = driver.allocate("new", stored.spec.clone());
        assert!(matches!(as_new, Err(Refusal::Invalid(_))), "{as_new:?}");
        driver.stored.push(Event::Allocation(stored));
    }

    driver.restart(0);
    assert_eq!(driver.cluster.check(), Ok(()));
    assert_eq!(driver.place("running"), "a:0,1");
    assert!(driver.reason("waiting").contains("room for 2 of 20000 containers"));
}

#[test]
fn the_checker_sees_a_spec_that_the_core_cannot_work_with() {
    for malformed in [
        r#""gpus": 0"#,
        r#""containers": 0"#,
        r#""gpus": 8, "containers": 1000000000"#,
        r#""pods": {"members": [], "rooms": {}}"#,
    ] {
        let mut driver = Driver::with("a", &tree(1, &[]));
        driver.ask("running", "");
        let mut waiting = driver.allocate("waiting", asks(r#""wait": true"#)).unwrap();
        waiting.spec = asks(malformed);
        driver.cluster.apply(Event::Allocation(waiting));
        let error = driver.cluster.check().unwrap_err().to_string();
        assert!(error.contains("asks for what none can"), "{malformed}: {error}");
    }
}

#[test]
fn only_the_latest_releases_are_remembered() {
    let mut driver = Driver::default();
    driver.register("a", tree(1, &[])).unwrap();
    for job in 0..=100_000 {
        driver.allocate(&job.to_string(), AllocationSpec::new(1)).unwrap();
        driver.send(Command::Release(id(&job.to_string()))).unwrap();
        driver.stored.clear();
    }
    assert_eq!(driver.send(Command::Release(id("0"))), Err(Refusal::UnknownAllocation));
    assert_eq!(driver.send(Command::Release(id("1"))), Ok(()));
}

#[test]
fn a_run_limit_ends_a_job_however_it_is_renewed() {
    let mut driver = Driver::with("a", &tree(1, &[]));
    driver.ask("job", r#""ttl_seconds": 10, "max_run_seconds": 15"#);
    driver.pass(9);
    driver.send(Command::Renew(id("job"))).unwrap();
    driver.restart(5);
    assert_eq!(driver.state("job"), State::Granted);
    driver.pass(1);
    let ending = driver.cluster.explain_ending(driver.get("job"), driver.now).unwrap();
    assert_eq!(ending, "its `max_run_seconds` have passed; it keeps its GPUs until it is released");
}

#[test]
fn a_cordoned_node_keeps_its_jobs_and_takes_no_more() {
    let mut driver = Driver::with("a", &tree(2, &[]));
    driver.ask("running", "");
    driver.admit("a", NodeAdmission::Cordoned);
    driver.register("a", tree(3, &[])).unwrap();
    assert_eq!(driver.refusal(""), "0 of 1 nodes fit: 1 is cordoned");
    assert_eq!(driver.ask("waiting", r#""wait": true"#), State::Queued);
    driver.restart(0);
    assert_eq!((driver.state("running"), driver.noticed()), (State::Granted, String::new()));
    driver.admit("a", NodeAdmission::Open);
    assert_eq!(driver.state("waiting"), State::Granted);
}

#[test]
fn a_drain_gives_notice_to_whole_gangs_and_can_be_called_off() {
    let mut driver = Driver::with("a b", &tree(2, &[]));
    driver.ask("gang", r#""gpus": 2, "containers": 2"#);
    driver.admit("a", NodeAdmission::Draining(30));
    driver.admit("b", NodeAdmission::Draining(90));
    driver.admit("a", NodeAdmission::Open);
    assert_eq!(driver.noticed(), "gang");
    driver.admit("b", NodeAdmission::Cordoned);
    assert_eq!(driver.noticed(), "");

    driver.admit("a", NodeAdmission::Draining(30));
    driver.pass(20);
    driver.restart(1000);
    driver.pass(9);
    assert_eq!(driver.state("gang"), State::Granted);
    driver.pass(1);
    assert_eq!(driver.state("gang"), State::Preempted);
    let remove = || Command::Remove(NodeName::new("a").unwrap());
    assert!(matches!(driver.send(remove()), Err(Refusal::NodeInUse { .. })));
    driver.release("gang");
    driver.send(remove()).unwrap();
}

#[test]
fn a_command_that_changes_nothing_serves_nothing() {
    let mut driver = Driver::with("a", &tree(2, &[]));
    driver.report("a", |_| {}).unwrap();
    driver.ask("leased", r#""ttl_seconds": 30"#);
    driver.admit("a", NodeAdmission::Cordoned);
    assert_eq!(driver.ask("waiting", r#""wait": true"#), State::Queued);
    // The node opens without a command, so the next scheduling cycle grants the waiting job.
    let name = NodeName::new("a").unwrap();
    driver.cluster.apply(Event::NodeSettings(name, NodeSettings::default()));
    driver.is_unchecked = true;

    driver.report("a", |_| {}).unwrap();
    driver.send(Command::Renew(id("leased"))).unwrap();
    driver.register("a", tree(2, &[])).unwrap();
    driver.admit("a", NodeAdmission::Open);
    assert_eq!(driver.state("waiting"), State::Queued);
    driver.pass(0);
    assert_eq!(driver.state("waiting"), State::Granted);
}
