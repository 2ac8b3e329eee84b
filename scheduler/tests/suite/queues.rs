//! Shares, the order of service, reservations and preemption.

use crate::support::driver::*;
use crate::support::*;
use proptest::prelude::*;
use tightknit_scheduler::cluster::State::{Granted, Preempted, Queued};
use tightknit_scheduler::cluster::{Queues, Refusal};

const HALVES: &str =
    "grace_seconds: 30\nqueues: [{name: a, guaranteed: 50%}, {name: b, guaranteed: 50%}]";

fn eight(queues: &str) -> Driver {
    let mut driver = Driver::with("n", &pairs_on_two_sockets());
    driver.queues(queues).unwrap();
    driver
}

fn job(queue: &str, gpus: usize, more: &str) -> String {
    format!(r#""queue": "{queue}", "gpus": {gpus}, "wait": true{more}"#)
}

#[test]
fn shares_nest_and_follow_the_size_of_the_cluster() {
    let mut driver = eight(
        "queues:
- {name: lab, guaranteed: 75%, maximum: 87.5%, user_limit: 50%, \
   queues: [{name: x, guaranteed: 50%}, {name: y, guaranteed: 9, maximum: 10}]}
- {name: rest}",
    );
    let shares = |driver: &Driver| {
        Vec::from_iter(
            driver
                .cluster
                .queues()
                .map(|queue| (queue.guaranteed, queue.maximum, queue.user_limit)),
        )
    };
    assert_eq!(shares(&driver), [(6, 7, Some(3)), (1, 7, Some(3)), (4, 7, Some(3)), (0, 8, None)]);
    driver.register("large", tree(24, &[])).unwrap();
    assert_eq!(
        shares(&driver),
        [(24, 28, Some(14)), (12, 28, Some(14)), (9, 10, Some(5)), (0, 32, None)]
    );
    for queue in ["x", "lab.x", "root.lab.x"] {
        assert_eq!(driver.ask(queue, &job(queue, 1, "")), Granted);
    }
    for queue in ["lab", "rest.x", "default"] {
        assert_eq!(
            driver.refusal(&job(queue, 1, "")),
            format!("no queue `{queue}` takes allocations; set the queue to one of x, y, rest")
        );
    }
}

#[test]
fn a_bad_file_is_refused_by_line() {
    for (lines, message) in [
        (
            "- name: a\n  guaranteed: 60%\n- name: b\n  guaranteed: 41%",
            "line 5: `b` and the queues beside it are guaranteed more",
        ),
        (
            "- name: a\n  guaranteed: 60%\n  maximum: 50%",
            "line 3: `a` is guaranteed more than its maximum",
        ),
        ("- name: a\n  maximum: 0.5", "line 3: `maximum` is `0.5`; give a share"),
        ("- name: a\n  user_limit: -1", "line 3: `user_limit` is `-1`"),
        ("- name: a\n  queues:\n  - name: a", "line 4: `a` is defined twice"),
        (
            "- name: a\n  queues:\n  - {name: b, guaranteed: 4}",
            "line 4: `b` is guaranteed a part of a queue that has no guarantee",
        ),
        ("- name: a.b", "line 2: `a.b` is not a name"),
        ("- name: a\n  capacity: 50%", "line 3"),
        (" []", "there are none"),
    ] {
        let error =
            Queues::parse(format!("queues:\n{lines}\n").as_bytes()).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_reload_takes_effect_at_once_but_strands_no_allocation() {
    let mut driver = eight("queues: [{name: a, maximum: 2}]");
    assert_eq!(
        [driver.ask("1", &job("a", 2, "")), driver.ask("2", &job("a", 2, ""))],
        [Granted, Queued]
    );
    for gone in ["queues: [{name: b}]", "queues: [{name: a, queues: [{name: b}]}]"] {
        assert!(matches!(driver.queues(gone), Err(Refusal::QueueInUse { .. })));
    }
    driver.queues("queues: [{name: a, maximum: 4}]").unwrap();
    assert_eq!(driver.state("2"), Granted);
}

#[test]
fn limits_hold_for_queues_and_users_and_say_so() {
    let mut driver = eight("queues: [{name: a, maximum: 75%, user_limit: 4}]");
    let of = |user: &str, gpus| job("a", gpus, &format!(r#", "user": "{user}""#));
    assert_eq!(
        driver.refusal(&of("u", 5)),
        "waiting would not help: it asks for 5 GPUs, and user u in queue a may have 4"
    );
    assert_eq!(
        [
            driver.ask("1", &of("u", 3)),
            driver.ask("2", &of("u", 2)),
            driver.ask("3", &of("v", 2)),
            driver.ask("4", &of("v", 2))
        ],
        [Granted, Queued, Granted, Queued]
    );
    assert_eq!(driver.reason("2"), "it asks for 2 GPUs; user u in queue a has 3 of at most 4");
    assert_eq!(driver.reason("4"), "it asks for 2 GPUs; queue a has 5 of at most 6");
    assert_eq!(driver.ask("small", &of("w", 1)), Queued);
    assert!(driver.reason("small").ends_with("and 2 are kept for allocation 4, which is ahead"));
}

#[test]
fn the_order_is_fair_share_then_priority_then_age() {
    let mut driver = eight(&format!("preemption: false\n{HALVES}"));
    for at in 0..8 {
        assert_eq!(driver.ask(&format!("lent{at}"), &job("a", 1, "")), Granted);
    }
    for (name, queue, priority) in
        [("a-urgent", "a", 9), ("b-old", "b", 0), ("b-young", "b", 0), ("b-urgent", "b", 1)]
    {
        driver.ask(name, &job(queue, 1, &format!(r#", "priority": {priority}"#)));
    }
    let order = ["b-urgent", "b-old", "b-young", "a-urgent"];
    assert_eq!(
        order.map(|name| driver
            .cluster
            .explain_wait(driver.get(name), driver.now)
            .unwrap()
            .position),
        [1, 2, 3, 4]
    );
    for (at, name) in order.into_iter().enumerate() {
        assert_eq!(driver.state(name), Queued);
        driver.release(&format!("lent{at}"));
        assert_eq!(driver.state(name), Granted);
    }
}

#[test]
fn a_stream_of_small_jobs_does_not_starve_a_large_one() {
    let mut driver = Driver::with("a b", &pairs_on_two_sockets());
    for at in 0..16 {
        driver.ask(&at.to_string(), "");
    }
    driver.ask("large", &job("default", 8, ""));
    let mut ended = 0;
    while driver.state("large") == Queued {
        driver.ask(&(16 + ended).to_string(), &job("default", 1, ""));
        // The two nodes' jobs end by turns.
        driver.release(&(ended / 2 + ended % 2 * 8).to_string());
        ended += 1;
    }
    assert!(ended <= 16);
    assert_eq!(driver.state("16"), Granted, "the other node went on serving small jobs");
}

#[test]
fn only_a_job_that_must_end_in_time_backfills() {
    let mut driver = Driver::with("a", &pairs_on_two_sockets());
    driver.ask("running", r#""gpus": 4, "max_run_seconds": 100"#);
    driver.ask("head", &job("default", 8, ""));
    driver.pass(10);
    assert!(
        driver
            .reason("head")
            .ends_with("it holds the reservation on a, due to be free within 90 s")
    );
    for (name, more, state) in [
        ("endless", "", Queued),
        ("leased", r#", "ttl_seconds": 5"#, Queued),
        ("long", r#", "max_run_seconds": 91"#, Queued),
        ("short", r#", "max_run_seconds": 90"#, Granted),
    ] {
        assert_eq!(driver.ask(name, &job("default", 4, more)), state, "{name}");
    }
    driver.ask("later", &job("default", 4, r#", "max_run_seconds": 50"#));
    driver.release("short");
    assert_eq!(["endless", "later"].map(|name| driver.state(name)), [Queued, Granted]);
    driver.release("later");
    assert_eq!(
        driver.reason("endless"),
        "0 of 1 nodes fit: 1 has room that is kept for a waiting allocation; \
         allocation head holds the reservation, \
         and only a job with a time limit of at most 90 s may start before it"
    );
}

#[test]
fn without_backfill_seconds_only_a_higher_priority_passes_a_reservation_of_unknown_start() {
    let mut driver = Driver::with("a", &pairs_on_two_sockets());
    driver.queues("preemption: false\nbackfill_seconds: 0\nqueues: [{name: default}]").unwrap();
    driver.ask("running", r#""gpus": 4"#);
    driver.ask("head", &job("default", 8, ""));
    assert_eq!(driver.ask("short", &job("default", 1, r#", "max_run_seconds": 1"#)), Queued);
    assert_eq!(driver.ask("urgent", &job("default", 1, r#", "priority": 1"#)), Granted);
    assert_eq!(driver.noticed(), "");
}

#[test]
fn a_lent_share_comes_back_after_notice_and_release() {
    let mut driver = eight(HALVES);
    for name in ["1", "2", "3", "4"] {
        driver.ask(name, &job("a", 2, ""));
        driver.pass(5);
    }
    assert_eq!(driver.ask("owed", &job("b", 4, "")), Queued);
    assert_eq!(driver.noticed(), "3 4", "the youngest lose the least work");
    assert_eq!(driver.ask("beyond", &job("b", 2, "")), Queued);
    driver.pass(29);
    driver.release("3");
    driver.ask("cheeky", &job("a", 2, r#", "priority": -1"#));
    assert_eq!((driver.state("4"), driver.state("cheeky")), (Granted, Queued));
    driver.pass(1);
    assert_eq!((driver.state("4"), driver.state("owed")), (Preempted, Queued));
    assert!(
        driver
            .reason("owed")
            .starts_with("it waits for the release of 1 allocation that it preempts (4)")
    );
    driver.release("4");
    driver.pass(100);
    assert_eq!((driver.state("owed"), driver.noticed()), (Granted, String::new()));
}

#[test]
fn victims_are_the_least_harmful_and_then_those_with_the_best_set() {
    // GPUs 0 to 7, in NVLink pairs, each held at this priority.
    for (priorities, victims) in
        [([0, 3, 0, 3, 0, 0, 0, 9], "4 5"), ([0, 9, 1, 9, 2, 9, 3, 9], "0 2")]
    {
        let mut driver = eight("queues: [{name: default}]");
        for (gpu, priority) in priorities.into_iter().enumerate() {
            driver.ask(&gpu.to_string(), &format!(r#""priority": {priority}"#));
            assert_eq!(driver.place(&gpu.to_string()), format!("n:{gpu}"));
        }
        driver.ask("urgent", &job("default", 2, r#", "priority": 5"#));
        assert_eq!(driver.noticed(), victims);
    }
    let mut driver = Driver::with("n", &tree(10, &[(10, "NV18")]));
    driver.queues("queues: [{name: default}]").unwrap();
    for (name, gpus) in [("3a", 3), ("4", 4), ("3b", 3)] {
        driver.ask(name, &job("default", gpus, ""));
    }
    driver.ask("urgent", &job("default", 4, r#", "priority": 5"#));
    assert_eq!(driver.noticed(), "4");
}

#[test]
fn nobody_is_evicted_unless_the_gang_will_then_fit() {
    let mut driver = Driver::with("a b", &pairs_on_two_sockets());
    driver.queues("queues: [{name: default}]").unwrap();
    driver.ask("low", r#""gpus": 8"#);
    driver.ask("high", r#""priority": 9"#);
    driver.ask("gang", &job("default", 8, r#", "containers": 2, "priority": 5"#));
    driver.pass(100);
    assert_eq!(driver.noticed(), "");
    driver.release("high");
    driver.pass(1);
    assert_eq!(driver.noticed(), "low");
    driver.restart(1000);
    assert_eq!((driver.noticed().as_str(), driver.state("low")), ("low", Granted));
    driver.release("gang");
    assert_eq!(driver.noticed(), "");
}

#[test]
fn victims_are_spared_when_room_comes_free_elsewhere() {
    let mut driver = eight("queues: [{name: default}]");
    driver.ask("low", r#""gpus": 4"#);
    driver.ask("high", r#""gpus": 4, "priority": 9"#);
    driver.ask("urgent", &job("default", 4, r#", "priority": 5"#));
    assert_eq!(driver.noticed(), "low");
    driver.release("high");
    assert_eq!((driver.state("urgent"), driver.noticed()), (Granted, String::new()));
}

#[test]
fn several_jobs_preempt_at_once_and_share_a_large_victim() {
    let mut driver = eight(HALVES);
    driver.ask("large", &job("a", 8, ""));
    for at in 0..4 {
        driver.ask(&at.to_string(), &job("b", 1, ""));
    }
    driver.pass(1);
    driver.release("0");
    driver.pass(29);
    assert_eq!(
        driver.state("large"),
        Preempted,
        "its notice outlasts the job that it was first given for"
    );
}

#[test]
fn a_higher_priority_also_makes_room_under_a_limit_and_a_protected_queue_is_left_alone() {
    let mut driver =
        eight("queues: [{name: a, maximum: 4, guaranteed: 4}, {name: b, preemptible: false}]");
    driver.ask("low", &job("a", 4, ""));
    driver.ask("urgent", &job("a", 2, r#", "priority": 1"#));
    assert_eq!((driver.noticed().as_str(), driver.state("urgent")), ("low", Queued));
    driver.release("low");
    assert_eq!(driver.ask("safe", &job("b", 6, "")), Granted);
    driver.ask("owed", &job("a", 2, ""));
    driver.pass(100);
    assert_eq!((driver.state("urgent"), driver.noticed()), (Granted, String::new()));
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn any_file_is_refused_or_reads_back_from_its_stored_form(
        queues in prop::collection::vec(
            ("[a-e.]{1,2}", "[0-9]{1,2}(\\.[0-9]{1,3})?%?", "-?[0-9]{2}%?", any::<bool>()),
            0..4,
        ),
    ) {
        let mut yaml = String::from("queues:\n");
        let mut indent = String::new();
        for (name, guaranteed, maximum, is_inside) in queues {
            if is_inside && yaml.lines().count() > 1 {
                yaml += &format!("{indent}  queues:\n");
                indent += "  ";
            }
            yaml += &format!("{indent}- name: {name}\n");
            yaml += &format!("{indent}  guaranteed: {guaranteed}\n{indent}  maximum: {maximum}\n");
        }
        if let Ok(queues) = Queues::parse(yaml.as_bytes()) {
            let stored = serde_json::to_string(&queues).unwrap();
            prop_assert_eq!(serde_json::from_str::<Queues>(&stored).unwrap(), queues);
        }
    }
}

#[test]
fn a_guarantee_passes_the_reservation_of_a_borrower_that_holds_nothing() {
    for tree in [
        "[{name: a, guaranteed: 8}, {name: b, guaranteed: 8}]",
        "[{name: p, guaranteed: 14, maximum: 14, \
         queues: [{name: a, guaranteed: 7}, {name: b, guaranteed: 7}]}]",
    ] {
        let mut driver = Driver::with("m n", &pairs_on_two_sockets());
        driver.queues(&format!("queues: {tree}")).unwrap();
        driver.ask("small", r#""queue": "a", "gpus": 2"#);
        assert_eq!(
            driver.ask("large", r#""queue": "b", "gpus": 7, "containers": 2, "wait": true"#),
            Queued
        );
        assert_eq!(driver.ask("owed", r#""queue": "a", "gpus": 2"#), Granted);
    }
}

#[test]
fn a_higher_priority_inherits_what_preemption_has_cleared() {
    let mut driver = Driver::with("n", &pairs_on_two_sockets());
    driver.queues("queues: [{name: a}, {name: b, guaranteed: 8}]").unwrap();
    driver.ask("borrower", r#""queue": "a", "gpus": 8"#);
    for (name, priority) in [("low", 1), ("high", 9)] {
        driver.ask(
            name,
            &format!(r#""queue": "b", "gpus": 8, "wait": true, "priority": {priority}"#),
        );
        driver.pass(2);
    }
    driver.release("borrower");
    assert_eq!([driver.state("low"), driver.state("high")], [Queued, Granted]);
}

#[test]
fn a_gang_has_the_notice_of_the_drains_that_stand() {
    use tightknit_scheduler::cluster::NodeAdmission::{Draining, Open};
    let mut driver = Driver::with("m n", &pairs_on_two_sockets());
    driver.ask("gang", r#""gpus": 8, "containers": 2"#);
    for (node, admission, due_ms) in [
        ("m", Draining(100), 100_000),
        ("n", Draining(2), 2000),
        ("n", Open, 100_000),
        ("m", Draining(600), 600_000),
    ] {
        driver.admit(node, admission);
        assert_eq!(driver.get("gang").notice.as_ref().unwrap().due_ms, due_ms);
    }
}
