//! Cores, memory and slices: what fits, what is refused, and how queues, reservations, preemption
//! and agents count them.

use tightknit_scheduler::cluster::{
    AllocationSpec, Command, NodeAdmission, NodeName, Report, State,
};
use tightknit_scheduler::resources::Slice;

use crate::support::driver::*;
use crate::support::*;

fn one_gpu() -> Driver {
    Driver::with("a", &with_memory(&tree(1, &[]), 24_576))
}

fn mig(profile: &str) -> AllocationSpec {
    sliced(Slice::Mig(profile.into()))
}

fn in_queue(queue: &str, spec: AllocationSpec) -> AllocationSpec {
    AllocationSpec { queue: Some(queue.into()), wait: true, ..spec }
}

fn mig_uuid(driver: &Driver, name: &str) -> String {
    driver.get(name).containers[0].uuids.as_ref().unwrap().concat()
}

fn sees_a_process(report: &mut Report) {
    report.busy = set("0");
}

#[test]
fn a_request_that_cannot_be_right_is_refused_with_the_cause() {
    let mut driver = Driver::with("a", &pairs_on_two_sockets());
    let two_halves = AllocationSpec { gpus: 2, ..fraction(500) };
    for (spec, cause) in [
        (fraction(0), "`gpu_fraction` must be over 0 and under 1"),
        (two_halves, "`gpu_fraction` is a part of one GPU, and `gpus` is 2"),
        (AllocationSpec::new(0), "or 0 with `cpus` or `host_memory_mib`"),
        (with_cores(1, 2_000_000), "`cpus` is over the limit"),
        (with_cores(1, 2), "1 has no known `cpus`"),
        (sliced(Slice::MemoryMib(1024)), "1 has GPUs whose memory is unknown"),
        (waiting(mig("9g.1gb")), "would not help: even with every GPU free, 0 of 1 nodes fit"),
        (mig("9g.1gb"), "1 has no MIG instance of profile 9g.1gb"),
        (mig("a b"), "`a b` is not a MIG profile"),
    ] {
        let refusal = driver.refusal_of(spec);
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn cores_and_memory_are_booked_to_the_last_and_come_back() {
    let mut driver = Driver::with("a", &pairs_on_two_sockets());
    driver.equip("a", amounts(16, 1000));
    assert_eq!(driver.put("train", with_cores(2, 10)), "a:0,1");
    assert_eq!(driver.put("prepare", spec(0, |spec| spec.amounts = amounts(6, 1000))), "a:");
    assert_eq!(driver.refusal_of(with_cores(1, 1)), "0 of 1 nodes fit: 1 has under 1 core free");
    assert_eq!(driver.put("unbooked", AllocationSpec::new(2)), "a:2,3");
    driver.put("late", waiting(spec(1, |spec| spec.amounts = amounts(0, 1))));
    assert!(driver.reason("late").contains("1 has under 1 MiB of host memory free"));
    driver.restart(5);
    driver.release("prepare");
    assert_eq!(driver.state("late"), State::Granted);
}

#[test]
fn an_operator_overrides_the_agents_amounts_but_not_below_what_is_booked() {
    let mut driver = one_gpu();
    let name = NodeName::new("a").unwrap();
    driver.report("a", |report| report.amounts = amounts(8, 500)).unwrap();
    driver.equip("a", amounts(6, 0));
    assert_eq!(driver.cluster.node(&name).unwrap().amounts(), amounts(6, 500));
    driver.put("job", with_cores(0, 5));
    let mut settings = driver.cluster.node(&name).unwrap().settings.clone();
    settings.amounts = amounts(4, 0);
    let refusal = driver.send(Command::Configure(name, settings)).unwrap_err();
    assert!(refusal.to_string().contains("have booked 5 cores"), "{refusal}");
}

#[test]
fn thirds_of_a_gpus_memory_fill_it_and_keep_whole_jobs_off() {
    let mut driver = one_gpu();
    for name in ["x", "y", "z"] {
        assert_eq!(driver.put(name, sliced(Slice::MemoryMib(8192))), "a:0");
    }
    assert!(driver.refusal_of(fraction(1)).ends_with("1 has no room for 0.001 of a GPU"));
    driver.put("whole", waiting(AllocationSpec::new(1)));
    for name in ["x", "y", "z"] {
        assert_eq!(driver.state("whole"), State::Queued);
        driver.release(name);
    }
    assert_eq!(driver.state("whole"), State::Granted);
}

#[test]
fn a_gang_of_slices_or_of_cores_takes_the_fewest_nodes() {
    let mut driver = Driver::with("a b c", &tree(2, &[]));
    driver.equip("a b c", amounts(8, 0));
    let times = |containers, spec| AllocationSpec { containers, ..spec };
    assert_eq!(driver.put("halves", times(5, fraction(500))), "a:0 a:0 a:1 a:1 b:0");
    assert_eq!(driver.put("workers", times(3, with_cores(0, 4))), "a: a: b:");
    let refusal = driver.refusal_of(times(4, with_cores(0, 4)));
    assert!(refusal.starts_with("there is room for 3 of 4 containers without a GPU"), "{refusal}");
}

#[test]
fn a_gang_of_whole_gpus_is_split_by_the_cores_too() {
    let mut driver = Driver::with("a b", &tree(4, &[]));
    driver.equip("a b", amounts(16, 0));
    let gang = AllocationSpec { containers: 4, ..with_cores(1, 8) };
    assert_eq!(driver.put("gang", gang), "a:0 a:1 b:0 b:1");
}

#[test]
fn a_gpu_is_held_back_only_when_its_last_fraction_has_gone() {
    let mut driver = one_gpu();
    driver.report("a", |_| {}).unwrap();
    driver.put("first", fraction(500));
    driver.put("second", fraction(500));
    driver.report("a", sees_a_process).unwrap();
    driver.release("first");
    assert_eq!(driver.put("third", fraction(500)), "a:0");
    driver.release("second");
    driver.release("third");
    driver.put("fourth", waiting(fraction(100)));
    driver.report("a", sees_a_process).unwrap();
    assert!(driver.reason("fourth").contains("not yet reported idle"));
    driver.report("a", |_| {}).unwrap();
    assert_eq!(driver.state("fourth"), State::Granted);
}

#[test]
fn an_expired_container_without_a_gpu_of_its_own_is_released_once_its_agent_runs_nothing_of_it() {
    for spec in [fraction(500), with_cores(0, 1)] {
        let mut driver = one_gpu();
        driver.equip("a", amounts(4, 0));
        driver.report("a", |_| {}).unwrap();
        driver.put("neighbour", fraction(500));
        driver.put("job", AllocationSpec { max_run_seconds: Some(5), ..spec });
        driver.pass(5);
        driver.report("a", |report| report.release_epoch -= 1).unwrap();
        driver.report("a", |report| report.running = [id("job")].into()).unwrap();
        assert_eq!(driver.state("job"), State::Expired);
        driver.report("a", sees_a_process).unwrap();
        assert_eq!(driver.state("job"), State::Released);
    }
}

#[test]
fn each_mig_instance_has_its_own_health_and_idleness() {
    let mut driver = Driver::with("a", &with_mig(&tree(2, &[])));
    let report = |driver: &mut Driver, busy: &[&str]| {
        let seen = |report: &mut Report| {
            report.busy = set("0,1");
            report.mig.faults.insert("MIG-0-1".into(), "Xid 94".into());
            report.mig.busy = busy.iter().map(|&uuid| uuid.into()).collect();
        };
        driver.report("a", seen).unwrap();
    };
    report(&mut driver, &["MIG-0-2"]);
    for name in ["first", "second", "third"] {
        driver.put(name, waiting(mig("1g.10gb")));
    }
    assert_eq!([mig_uuid(&driver, "first"), mig_uuid(&driver, "second")], ["MIG-1-1", "MIG-1-2"]);
    // The reservation of the third keeps no instance of another profile.
    assert_eq!(driver.put("large", mig("3g.40gb")), "a:0");

    driver.release("first");
    driver.restart(1);
    report(&mut driver, &["MIG-0-2", "MIG-1-1", "MIG-1-2"]);
    assert_eq!(driver.state("third"), State::Queued);
    report(&mut driver, &["MIG-0-2", "MIG-1-2"]);
    assert_eq!(mig_uuid(&driver, "third"), "MIG-1-1");

    let refusal = driver.register("a", tree(2, &[])).unwrap_err().to_string();
    assert!(refusal.starts_with("MIG instance MIG-0-0 of node a is allocated"), "{refusal}");
}

#[test]
fn no_stream_of_slices_or_cores_starves_a_gang_of_whole_gpus() {
    for small in [fraction(300), with_cores(0, 3)] {
        let mut driver = Driver::with("a b", &tree(2, &[]));
        driver.equip("a b", amounts(16, 0));
        for number in 0..12 {
            driver.put(&number.to_string(), waiting(small.clone()));
        }
        driver.put("gang", waiting(AllocationSpec { containers: 2, ..with_cores(2, 15) }));
        for number in 0..12 {
            assert_eq!(driver.state("gang"), State::Queued);
            driver.put(&format!("later{number}"), waiting(small.clone()));
            driver.release(&number.to_string());
        }
        assert_eq!(driver.state("gang"), State::Granted);
    }
}

/// Puts a fraction on each of four whole GPUs.
fn start_fractions(driver: &mut Driver) {
    for number in 0..4 {
        driver.put(&number.to_string(), fraction(600));
    }
}

/// Ends those fractions one by one, while later ones wait for their GPUs.
fn renew_fractions(driver: &mut Driver) {
    for number in 0..4 {
        driver.put(&format!("later{number}"), waiting(fraction(600)));
        driver.release(&number.to_string());
    }
}

#[test]
fn a_gang_reserves_the_nodes_that_an_older_request_is_too_large_for() {
    for large in [amounts(100, 0), amounts(0, 1500)] {
        let mut driver = Driver::with("large small", &tree(2, &[]));
        driver.equip("large", amounts(128, 2000));
        driver.equip("small", amounts(64, 1000));
        start_fractions(&mut driver);
        driver.put("running", spec(0, |spec| spec.amounts = large));
        driver.put("older", waiting(spec(1, |spec| spec.amounts = large)));
        driver.put("gang", waiting(AllocationSpec::new(2)));
        assert!(driver.reason("older").contains("it holds the reservation on large"));
        renew_fractions(&mut driver);
        assert_eq!(driver.place("gang"), "small:0,1");
    }
}

#[test]
fn a_waiting_mig_request_leaves_the_other_nodes_for_a_gang_to_reserve() {
    for opens_late in [false, true] {
        let mut driver = Driver::with("a b", &with_mig(&tree(4, &[])));
        start_fractions(&mut driver);
        driver.put("running", AllocationSpec { containers: 4, ..mig("3g.40gb") });
        if opens_late {
            driver.admit("b", NodeAdmission::Cordoned);
        }
        driver.put("older", waiting(mig("3g.40gb")));
        driver.put("gang", waiting(AllocationSpec::new(2)));
        driver.admit("b", NodeAdmission::Open);
        assert!(driver.reason("older").contains("it holds the reservation on a"));
        assert!(driver.reason("gang").contains("it holds the reservation on b"), "{opens_late}");
        renew_fractions(&mut driver);
        assert_eq!(driver.place("gang"), "b:2,3");
    }
}

#[test]
fn cores_are_free_at_once_while_their_gpu_is_held_back() {
    let mut driver = one_gpu();
    driver.equip("a", amounts(8, 0));
    driver.report("a", |_| {}).unwrap();
    driver.put("train", with_cores(1, 8));
    driver.release("train");
    assert!(driver.refusal_of(AllocationSpec::new(1)).contains("not yet reported idle"));
    assert_eq!(driver.put("prepare", with_cores(0, 8)), "a:");
}

#[test]
fn a_queue_counts_slices_by_their_size_and_gives_its_defaults_in_proportion() {
    let mut driver = Driver::with("a", &with_mig(&tree(4, &[])));
    driver.equip("a", amounts(32, 4000));
    let queue = "{name: default, maximum: 1, cpus_per_gpu: 2.5, host_memory_mib_per_gpu: 800}";
    driver.queues(&format!("queues: [{queue}]")).unwrap();
    driver.put("half", mig("3g.40gb"));
    driver.put("quarter", AllocationSpec { amounts: amounts(3, 0), ..fraction(250) });
    assert_eq!(driver.get("half").spec.amounts.millicpus, 1250);
    assert_eq!(driver.get("quarter").spec.amounts, amounts(3, 200));
    assert!(driver.get("half").spec.repeats(&mig("3g.40gb")));
    let refusal = driver.refusal_of(fraction(300));
    assert_eq!(refusal, "it asks for 0.3 GPUs; queue default has 0.75 of at most 1");
    let refusal = driver.refusal_of(with_cores(0, 4));
    assert!(refusal.starts_with("its share of the cluster's cores or memory counts as 0.5 GPUs"));
    assert_eq!(driver.put("rest", sliced(Slice::MemoryMib(20_480))), driver.place("quarter"));
}

#[test]
fn the_queue_with_the_lower_dominant_share_goes_first() {
    let mut driver = Driver::with("a", &tree(8, &[]));
    driver.equip("a", amounts(100, 0));
    driver.queues("preemption: false\nqueues: [{name: x}, {name: y}, {name: z}]").unwrap();
    driver.put("cores", in_queue("x", with_cores(1, 60)));
    driver.put("gpus", in_queue("y", with_cores(3, 3)));
    driver.put("rest", in_queue("z", AllocationSpec::new(4)));
    driver.admit("a", NodeAdmission::Cordoned);
    driver.put("older", in_queue("x", AllocationSpec::new(4)));
    driver.put("newer", in_queue("y", AllocationSpec::new(4)));
    driver.release("rest");
    driver.admit("a", NodeAdmission::Open);
    assert_eq!([driver.state("older"), driver.state("newer")], [State::Queued, State::Granted]);
}

#[test]
fn preemption_takes_just_the_slices_and_cores_that_are_needed() {
    let urgent = |spec| AllocationSpec { priority: 1, wait: true, ..spec };
    for (spec, victims) in [
        (fraction(300), "small"),
        (fraction(600), "large"),
        (AllocationSpec::new(1), "large small"),
        (with_cores(0, 5), "cores"),
        (AllocationSpec { amounts: amounts(5, 0), ..fraction(100) }, "cores"),
    ] {
        let mut driver = one_gpu();
        driver.equip("a", amounts(8, 0));
        driver.queues("queues: [{name: default}]").unwrap();
        driver.put("large", fraction(600));
        driver.put("small", fraction(200));
        driver.put("cores", with_cores(0, 4));
        driver.put("urgent", urgent(spec));
        driver.pass(2);
        assert_eq!(driver.noticed(), victims);
        for victim in victims.split(' ') {
            driver.release(victim);
        }
        assert_eq!(driver.state("urgent"), State::Granted);
    }
}

#[test]
fn a_guarantee_is_reclaimed_from_cores_and_instances_that_were_borrowed() {
    for spec in [with_cores(0, 8), AllocationSpec { containers: 2, ..mig("3g.40gb") }] {
        let mut driver = Driver::with("a", &with_mig(&tree(2, &[])));
        driver.equip("a", amounts(8, 0));
        driver.queues("queues: [{name: owner, guaranteed: 100%}, {name: guest}]").unwrap();
        driver.put("borrower", in_queue("guest", spec.clone()));
        driver.put("owed", in_queue("owner", spec));
        driver.pass(2);
        assert_eq!(driver.noticed(), "borrower");
    }
}
