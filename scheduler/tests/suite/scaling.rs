//! Work follows the change: what a command costs, in the core's own steps, as the cluster and its
//! pending queue grow.

use tightknit_scheduler::cluster::{AllocationSpec, Command, NodeAdmission, State};

use crate::support::driver::*;
use crate::support::mixed::{MixedSite, Operation, Size};
use crate::support::racks::node_name;
use crate::support::*;

const MODELS: [&str; 4] = ["H100", "A100", "H200", "L40S"];

/// A cluster of four models with one job on each node, which is named after the node's number.
fn full(nodes: usize, queues: &str) -> Driver {
    let mut driver = Driver { is_unchecked: true, ..Driver::default() };
    driver.queues(queues).unwrap();
    let machines = MODELS.map(|model| of_model(&pairs_on_two_sockets(), model));
    for number in 0..nodes {
        let name = node_name(number).to_string();
        driver.register(&name, machines[number % MODELS.len()].clone()).unwrap();
        driver.ask(&number.to_string(), &format!(r#""gpus": 8, "node": "{name}""#));
    }
    driver
}

const PLAIN: &str = "preemption: false\nqueues: [{name: default}]";

/// The request of one of many kinds. They differ in what no node fails.
fn kind(number: usize) -> AllocationSpec {
    spec(1 + number % 8, |spec| {
        spec.wait = true;
        spec.max_run_seconds = Some(10_000 + number as u32);
        spec.needs = conditions(|needs| needs.model = Some(MODELS[number / 8 % 4].into()));
        spec.mix_models = number / 32 % 2 == 1;
        spec.containers = 1 + number / 64;
    })
}

fn steps_of(driver: &mut Driver, act: impl FnOnce(&mut Driver)) -> u64 {
    let before = driver.cluster.steps();
    act(driver);
    driver.cluster.steps() - before
}

#[test]
fn a_change_to_one_node_or_request_costs_the_same_among_more_nodes_and_kinds() {
    type Change = fn(&mut Driver);
    let changes: [(&str, Change); 6] = [
        ("a fault", |driver| {
            let fail = |report: &mut tightknit_scheduler::cluster::Report| {
                report.faults.insert(0, "Xid 79".into());
            };
            driver.report("n00150", fail).unwrap();
        }),
        ("a label", |driver| {
            driver.configure("n00151", |node| drop(node.labels.insert("a".into(), "b".into())));
        }),
        ("a move to another rack", |driver| {
            driver.configure("n00152", |node| {
                node.labels.insert("fabric.topograph.run/tier-0".into(), "r1".into());
            });
        }),
        ("a join", |driver| {
            let topology = of_model(&pairs_on_two_sockets(), "H100").into();
            driver.send(Command::RegisterByAgent(node_name(99_999), topology)).unwrap();
        }),
        ("a leave", |driver| driver.send(Command::Remove(node_name(99_999))).unwrap()),
        ("a request", |driver| drop(driver.allocate("late", kind(3)).unwrap())),
    ];
    let mut sites = [(200, 32), (2000, 320)].map(|(nodes, kinds)| {
        let mut driver = full(nodes, PLAIN);
        for number in 0..kinds {
            driver.allocate(&format!("kind{number}"), kind(number)).unwrap();
        }
        driver
    });
    for (name, change) in changes {
        let [small, large] = sites.each_mut().map(|driver| steps_of(driver, change));
        assert!(large <= 2 * small, "{name}: {small} steps, and then {large}");
    }
}

#[test]
fn a_release_touches_only_the_job_that_is_pinned_to_its_node() {
    let [small, large] = [50, 500].map(|nodes| {
        let mut driver = full(nodes, PLAIN);
        for number in 0..nodes {
            let pinned = format!(r#""gpus": 8, "wait": true, "node": "{}""#, node_name(number));
            driver.ask(&format!("check{number}"), &pinned);
        }
        let steps = steps_of(&mut driver, |driver| driver.release("30"));
        assert_eq!(driver.state("check30"), State::Granted);
        steps
    });
    assert_eq!(small, large);
}

#[test]
fn users_under_limits_add_no_work_and_a_report_that_changes_nothing_takes_none() {
    let [few, many] = [30, 300].map(|users| {
        let mut driver = full(40, "preemption: false\nqueues: [{name: default, user_limit: 320}]");
        for user in 0..users {
            for gpus in [2, 4, 8] {
                let fields = format!(r#""gpus": {gpus}, "wait": true, "user": "u{user}""#);
                driver.ask(&format!("u{user}-{gpus}"), &fields);
            }
        }
        driver.report("n00039", |_| {}).unwrap();
        assert_eq!(steps_of(&mut driver, |driver| driver.report("n00039", |_| {}).unwrap()), 0);
        steps_of(&mut driver, |driver| driver.release("20"))
    });
    assert_eq!(few, many);
}

/// Asks for so many fractions of an A100, no two of which are alike.
fn ask_for_unalike_fractions(driver: &mut Driver, count: u16) {
    for number in 0..count {
        let needs = conditions(|needs| needs.model = Some("A100".into()));
        let spec = AllocationSpec { needs, ..waiting(fraction(100 + number)) };
        driver.allocate(&format!("fraction{number}"), spec).unwrap();
    }
}

#[test]
fn a_release_touches_no_request_for_another_model() {
    let [few, many] = [30, 300].map(|requests| {
        let mut driver = full(40, PLAIN);
        ask_for_unalike_fractions(&mut driver, requests);
        let steps = steps_of(&mut driver, |driver| driver.release("20"));
        assert_eq!(driver.state("fraction0"), State::Queued);
        driver.release("21");
        assert_eq!(driver.state("fraction0"), State::Granted);
        steps
    });
    assert_eq!(few, many);
}

#[test]
fn nodes_that_come_back_touch_no_request_that_could_fit_without_them() {
    let names = Vec::from_iter((0..40).step_by(2).map(|number| node_name(number).to_string()));
    let admit_all = |driver: &mut Driver, admission| {
        for name in &names {
            driver.admit(name, admission);
        }
    };
    let [few, many] = [30, 300].map(|requests| {
        let mut driver = full(40, PLAIN);
        admit_all(&mut driver, NodeAdmission::Cordoned);
        ask_for_unalike_fractions(&mut driver, requests);
        steps_of(&mut driver, |driver| admit_all(driver, NodeAdmission::Open))
    });
    assert_eq!(few, many);
}

#[test]
fn a_search_for_victims_costs_the_same_in_a_larger_cluster() {
    let [small, large] = [200, 2000].map(|nodes| {
        let mut driver = full(nodes, "queues: [{name: owed, guaranteed: 50%}, {name: default}]");
        let gang = r#""gpus": 4, "containers": 2, "queue": "owed", "wait": true"#;
        let steps =
            steps_of(&mut driver, |driver| assert_eq!(driver.ask("gang", gang), State::Queued));
        assert!(driver.reason("gang").contains("1 allocation that it preempts"));
        steps
    });
    assert!(large <= 2 * small, "{small} steps, and then {large}");
}

#[test]
fn positions_hold_in_a_long_line() {
    let mut driver = full(1, PLAIN);
    for number in 0..5000 {
        driver.ask(&format!("job{number}"), r#""wait": true"#);
    }
    for number in (0..5000).step_by(2) {
        driver.release(&format!("job{number}"));
    }
    for number in (1..5000).step_by(98) {
        let wait = driver.cluster.explain_wait(driver.get(&format!("job{number}")), driver.now);
        assert_eq!(wait.unwrap().position, number / 2 + 1);
    }
}

#[test]
fn under_a_mixed_load_no_command_grows_with_the_cluster_and_the_indexes_stay_right() {
    check_mixed_load(false);
}

#[test]
fn nor_does_one_where_every_request_has_amounts_of_its_own_and_a_third_are_slices() {
    check_mixed_load(true);
}

fn check_mixed_load(has_parts: bool) {
    let [small, large] = [100, 1000].map(|nodes| {
        // With more users, each one's limit in the small cluster is the size of the largest gang.
        // Those limits then hold back nearly all that waits, and GPUs stay free.
        let mut site =
            MixedSite::new(Size { nodes, kinds: 200, users: 25, pending: 500, has_parts });
        for _ in 0..1500 {
            site.run_round();
        }
        let mean_steps = Operation::ALL.map(|operation| {
            let samples = site.samples.iter().filter(|sample| sample.operation == operation);
            samples.clone().map(|sample| sample.steps).sum::<u64>() / samples.count() as u64
        });
        assert!(site.utilisation() > 0.85);
        site.silence_and_return();
        site.cluster.check().unwrap();
        site.cluster.check_indexes(site.now).unwrap();
        mean_steps
    });
    for (operation, (small, large)) in Operation::ALL.iter().zip(small.into_iter().zip(large)) {
        // A tick's portion of a search is bounded by itself, and a small cluster does not fill one.
        let is_flat = large <= 3 * small || *operation == Operation::Tick;
        assert!(is_flat, "{operation:?}: {small} steps, and then {large}");
    }
}
