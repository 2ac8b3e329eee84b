//! Whom preemption takes, and what reservations keep from whom. The first cases come from bug
//! reports of other schedulers.

use fastrand::Rng;
use proptest::prelude::*;
use tightknit_scheduler::cluster::State::{Granted, Queued};
use tightknit_scheduler::cluster::{AllocationSpec, Command};

use crate::support::driver::*;
use crate::support::*;

/// A job's name, queue, GPUs and other fields.
type Job = (&'static str, &'static str, usize, &'static str);

struct Case {
    name: &'static str,
    nodes: &'static str,
    gpus: usize,
    queues: &'static str,
    jobs: &'static [Job],
    noticed: &'static str,
    waiting: &'static str,
}

const HALVES: &str = "[{name: a, guaranteed: 4}, {name: b, guaranteed: 4}]";
const URGENT: &str = r#", "priority": 9"#;
const TWICE: &str = r#", "containers": 2"#;

const CASES: &[Case] = &[
    Case {
        name: "small victims go before a gang whose queue would fall below its guarantee",
        nodes: "l m n",
        gpus: 4,
        queues: "[{name: a, guaranteed: 8}, {name: b, guaranteed: 4}]",
        jobs: &[
            ("gang", "a", 4, TWICE),
            ("a0", "a", 1, ""),
            ("b0", "b", 1, ""),
            ("a1", "a", 1, ""),
            ("b1", "b", 1, ""),
            ("owed", "b", 2, ""),
        ],
        noticed: "a0 a1",
        waiting: "owed",
    },
    Case {
        name: "a queue falls below its guarantee if nothing smaller will do",
        nodes: "n",
        gpus: 8,
        queues: HALVES,
        jobs: &[("large", "a", 8, ""), ("owed", "b", 1, "")],
        noticed: "large",
        waiting: "owed",
    },
    Case {
        name: "own and borrowed victims are combined",
        nodes: "n",
        gpus: 8,
        queues: HALVES,
        jobs: &[
            ("low", "a", 3, ""),
            ("b3", "b", 3, ""),
            ("b2", "b", 2, ""),
            ("high", "a", 4, URGENT),
        ],
        noticed: "low b2",
        waiting: "high",
    },
    Case {
        name: "own victims give no claim beyond the guarantee",
        nodes: "n",
        gpus: 8,
        queues: HALVES,
        jobs: &[
            ("low", "a", 3, ""),
            ("b3", "b", 3, ""),
            ("b2", "b", 2, ""),
            ("high", "a", 5, URGENT),
        ],
        noticed: "",
        waiting: "high",
    },
    Case {
        name: "a leaf claims its parent's guarantee",
        nodes: "n",
        gpus: 8,
        queues: "[{name: org, guaranteed: 4, queues: [{name: team}]}, {name: rest}]",
        jobs: &[("borrower", "rest", 8, ""), ("owed", "team", 4, "")],
        noticed: "borrower",
        waiting: "owed",
    },
    Case {
        name: "a job that is too large for the guarantee lets a smaller one claim it",
        nodes: "n",
        gpus: 8,
        queues: HALVES,
        jobs: &[
            ("a0", "a", 2, ""),
            ("a1", "a", 2, ""),
            ("a2", "a", 2, ""),
            ("a3", "a", 2, ""),
            ("b6", "b", 6, ""),
            ("b4", "b", 4, ""),
        ],
        noticed: "a2 a3",
        waiting: "b6 b4",
    },
    Case {
        name: "so does one that is too large for what is left of it",
        nodes: "n",
        gpus: 8,
        queues: HALVES,
        jobs: &[
            ("b2", "b", 2, ""),
            ("a4", "a", 4, ""),
            ("a2", "a", 2, ""),
            ("b3", "b", 3, ""),
            ("owed", "b", 2, ""),
        ],
        noticed: "a2",
        waiting: "b3 owed",
    },
    Case {
        name: "a short job uses a reservation whose start is unknown",
        nodes: "m n",
        gpus: 8,
        queues: "[{name: a}]",
        jobs: &[
            ("notebook", "a", 1, ""),
            ("large", "a", 8, TWICE),
            ("longer", "a", 1, r#", "max_run_seconds": 901"#),
            ("short", "a", 1, r#", "max_run_seconds": 900"#),
        ],
        noticed: "",
        waiting: "large longer",
    },
    Case {
        name: "a gang takes the lowest priority of two nodes, and not two of one",
        nodes: "m n",
        gpus: 4,
        queues: "[{name: a}]",
        jobs: &[
            ("low-m", "a", 1, r#", "node": "m""#),
            ("mid-m", "a", 3, r#", "node": "m", "priority": 4"#),
            ("low-n", "a", 1, r#", "node": "n""#),
            ("mid-n", "a", 3, r#", "node": "n", "priority": 4"#),
            ("gang", "a", 1, r#", "containers": 2, "priority": 9"#),
        ],
        noticed: "low-m low-n",
        waiting: "gang",
    },
    Case {
        name: "a user's urgent job makes room under that user's limit",
        nodes: "n",
        gpus: 8,
        queues: "[{name: a, user_limit: 2}]",
        jobs: &[
            ("own", "a", 2, r#", "user": "u""#),
            ("other", "a", 2, r#", "user": "v""#),
            ("urgent", "a", 2, r#", "user": "u", "priority": 9"#),
        ],
        noticed: "own",
        waiting: "urgent",
    },
];

fn job(queue: &str, gpus: usize, more: &str) -> String {
    format!(r#""queue": "{queue}", "gpus": {gpus}, "wait": true{more}"#)
}

fn waiting(driver: &Driver) -> String {
    let queued = driver.cluster.live_from(0).filter(|allocation| allocation.state == Queued);
    Vec::from_iter(queued.map(|allocation| allocation.id.to_string())).join(" ")
}

#[test]
fn each_case_has_its_victims_and_its_waiting_jobs() {
    for case in CASES {
        let mut driver = Driver::with(case.nodes, &tree(case.gpus, &[(2, "NV4"), (4, "NODE")]));
        driver.queues(&format!("grace_seconds: 600\nqueues: {}", case.queues)).unwrap();
        for &(name, queue, gpus, more) in case.jobs {
            driver.ask(name, &job(queue, gpus, more));
            driver.pass(1);
        }
        assert_eq!(
            (&*driver.noticed(), &*waiting(&driver)),
            (case.noticed, case.waiting),
            "{}",
            case.name
        );
    }
}

#[test]
fn more_is_evicted_for_a_better_set_only_where_the_request_requires_it() {
    for (more, victims) in [("", "0 2"), (r#", "require": "nvlink""#, "4 5")] {
        let mut driver = Driver::with("n", &pairs_on_two_sockets());
        driver.queues("queues: [{name: default}]").unwrap();
        // GPUs 0 to 7, in NVLink pairs, each held at this priority.
        for (gpu, priority) in [0, 3, 0, 3, 2, 1, 0, 9].into_iter().enumerate() {
            driver.ask(&gpu.to_string(), &format!(r#""priority": {priority}"#));
        }
        driver.ask("urgent", &job("default", 2, &format!(r#", "priority": 5{more}"#)));
        assert_eq!(driver.noticed(), victims);
    }
}

#[test]
fn a_share_of_a_thousand_gpus_is_taken_back_in_one_round_of_notices() {
    let mut driver = Driver { is_unchecked: true, ..Driver::default() };
    driver.queues("queues: [{name: owed, guaranteed: 50%}, {name: default}]").unwrap();
    for node in 0..250 {
        driver.register(&format!("n{node}"), pairs_on_two_sockets()).unwrap();
    }
    for number in 0..2000 {
        driver.ask(&format!("lent{number}"), "");
    }
    for number in 0..1001 {
        driver.ask(&format!("owed{number}"), &job("owed", 1, ""));
    }
    driver.pass(1);
    assert_eq!(driver.noticed().split(' ').count(), 1000);
    driver.cluster.check().unwrap();
}

#[test]
fn jobs_that_compete_for_different_nodes_each_hold_a_reservation() {
    let of = |model: &str| format!(r#", "needs": {{"model": "{model}"}}"#);
    for (name, second, holds) in [
        ("another model", of("A100"), true),
        ("any model", String::new(), true),
        ("pinned", r#", "node": "a1""#.into(), true),
        ("the same model", of("H100"), false),
    ] {
        let mut driver = Driver::with("h1 h2", &of_model(&pairs_on_two_sockets(), "H100"));
        driver.register("a1", of_model(&pairs_on_two_sockets(), "A100")).unwrap();
        for node in ["h1", "h2", "a1"] {
            driver.ask(node, &format!(r#""node": "{node}""#));
        }
        driver.ask("first", &job("default", 8, &of("H100")));
        driver.ask("second", &job("default", 8, &second));
        assert!(driver.reason("first").contains("it holds the reservation on h1"), "{name}");
        assert_eq!(
            driver.reason("second").contains("it holds the reservation on a1"),
            holds,
            "{name}"
        );
        assert_eq!(driver.ask("small", &job("default", 1, &of("H100"))), Granted, "{name}");
    }
}

#[test]
fn a_job_that_waits_for_one_model_does_not_starve_those_of_another() {
    let mut driver = Driver::with("h", &of_model(&pairs_on_two_sockets(), "H100"));
    driver.register("a", of_model(&pairs_on_two_sockets(), "A100")).unwrap();
    let on =
        |model: &str, gpus| job("default", gpus, &format!(r#", "needs": {{"model": "{model}"}}"#));
    driver.ask("notebook", &on("H100", 1));
    driver.ask("stuck", &on("H100", 8));
    driver.ask("small0", &on("A100", 1));
    driver.ask("large", &on("A100", 8));
    assert_eq!(driver.ask("small1", &on("A100", 1)), Queued);
    driver.release("small0");
    assert_eq!(waiting(&driver), "stuck small1");
}

#[test]
fn held_back_gpus_do_not_make_a_reservations_start_unknown() {
    let mut driver = Driver::with("n", &pairs_on_two_sockets());
    driver.report("n", |_| {}).unwrap();
    driver.ask("last", r#""gpus": 4"#);
    driver.ask("large", &job("default", 8, ""));
    driver.release("last");
    assert_eq!(driver.ask("short", &job("default", 1, r#", "max_run_seconds": 60"#)), Queued);
    driver.report("n", |_| {}).unwrap();
    assert_eq!(driver.state("large"), Granted);
}

#[test]
fn a_job_gives_up_on_gpus_that_never_go_idle_and_takes_other_victims() {
    let mut driver = Driver::with("m n", &pairs_on_two_sockets());
    driver.queues("queues: [{name: owed, guaranteed: 50%}, {name: default}]").unwrap();
    driver.report("m", |_| {}).unwrap();
    driver.ask("stubborn", r#""gpus": 8, "node": "m""#);
    driver.ask("borrower", r#""gpus": 8"#);
    driver.release("stubborn");
    driver.ask("owed", &job("owed", 8, ""));
    for (seconds, noticed) in [(350, ""), (20, "borrower")] {
        for _ in 0..seconds / 10 {
            driver.report("m", |report| report.busy = set("0-7")).unwrap();
            driver.pass(10);
        }
        assert_eq!(driver.noticed(), noticed);
    }
}

#[test]
fn a_job_that_preempts_keeps_its_room_under_a_limit_on_a_model() {
    let mut driver = Driver::with("m n", &of_model(&pairs_on_two_sockets(), "H100"));
    driver
        .queues("queues: [{name: a, guaranteed: 12, model_limits: {H100: 8}}, {name: b}]")
        .unwrap();
    driver.ask("low", &job("b", 8, ""));
    driver.ask("high", &job("b", 4, URGENT));
    driver.ask("owed", &job("a", 8, r#", "node": "m""#));
    assert_eq!((driver.noticed().as_str(), driver.ask("small", &job("a", 1, ""))), ("low", Queued));
    driver.release("low");
    assert_eq!(waiting(&driver), "small");
}

#[test]
fn many_nodes_with_a_faulty_gpu_do_not_keep_a_large_job_from_its_reservation() {
    let mut driver = Driver { is_unchecked: true, ..Driver::default() };
    for number in 0..200 {
        let name = format!("faulty{number}");
        driver.register(&name, pairs_on_two_sockets()).unwrap();
        driver.report(&name, |report| drop(report.faults.insert(0, "Xid 79".into()))).unwrap();
    }
    driver.register("sound", pairs_on_two_sockets()).unwrap();
    driver.report("sound", |_| {}).unwrap();
    driver.ask("small", r#""gpus": 4, "node": "sound""#);
    driver.ask("large", &job("default", 8, ""));
    assert!(driver.reason("large").ends_with("it holds the reservation on sound"));
}

/// A cluster that is nearly full, and a request that may have to preempt.
fn crowded(seed: u64) -> (Driver, AllocationSpec) {
    let rng = &mut Rng::with_seed(seed);
    let mut driver = Driver::with("a b c d", &pairs_on_two_sockets());
    driver.domains("SwitchName=r0 Nodes=a,b\nSwitchName=r1 Nodes=c,d").unwrap();
    driver.queues("queues: [{name: x, guaranteed: 50%}, {name: y, guaranteed: 20%}]").unwrap();
    let any_spec = |rng: &mut Rng, queue: &str| {
        let mut spec =
            gang(rng.choice([1, 1, 2, 3]).unwrap(), rng.choice([1, 1, 2, 3, 4]).unwrap());
        spec.queue = Some(queue.into());
        spec.priority = rng.i32(0..3);
        spec
    };
    for number in 0..30 {
        let queue = rng.choice(["x", "y", "y"]).unwrap();
        let _ = driver.allocate(&number.to_string(), any_spec(rng, queue));
        driver.pass(rng.u64(1..2000));
    }
    (driver, any_spec(rng, "x"))
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn the_victims_are_enough_and_each_is_needed(seed: u64) {
        let (mut driver, request) = crowded(seed);
        driver.allocate("preemptor", AllocationSpec { wait: true, ..request.clone() }).unwrap();
        let noticed = driver.noticed();
        let victims = Vec::from_iter(noticed.split_whitespace());

        for spared in victims.iter().map(Some).chain([None]).filter(|_| !victims.is_empty()) {
            let (mut twin, _) = crowded(seed);
            for victim in victims.iter().filter(|&victim| Some(victim) != spared) {
                twin.release(victim);
            }
            let held = twin.cluster.queues().next().unwrap().held;
            let fits = twin.send(Command::Allocate(id("preemptor"), request.clone())).is_ok();
            // A victim of the preemptor's own queue may be needed for the claim on borrowers.
            let takes_borrowers = victims.iter().any(|name| driver.get(name).spec.queue_name() == "y");
            let lacks_claim = takes_borrowers && held + request.total_gpus() > 16;
            prop_assert_eq!(fits && !lacks_claim, spared.is_none(), "{:?} of {}\n{}", spared, noticed, driver.describe());
        }
    }
}
