//! Seeded random histories of every command, with the invariants checked between them.

use std::collections::{HashMap, HashSet};

use crate::support::driver::*;
use crate::support::*;
use fastrand::Rng;
use proptest::prelude::*;
use tightknit_scheduler::cluster::{
    Allocation, AllocationSpec, Cause, Cluster, Command, Event, Level, NodeAdmission, NodeName,
    NodeStatus, Refusal, State,
};
use tightknit_scheduler::resources::{Amounts, Slice};
use tightknit_scheduler::{GpuSet, Policy, Require};
use tightknit_topology::Topology;

const NODES: [&str; 5] = ["a", "b", "c", "d", "e"];
const QUEUES: [&str; 5] = [
    "preemption: false\nqueues: [{name: x}, {name: y}, {name: z}]",
    "grace_seconds: 5\nqueues: [{name: x, guaranteed: 50%}, \
     {name: y, guaranteed: 30%, maximum: 60%}, {name: z, user_limit: 6}]",
    "grace_seconds: 0\nqueues: [{name: p, guaranteed: 60%, maximum: 70%, user_limit: 9, \
     queues: [{name: x, guaranteed: 70%}, {name: y, guaranteed: 30%}]},
      {name: z, guaranteed: 8, preemptible: false}]",
    "queues: [{name: x, guaranteed: 100%}, {name: y}]",
    "queues: [{name: p, maximum: 80%, queues: [{name: x}, {name: y, user_limit: 9}]}, \
     {name: z, maximum: 7}]",
];
const GUARANTEES: [&str; 2] = [
    "grace_seconds: 2\nqueues: [{name: x, guaranteed: 50%}, {name: y, guaranteed: 25%}, \
     {name: z, guaranteed: 25%}]",
    "grace_seconds: 0\nqueues: [{name: z, guaranteed: 8}, {name: p, guaranteed: 24, \
     queues: [{name: x, guaranteed: 10}, {name: y, guaranteed: 6}]}]",
];
const ZONE: &str = "topology.kubernetes.io/zone";
const DOMAINS: [&str; 2] = [
    "domains: [{name: r0, level: rack, nodes: 'a,b'}, {name: r1, level: rack, nodes: 'c,d'}, \
     {name: s, level: spine, domains: 'r[0-1]'}]",
    "domains: [{name: v, level: nvlink, nodes: 'a,e'}, \
     {name: r, level: rack, nodes: 'b,c', domains: v}]",
];

fn any_spec(rng: &mut Rng) -> AllocationSpec {
    let mut spec = AllocationSpec::new(rng.choice([1, 1, 2, 2, 3, 4, 8]).unwrap());
    spec.containers = rng.choice([1, 1, 1, 2, 3]).unwrap();
    spec.queue = rng.choice(["x", "y", "z"]).map(Into::into);
    spec.user = rng.choice([None, Some("u".into()), Some("v".into())]).unwrap();
    spec.priority = rng.i32(-1..3);
    spec.wait = rng.u8(..5) > 0;
    spec.mix_models = rng.bool();
    spec.span_zones = rng.u8(..4) == 0;
    for _ in 0..2 {
        match rng.u8(..16) {
            0 => spec.require = rng.choice([Require::Nvlink, Require::Socket]),
            1 => spec.policy = Policy::Spread,
            2 => spec.node = NodeName::new(rng.choice(NODES).unwrap()).ok(),
            3 => spec.ttl_seconds = Some(20),
            4..8 => spec.max_run_seconds = Some(rng.u32(1..60)),
            8 => spec.hold_out_seconds = Some(rng.u32(..30)),
            9 => {
                spec.needs = conditions(|needs| {
                    needs.level = rng.choice([Level::Nvlink, Level::Node, Level::Rack])
                })
            }
            10 => {
                spec.needs =
                    conditions(|needs| drop(needs.labels.insert("pool".into(), "1".into())))
            }
            11 => {
                spec.prefers = conditions(|prefers| {
                    prefers.model = Some("new".into());
                    prefers.level = Some(Level::Rack);
                })
            }
            _ => {}
        }
    }
    spec
}

/// What the requests of a history ask for.
#[derive(Clone, Copy, PartialEq)]
enum Requests {
    WholeGpus,
    /// Also cores, memory, slices, or no GPU.
    Anything,
}

fn add_any_parts(spec: &mut AllocationSpec, rng: &mut Rng) {
    spec.amounts.millicpus = if rng.bool() { rng.u64(1..24_000) } else { 0 };
    spec.amounts.host_memory_mib = if rng.bool() { rng.u64(1..40_000) } else { 0 };
    spec.slice = match rng.u8(..10) {
        0..3 => Some(Slice::Thousandths(rng.u16(1..1000))),
        3 => Some(Slice::MemoryMib(rng.u32(1..50_000))),
        4 | 5 => rng.choice(["1g.10gb", "3g.40gb"]).map(|profile| Slice::Mig(profile.into())),
        _ => None,
    };
    if spec.slice.is_some() {
        spec.gpus = 1;
    } else if rng.u8(..4) == 0 {
        spec.gpus = 0;
    }
}

/// Some nodes differ by a few MiB, as alike machines do, and some do not know an amount.
fn any_node_amounts(rng: &mut Rng) -> Amounts {
    let memory_mib = rng.choice([0, 66_000, 66_000 + rng.clone().u64(..900), 140_000]).unwrap();
    amounts(rng.choice([0, 16, 48, 48, 49]).unwrap(), memory_mib)
}

fn any_step(
    driver: &mut Driver,
    rng: &mut Rng,
    step: usize,
    requests: Requests,
) -> Result<(), Refusal> {
    let has_parts = requests == Requests::Anything;
    let mut machines = [
        meshes(1),
        pairs_on_two_sockets(),
        of_model(&tree(8, &[(8, "NV18")]), "new"),
        tree(3, &[(3, "PIX")]),
        Topology::simulated_mesh(),
    ];
    if has_parts {
        machines[0] = with_mig(&machines[0]);
        machines[1] = with_memory(&machines[1], 40_960);
        machines[2] = with_memory(&machines[2], 81_920);
    }
    let live = Vec::from_iter(driver.cluster.live_from(0).map(|job| job.id.clone()));
    let (target, node) =
        (rng.choice(live).unwrap_or(id("none")), NodeName::new(rng.choice(NODES).unwrap())?);
    match if step < 4 { 0 } else { rng.u8(..46) } {
        0 | 1 => {
            let is_new = !driver.cluster.has_node(&node);
            driver.register(&node.to_string(), rng.choice(machines).unwrap())?;
            if has_parts && is_new {
                driver.equip(&node.to_string(), any_node_amounts(rng));
            }
            Ok(())
        }
        2 => driver.send(Command::Remove(node)),
        3 | 4 => {
            let mut settings =
                driver.cluster.node(&node).ok_or(Refusal::UnknownNode)?.settings.clone();
            settings.admission = rng
                .choice([
                    NodeAdmission::Open,
                    NodeAdmission::Open,
                    NodeAdmission::Cordoned,
                    NodeAdmission::Draining(7),
                ])
                .unwrap();
            settings.labels.insert("pool".into(), rng.u8(..2).to_string());
            for key in [ZONE, "fabric.topograph.run/tier-0"] {
                settings.labels.insert(key.into(), rng.choice(["", "", "p", "q"]).unwrap().into());
            }
            if has_parts && rng.bool() {
                settings.amounts = any_node_amounts(rng);
            }
            driver.send(Command::Configure(node, settings))
        }
        5 => driver.queues(rng.choice(QUEUES).unwrap()),
        6 if rng.u8(..4) == 0 => driver.send(Command::SetDomains(None)),
        6 => driver.domains(rng.choice(DOMAINS).unwrap()),
        7 => {
            driver.restart(rng.u64(..50));
            Ok(())
        }
        8 => driver.send(Command::Renew(target)),
        9..15 => {
            driver.pass(rng.u64(..12));
            Ok(())
        }
        15..24 => driver.send(Command::Release(target)),
        24..29 => driver.report(&node.to_string(), |report| {
            report.busy = GpuSet::from_indices((0..3).filter(|_| rng.u8(..6) == 0)).unwrap();
            report.faults.extend((rng.u8(..6) == 0).then(|| (rng.usize(..3), "Xid 79".into())));
            report.release_epoch -= report.release_epoch.min(rng.u64(..2));
            if has_parts {
                report.amounts = any_node_amounts(rng);
                report.running.extend(rng.bool().then_some(target));
                report.mig.busy.extend((rng.u8(..5) == 0).then(|| "MIG-0-1".into()));
                report
                    .mig
                    .faults
                    .extend((rng.u8(..6) == 0).then(|| ("MIG-1-0".into(), "Xid 94".into())));
            }
        }),
        29 if rng.bool() => driver.send(Command::Confirm(node)),
        29 => driver.send(Command::ForgetAgent(node)),
        _ => {
            let mut spec = any_spec(rng);
            if has_parts {
                add_any_parts(&mut spec, rng);
            }
            driver.send(Command::Allocate(id(&step.to_string()), spec))
        }
    }
}

fn queue_of(allocation: &Allocation) -> &str {
    allocation.spec.queue.as_deref().unwrap()
}

/// What the allocations of a leaf queue that pass a test hold, in thousandths of a GPU.
fn charged(cluster: &Cluster, queue: &str, counts: impl Fn(&Allocation) -> bool) -> usize {
    let holding = cluster.live_from(0).filter(|job| job.state != State::Queued);
    holding.filter(|job| queue_of(job) == queue && counts(job)).map(|job| job.spec.charge()).sum()
}

/// Adds up, from the requests alone, what is booked on a node that `job` has just been granted.
fn assert_not_overbooked(cluster: &Cluster, node: &NodeStatus, job: &Allocation) {
    let mut booked = Amounts::NONE;
    let mut of_gpus = vec![0.0; node.topology.gpu_count()];
    let mut instances = HashSet::new();
    for other in cluster.live_from(0) {
        for container in other.containers.iter().filter(|each| each.node == *node.name) {
            booked += other.spec.amounts;
            for gpu in container.gpus.iter() {
                let slice = container.slice.as_deref();
                of_gpus[gpu] += match other.spec.slice {
                    None => 1.0,
                    Some(Slice::Thousandths(part)) => f64::from(part) / 1000.0,
                    // The GPU may have been registered with another memory since.
                    Some(Slice::MemoryMib(part)) => {
                        let shares =
                            [40_960, 81_920].map(|whole| f64::from(part) / f64::from(whole));
                        let booked = slice.unwrap().share.thousandths() as f64 / 1000.0;
                        let own = shares.into_iter().find(|share| *share < booked + 0.0010001);
                        own.expect("the share covers the memory")
                    }
                    Some(Slice::Mig(_)) => {
                        assert!(instances.insert(slice.unwrap().mig_uuid.clone().unwrap()));
                        0.0
                    }
                };
            }
        }
    }
    assert!(of_gpus.iter().all(|&sum| sum <= 1.0 + 1e-9), "{of_gpus:?}");
    let asked = job.spec.amounts;
    assert!(asked.millicpus == 0 || booked.millicpus <= node.amounts().millicpus);
    assert!(asked.host_memory_mib == 0 || booked.host_memory_mib <= node.amounts().host_memory_mib);
}

/// Follows the stored events on a cluster of its own, and checks each grant and notice as it is
/// made.
fn audit(auditor: &mut Cluster, event: &Event) {
    let before = if let Event::Allocation(job) = event {
        auditor.allocation(&job.id).cloned()
    } else {
        None
    };
    auditor.apply(event.clone());
    let Event::Allocation(job) = event else { return };
    if let Some(before) = before.as_ref().filter(|before| before.state != State::Queued) {
        assert!(
            before.containers == job.containers || job.state == State::Released,
            "a running job moved"
        );
    } else if job.state == State::Granted {
        let queues =
            HashMap::<_, _>::from_iter(auditor.queues().map(|queue| (&*queue.name, queue)));
        for queue in std::iter::successors(Some(queues[queue_of(job)]), |queue| {
            Some(queues[queue.parent.as_deref()?])
        }) {
            assert!(queue.held <= queue.maximum, "{queue:?}");
        }
        let held = charged(auditor, queue_of(job), |other| other.spec.user == job.spec.user);
        assert!(queues[queue_of(job)].user_limit.is_none_or(|limit| held <= 1000 * limit));
        let zone_of = |node| {
            let zone = auditor.node(node).unwrap().settings.labels.get(ZONE);
            zone.filter(|zone| !zone.is_empty())
        };
        for container in &job.containers {
            assert!(
                job.spec.span_zones || zone_of(&container.node) == zone_of(&job.containers[0].node)
            );
            let node = auditor.node(&container.node).unwrap();
            assert_not_overbooked(auditor, &node, job);
            let NodeStatus { settings, health, .. } = node;
            let mig_uuid = container.slice.as_ref().and_then(|slice| slice.mig_uuid.as_ref());
            let is_out = |gpu| {
                health.faults.contains_key(&gpu)
                    || match mig_uuid {
                        Some(uuid) => {
                            health.mig.faults.contains_key(uuid)
                                || health.mig.held_back.contains_key(uuid)
                                || health.mig.busy.contains(uuid)
                        }
                        None => health.held_back.contains_key(&gpu) || health.busy.contains(gpu),
                    }
            };
            assert!(
                settings.admission == NodeAdmission::Open
                    && !health.silent
                    && !container.gpus.iter().any(is_out)
            );
        }
    }
    if let Some(Cause::Priority(by) | Cause::Reclaim(by)) =
        job.notice.as_ref().map(|notice| &notice.cause)
        && before.is_some_and(|before| before.notice.is_none())
    {
        let by = auditor.allocation(by).unwrap();
        let queue = auditor.queues().find(|queue| *queue.name == *queue_of(job)).unwrap();
        let has_a_right = if queue_of(by) == queue_of(job) {
            by.spec.priority > job.spec.priority
        } else {
            charged(auditor, queue_of(job), |_| true) > 1000 * queue.guaranteed
        };
        assert!(
            by.state == State::Queued && queue.preemptible && has_a_right,
            "{by:?} preempts {job:?}"
        );
    }
}

/// Runs one history, lets all its jobs end, and audits every event.
fn check_history(seed: u64, requests: Requests) -> Result<(), TestCaseError> {
    let mut rng = Rng::with_seed(seed);
    let mut driver = Driver::default();
    let mut auditor = Cluster::default();
    driver.queues(QUEUES[rng.usize(..3)]).unwrap();
    for step in 0..200 {
        let stored = driver.stored.len();
        if any_step(&mut driver, &mut rng, step, requests).is_err() {
            prop_assert_eq!(stored, driver.stored.len());
        }
        let waiting = Vec::from_iter(
            driver
                .cluster
                .live_from(0)
                .filter_map(|job| driver.cluster.explain_wait(job, driver.now)),
        );
        let mut positions = Vec::from_iter(waiting.iter().map(|wait| wait.position));
        positions.sort_unstable();
        prop_assert_eq!(positions, Vec::from_iter(1..=waiting.len()));
        for wait in waiting {
            // A reason that finds a node for one container would be a job left waiting for nothing.
            let fits = wait.reason.contains("nodes fit:") || wait.reason.contains("nodes fit,");
            prop_assert!(!fits || wait.reason.contains("0 of"), "{}", wait.reason);
        }
    }

    // Jobs end one by one. Small ones keep arriving in half of the histories, where no guarantee
    // gives them the right to go first.
    let has_stream = rng.bool();
    if has_stream {
        driver.queues(QUEUES[4]).unwrap();
    }
    let waiting = Vec::from_iter(
        driver
            .cluster
            .live_from(0)
            .filter(|job| job.state == State::Queued)
            .map(|job| job.id.clone()),
    );
    for round in 0..1500 {
        for node in NODES {
            _ = driver.report(node, |_| {});
        }
        let running = driver
            .cluster
            .live_from(0)
            .filter(|job| job.state != State::Queued)
            .min_by_key(|job| job.granted_ms);
        if let Some(job) = running.map(|job| job.id.to_string()) {
            driver.release(&job);
        }
        if waiting.iter().all(|job| driver.cluster.allocation(job).unwrap().state != State::Queued)
        {
            break;
        } else if has_stream && driver.cluster.live_from(0).count() < waiting.len() + 20 {
            let mut small = asks(r#""queue": "x", "wait": true, "priority": -1"#);
            if requests == Requests::Anything {
                small.slice = Some(Slice::Thousandths(rng.u16(50..500)));
                small.amounts.millicpus = rng.u64(..2) * 3000;
            }
            let _ = driver.allocate(&format!("small{round}"), small);
        }
        driver.pass(1);
    }
    for job in waiting.iter().map(|job| driver.cluster.allocation(job).unwrap()) {
        if let Some(wait) = driver.cluster.explain_wait(job, driver.now) {
            prop_assert!(
                wait.reason.starts_with("even with every GPU free")
                    || wait.reason.contains(" may have "),
                "{} waits in\n{}",
                job.id,
                driver.describe()
            );
        }
    }
    for event in driver.stored.iter().filter(|event| !matches!(event, Event::Plan(_))) {
        audit(&mut auditor, event);
    }
    Ok(())
}

/// Runs one history in which nothing ends unless it is preempted, and in which every queue can be
/// preempted. Then no job that its queue's guarantee has room for may be left waiting, unless
/// the rest of that guarantee is being collected for an earlier job of the same queue.
fn check_guarantees(seed: u64) -> Result<(), TestCaseError> {
    let rng = &mut Rng::with_seed(seed);
    let mut driver = Driver::with("a b c d", &pairs_on_two_sockets());
    driver.queues(rng.choice(GUARANTEES).unwrap()).unwrap();
    for step in 0..120 {
        // Requests stop after a while. Their containers have one GPU, so any GPUs will do.
        if step < 60 {
            let mut spec = gang(rng.choice([1, 1, 2, 3, 5, 8, 20]).unwrap(), 1);
            spec.queue = rng.choice(["x", "y", "z"]).map(Into::into);
            spec.priority = rng.i32(0..2);
            spec.wait = true;
            let _ = driver.allocate(&step.to_string(), spec);
        }
        let preempted = driver.cluster.live_from(0).filter(|job| job.state == State::Preempted);
        for job in Vec::from_iter(preempted.map(|job| job.id.to_string())) {
            driver.release(&job);
        }
        driver.pass(rng.u64(..4));
    }
    prop_assert_eq!(driver.noticed(), "", "preemption does not come to rest");
    for job in driver.cluster.live_from(0).filter(|job| job.state == State::Queued) {
        let queue = driver.cluster.queues().find(|queue| *queue.name == *queue_of(job)).unwrap();
        let is_owed = queue.held + job.spec.total_gpus() <= queue.guaranteed;
        let collects_guarantee = |other: &Allocation| {
            other.state == State::Queued
                && queue_of(other) == queue_of(job)
                && other.spec.total_gpus() <= queue.claimable
                && driver.reason(&other.id.to_string()).contains("it holds the reservation")
        };
        let is_behind_own_queue = driver.cluster.live_from(0).any(collects_guarantee);
        prop_assert!(!is_owed || is_behind_own_queue, "{} waits in\n{}", job.id, driver.describe());
    }
    Ok(())
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn any_history_keeps_the_invariants(seed: u64) {
        check_history(seed, Requests::WholeGpus)?;
    }

    #[test]
    fn no_queue_within_its_guarantee_waits_for_ever(seed: u64) {
        check_guarantees(seed)?;
    }
}

proptest! {
    #![proptest_config(seeded(80))]

    #[test]
    fn any_history_with_cores_memory_and_slices_keeps_them_too(seed: u64) {
        check_history(seed, Requests::Anything)?;
    }
}
