//! The queue model: a parent's spare guarantee, limits on requests and models, and dry runs.

use crate::support::driver::*;
use crate::support::*;
use proptest::prelude::*;
use tightknit_scheduler::cluster::State::{Expired, Granted, Queued};
use tightknit_scheduler::cluster::{Command, Event, Preemption, Queues, Refusal};
use tightknit_scheduler::simulation::{Fleet, Jobs, Machines, Rule, Simulation};

/// One node of eight GPUs, on which all sets of a size are equally good.
pub fn eight(queues: &str) -> Driver {
    let mut driver = Driver::with("n", &tree(8, &[(8, "NV18")]));
    driver.queues(queues).unwrap();
    driver
}

/// The fields of a request that waits. `more` starts with a comma.
pub fn job(queue: &str, gpus: usize, more: &str) -> String {
    format!(r#""queue": "{queue}", "gpus": {gpus}, "wait": true{more}"#)
}

fn parse(yaml: &str) -> Result<Queues, String> {
    Queues::parse(yaml.as_bytes()).map_err(|error| error.to_string())
}

#[test]
fn backfill_seconds_is_read_and_defaults_to_900() {
    for (line, seconds) in [
        ("", 900),
        ("backfill_seconds:", 900),
        ("backfill_seconds: 0", 0),
        ("backfill_seconds: 120", 120),
        ("backfill_seconds: '120'", 120),
        ("backfill_seconds: 120.0", 120),
    ] {
        let driver = eight(&format!("{line}\nqueues: [{{name: a}}]"));
        assert_eq!(driver.cluster.queue_settings().backfill_seconds(), seconds, "{line}");
    }
    assert_eq!(Queues::default().backfill_seconds(), 900);
}

#[test]
fn a_bad_limit_is_refused_with_its_fix() {
    let many_models = Vec::from_iter((0..33).map(|number| format!("M{number}: 1"))).join(", ");
    let many_models = format!("model_limits: {{{many_models}}}");
    for (top, field, message) in [
        ("backfill_seconds: -1", "", "backfill_seconds: it is -1; give 0 to 4294967295"),
        ("backfill_seconds: 15m", "", "a whole number without a unit"),
        ("usage_half_life_seconds: 7-0", "", "a whole number without a unit"),
        ("", "usage_half_life_seconds: -5", "line 3: `usage_half_life_seconds` is -5; give 0 to"),
        ("", "max_run_seconds: 0", "line 3: `max_run_seconds` is 0; give 1 to"),
        ("", "max_run_seconds: 1.5", "a whole number without a unit"),
        ("", "max_priority: 3000000000", "`max_priority` is 3000000000; give -2147483648 to"),
        ("", "model_limits: {H100: -1}", "line 3: the limit of `H100` is -1; give 0 to"),
        ("", "model_limits: {H100: 50%}", "a whole number without a unit"),
        ("", "model_limits: {'-': 1}", "`-` in `model_limits` is not a model"),
        ("", &many_models, "has over 32 models, which is the limit"),
    ] {
        let error = parse(&format!("{top}\nqueues:\n- name: a\n  {field}\n")).unwrap_err();
        assert!(error.contains(message), "{top}{field}: {error}");
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    /// The service stores the queues as JSON, and `queues check` prints that for a later load.
    #[test]
    fn the_limits_read_back_as_they_are_stored(
        backfill: u32,
        half_life: u32,
        run in 1..=u32::MAX,
        priority: i32,
        model in "[A-Z0-9][A-Za-z0-9 -]{0,20}",
        gpus in 0..100_000usize,
    ) {
        let queues = parse(&format!(
            "backfill_seconds: {backfill}\nqueues: [{{name: a, max_run_seconds: {run}, \
             max_priority: {priority}, usage_half_life_seconds: {half_life}, \
             model_limits: {{'{model}': {gpus}, 4090: 1}}}}]"
        ));
        let queues = queues.unwrap();
        let stored = serde_json::to_string(&queues).unwrap();
        prop_assert_eq!(&serde_json::from_str::<Queues>(&stored).unwrap(), &queues);
        prop_assert_eq!(parse(&stored).unwrap(), queues);
    }
}

#[test]
fn a_parents_spare_guarantee_is_shared_by_its_leaves() {
    const ONE_LEAF: &str = "{name: org, guaranteed: 4, queues: [{name: a}]}";
    const TWO_LEAVES: &str = "{name: org, guaranteed: 8, queues: [{name: a}, {name: b}]}";
    const PART_GIVEN: &str =
        "{name: org, guaranteed: 8, queues: [{name: a, guaranteed: 4}, {name: b}]}";
    const NESTED: &str = "{name: org, guaranteed: 4, queues: [{name: lab, queues: [{name: a}]}]}";
    struct Case {
        name: &'static str,
        parent: &'static str,
        /// The queue of each of the eight one-GPU jobs that run: `a`, `b`, or `o` for outside.
        running: &'static str,
        asks: (&'static str, usize),
        /// The queues of the jobs that get notice, in alphabetical order.
        victims: &'static str,
    }
    let case = |name, parent, running, asks, victims| Case { name, parent, running, asks, victims };
    for Case { name, parent, running, asks: (queue, gpus), victims } in [
        case("a leaf claims the spare from outside", ONE_LEAF, "oooooooo", ("a", 4), "oooo"),
        case("but no more than the spare", ONE_LEAF, "oooooooo", ("a", 5), ""),
        case("what the leaf holds counts", ONE_LEAF, "aaoooooo", ("a", 3), ""),
        case("the spare passes down two levels", NESTED, "oooooooo", ("a", 4), "oooo"),
        case("an idle sibling leaves all the spare", TWO_LEAVES, "oooooooo", ("a", 6), "oooooo"),
        case("siblings get equal parts", TWO_LEAVES, "aaaaaaaa", ("b", 4), "aaaa"),
        case("a sibling keeps its part", TWO_LEAVES, "aaaaaaaa", ("b", 5), ""),
        case("a sibling's own guarantee is no spare", PART_GIVEN, "oooooooo", ("b", 5), ""),
        case("a part comes on top of a guarantee", PART_GIVEN, "bbbbbbbb", ("a", 6), "bbbbbb"),
        case("and is kept on top of it", PART_GIVEN, "aaaaaaaa", ("b", 3), ""),
        case("a borrower claims nothing", ONE_LEAF, "aaaaaaaa", ("o", 1), ""),
    ] {
        let mut driver = eight(&format!("queues: [{parent}, {{name: o}}]"));
        for (number, queue) in running.chars().enumerate() {
            let state = driver.ask(&format!("{queue}{number}"), &job(&queue.to_string(), 1, ""));
            assert_eq!(state, Granted, "{name}");
        }
        driver.ask("claim", &job(queue, gpus, ""));
        driver.pass(2);
        let noticed = driver.noticed();
        assert_eq!(noticed.replace(|c: char| !c.is_alphabetic(), ""), victims, "{name}");

        for victim in noticed.split_whitespace() {
            driver.release(victim);
        }
        let expected = if victims.is_empty() { Queued } else { Granted };
        assert_eq!(driver.state("claim"), expected, "{name}");
    }
}

#[test]
fn what_a_leaf_has_claimed_from_the_spare_is_not_taken_back() {
    let mut driver = eight(
        "queues: [{name: org, guaranteed: 4, queues: [{name: a}]}, {name: o, guaranteed: 4}]",
    );
    driver.ask("a", &job("a", 4, ""));
    driver.ask("held", &job("o", 4, ""));
    driver.ask("more", &job("o", 1, ""));
    driver.pass(2);
    assert_eq!((driver.state("more"), driver.noticed()), (Queued, String::new()));
    assert_eq!(Vec::from_iter(driver.cluster.queues().map(|queue| queue.claimable)), [4, 4, 4]);
}

#[test]
fn a_queue_limits_run_time_and_priority() {
    const QUEUES: &str = "queues:
- name: lab
  max_run_seconds: 60
  max_priority: 5
  queues: [{name: inherits}, {name: own, max_run_seconds: 600, max_priority: 9}]
- name: open";
    for (name, queue, fields, outcome) in [
        ("no run limit gets the queue's", "inherits", "", Ok(Some(60))),
        ("a shorter one stays", "inherits", r#", "max_run_seconds": 10"#, Ok(Some(10))),
        (
            "both limits may be reached",
            "inherits",
            r#", "max_run_seconds": 60, "priority": 5"#,
            Ok(Some(60)),
        ),
        ("a child's limits replace its parent's", "own", r#", "priority": 9"#, Ok(Some(600))),
        ("another queue has none", "open", r#", "priority": 99"#, Ok(None)),
        (
            "too long a run",
            "inherits",
            r#", "max_run_seconds": 61"#,
            Err("`max_run_seconds` is 61, and queue inherits allows at most 60; \
                 lower it, or use another queue"),
        ),
        (
            "too high a priority",
            "own",
            r#", "priority": 10"#,
            Err("`priority` is 10, and queue own allows at most 9; lower it, or use another queue"),
        ),
    ] {
        let result = eight(QUEUES).allocate("job", asks(&job(queue, 1, fields)));
        let expected = outcome.map_err(|message| Refusal::Invalid(message.into()));
        assert_eq!(result.map(|granted| granted.spec.max_run_seconds), expected, "{name}");
    }
}

#[test]
fn a_queues_run_limit_ends_a_job_and_is_no_part_of_its_request() {
    let mut driver = eight("queues: [{name: a, max_run_seconds: 60}]");
    driver.ask("job", &job("a", 1, ""));
    let spec = &driver.get("job").spec;
    assert!(spec.repeats(&asks(&job("a", 1, ""))));
    assert!(!spec.repeats(&asks(&job("a", 1, r#", "max_run_seconds": 60"#))));

    driver.queues("queues: [{name: a, max_run_seconds: 10}]").unwrap();
    driver.pass(59);
    assert_eq!(driver.state("job"), Granted);
    driver.pass(1);
    assert_eq!(driver.state("job"), Expired);
}

#[test]
fn a_queues_run_limit_ends_simulated_jobs_unless_they_fill_the_cluster() {
    let fleet = Fleet::parse(b"name,gpus,model\na,8,V100\n", &Machines::default()).unwrap();
    let simulate = |jobs: &Jobs| {
        let mut simulation = Simulation::new(&fleet, jobs);
        let queues = parse("queues: [{name: default, max_run_seconds: 10}]").unwrap();
        simulation.queues = Some(queues.into());
        simulation.run(Rule::Tightknit, |_| {})
    };
    let jobs = Jobs::parse(b"submit,duration,gpus\n0,100,4\n0,100,4\n").unwrap();
    assert_eq!(simulate(&jobs).makespan_seconds.round(), 10.0);
    assert!(simulate(&jobs.into_filling()).utilisation > 0.99);
}

const H100: &str = r#", "needs": {"model": "H100"}"#;

/// Eight GPUs each of two models. The node `h` has the better links.
fn two_models() -> Driver {
    let mut driver = Driver::with("h", &of_model(&tree(8, &[(8, "NV18")]), "NVIDIA H100 PCIe"));
    driver.register("l", of_model(&tree(8, &[(8, "PIX")]), "NVIDIA L4")).unwrap();
    let queues = "queues:
- name: lab
  model_limits: {H100: 6}
  queues: [{name: a, model_limits: {h100: 4}}, {name: b}]
- name: open";
    driver.queues(queues).unwrap();
    driver
}

/// What counts against each limit on a model, parents first.
fn held_under_limits(driver: &Driver) -> Vec<usize> {
    driver.cluster.queues().flat_map(|queue| &queue.model_limits).map(|limit| limit.used).collect()
}

#[test]
fn the_gpus_of_a_model_are_counted_on_the_whole_path() {
    let mut driver = two_models();
    driver.ask("a", &job("a", 3, H100));
    driver.ask("b", &job("b", 2, H100));
    driver.ask("outside", &job("open", 1, H100));
    driver.ask("other model", &job("a", 1, r#", "node": "l""#));
    assert_eq!(held_under_limits(&driver), [5, 3]);
    driver.restart(10);
    assert_eq!(held_under_limits(&driver), [5, 3]);

    driver.register("l", of_model(&tree(8, &[(8, "PIX")]), "NVIDIA H100 NVL")).unwrap();
    assert_eq!(held_under_limits(&driver), [6, 4]);
    driver.release("a");
    assert_eq!(held_under_limits(&driver), [3, 1]);
    driver.queues("queues: [{name: a}, {name: b, model_limits: {PCIe: 1}}, {name: open}]").unwrap();
    assert_eq!(held_under_limits(&driver), [2]);
}

#[test]
fn a_request_for_more_of_a_model_than_its_limit_is_refused() {
    for (fields, refusal) in [
        (
            job("a", 5, H100),
            Refusal::NeverFits("it asks for 5 GPUs of model h100, and queue a may have 4".into()),
        ),
        (
            job("b", 7, r#", "wait": false, "needs": {"model": "H100 PCIe"}"#),
            Refusal::OverLimit("it asks for 7 GPUs of model H100, and queue lab may have 6".into()),
        ),
    ] {
        assert_eq!(two_models().allocate("job", asks(&fields)), Err(refusal));
    }
    assert_eq!(two_models().ask("job", &job("a", 8, r#", "needs": {"model": "L4"}"#)), Granted);
}

#[test]
fn a_request_over_a_models_limit_gets_another_model_or_waits() {
    // Each case starts with `a` holding 3 of its 4 H100s, and `lab` 3 of its 6.
    for (name, fields, node) in [
        ("the last GPU under the limit", job("a", 1, H100), Some("h")),
        ("over its own limit, any model", job("a", 2, ""), Some("l")),
        (
            "over its own limit, a preference",
            job("a", 2, r#", "prefers": {"model": "H100"}"#),
            Some("l"),
        ),
        ("over its own limit, a requirement", job("a", 2, H100), None),
        ("over its own limit, pinned", job("a", 2, r#", "node": "h""#), None),
        ("within its parent's limit", job("b", 3, H100), Some("h")),
        ("over its parent's limit", job("b", 4, H100), None),
        ("another queue", job("open", 5, H100), Some("h")),
    ] {
        let mut driver = two_models();
        driver.ask("held", &job("a", 3, H100));
        driver.ask("job", &fields);
        let place = driver.place("job");
        assert_eq!(place.split_once(':').map(|(node, _)| node), node, "{name}");
        if node.is_none() {
            let reason = driver.reason("job");
            assert!(
                reason.to_uppercase().contains("H100") && reason.contains("queue"),
                "{name}: {reason}"
            );
            driver.release("held");
            assert_eq!(driver.state("job"), Granted, "{name}");
        }
    }
}

fn dry_run(driver: &Driver, fields: &str) -> Option<Preemption> {
    let events = driver.cluster.decide(Command::Allocate(id(""), asks(fields)), driver.now);
    let Event::Allocation(allocation) = &events.unwrap()[0] else { panic!("no allocation") };
    driver.cluster.would_preempt(allocation, driver.now)
}

#[test]
fn a_dry_run_names_the_victims_and_gpus_that_the_request_then_gets() {
    const HALVES: &str = "queues: [{name: a, guaranteed: 4}, {name: b, guaranteed: 4}]";
    const SPARE: &str = "queues: [{name: a}, {name: org, guaranteed: 4, queues: [{name: b}]}]";
    const OFF: &str = "preemption: false\nqueues: [{name: a}, {name: b, guaranteed: 4}]";
    for (name, queues, fields, victims) in [
        ("it fits now", HALVES, job("b", 1, ""), ""),
        ("it claims its guarantee", HALVES, job("b", 3, ""), "low"),
        ("it claims its parent's spare", SPARE, job("b", 3, ""), "low"),
        ("it has a higher priority", HALVES, job("a", 3, r#", "priority": 1"#), "low"),
        ("it needs two victims", HALVES, job("a", 8, r#", "priority": 9"#), "high low"),
        ("it is a gang", HALVES, job("a", 4, r#", "containers": 2, "priority": 9"#), "high low"),
        ("it would borrow", HALVES, job("b", 5, ""), ""),
        ("preemption is off", OFF, job("b", 3, ""), ""),
    ] {
        let mut driver = eight(queues);
        driver.ask("high", &job("a", 4, r#", "priority": 5"#));
        driver.ask("low", &job("a", 3, ""));
        let foreseen = dry_run(&driver, &fields);

        driver.ask("job", &fields);
        driver.pass(2);
        assert_eq!(driver.noticed(), victims, "{name}");
        assert_eq!(foreseen.is_none(), victims.is_empty(), "{name}");
        let Some(foreseen) = foreseen else { continue };
        assert_eq!(foreseen.victims, Vec::from_iter(victims.split(' ').map(id)), "{name}");
        for victim in victims.split(' ') {
            driver.release(victim);
        }
        let place = foreseen.placement.iter().map(|each| format!("{}:{}", each.node, each.gpus));
        assert_eq!(Vec::from_iter(place).join(" "), driver.place("job"), "{name}");
    }
}
