//! The jobs' state machine, case by case.

use std::time::Duration;

use tightknit_scheduler::cluster::{AllocationSpec, Command, NodeAdmission, Queues};
use tightknit_scheduler::jobs::{
    Dependency, EndCause, JobCommand, JobId, JobState, Loss, StopOrder, TaskExit,
};

use crate::support::job_driver::*;

/// A job on both nodes of a cluster.
fn gang_on_two_nodes() -> (JobDriver, JobId) {
    let mut driver = JobDriver::with("a b");
    let id = driver.submit(job_spec(8, |spec| spec.allocation.containers = 2));
    (driver, id)
}

#[test]
fn the_gpus_of_a_job_that_has_ended_go_to_the_next_only_once_they_are_idle() {
    for are_gpus_idle in [true, false] {
        let mut driver = JobDriver::with("a");
        let first = driver.submit(job_spec(8, |_| {}));
        let second = driver.submit(job_spec(8, |_| {}));
        driver.exit(first, "a", TaskExit { are_gpus_idle, ..exited(0) });
        assert_eq!(driver.state(first), JobState::Succeeded);
        assert_eq!(driver.state(second) == JobState::Running, are_gpus_idle);
        driver.pass(1);
        assert_eq!(driver.state(second), JobState::Running);
    }
}

#[test]
fn a_preempted_job_keeps_its_age_and_its_retries() {
    let mut driver = JobDriver::with("a");
    let queues = Queues::parse(b"{preemption: true, queues: [{name: default}]}").unwrap();
    driver.command(Command::SetQueues(queues.into()));
    let old = driver.submit(job_spec(8, |spec| spec.retries = 1));
    let young = driver.submit(job_spec(8, |_| {}));
    let urgent = driver.submit(job_spec(8, |spec| spec.allocation.priority = 1));
    driver.pass(1);
    assert!(matches!(driver.order(old), Some(StopOrder::Notice(_))));

    driver.exit(old, "a", stopped(0));
    driver.exit(urgent, "a", exited(0));
    assert_eq!([driver.state(old), driver.state(young)], [JobState::Running, JobState::Queued]);
    driver.exit(old, "a", exited(1));
    driver.exit(young, "a", exited(0));
    driver.exit(old, "a", exited(2));
    assert_eq!(driver.jobs.status(old).unwrap().exit_code, Some(2));
    assert_eq!(driver.causes(old)[1..], [EndCause::Exited, EndCause::Exited]);
}

#[test]
fn under_notice_one_tasks_exit_does_not_hurry_the_other() {
    let (mut driver, id) = gang_on_two_nodes();
    driver.admit("a", NodeAdmission::Draining(100));
    driver.exit(id, "b", stopped(143));
    driver.pass(99);
    assert_eq!(driver.order(id), Some(StopOrder::Notice(100)));
    driver.reports.get_mut(&node("a")).unwrap().busy = "0-7".parse().unwrap();
    driver.pass(1);
    assert_eq!(driver.order(id), Some(StopOrder::KillAfter(0)));
    driver.exit(id, "a", stopped(137));
    assert_eq!(driver.causes(id), [EndCause::Drained(node("a"))]);
    assert_eq!(driver.state(id), JobState::Queued);
}

#[test]
fn after_a_withdrawn_notice_a_job_is_requeued_if_it_heeds_it_and_else_runs_on() {
    for (seconds, exit, state) in
        [(50, stopped(0), JobState::Running), (101, exited(0), JobState::Succeeded)]
    {
        let mut driver = JobDriver::with("a");
        let id = driver.submit(job_spec(1, |_| {}));
        driver.admit("a", NodeAdmission::Draining(100));
        driver.admit("a", NodeAdmission::Open);
        driver.pass(seconds);
        assert_eq!(driver.order(id).is_some(), seconds < 100);
        driver.exit(id, "a", exit);
        assert_eq!((driver.state(id), driver.causes(id).len()), (state, 1));
    }
}

#[test]
fn a_job_that_finishes_before_its_notice_reaches_it_has_succeeded() {
    let mut driver = JobDriver::with("a");
    let id = driver.submit(job_spec(1, |_| {}));
    driver.admit("a", NodeAdmission::Draining(100));
    driver.exit(id, "a", exited(0));
    assert_eq!(driver.state(id), JobState::Succeeded);
}

#[test]
fn a_failure_for_want_of_a_lost_node_uses_up_no_retry() {
    let (mut driver, id) = gang_on_two_nodes();
    driver.reports.remove(&node("b"));
    driver.exit(id, "a", exited(1));
    driver.pass(31);
    assert_eq!(driver.causes(id), [EndCause::NodeLost { node: node("b"), loss: Loss::Silent }]);
    assert_eq!(driver.state(id), JobState::Queued);
    driver.start_agent("b", "second");
    assert_eq!(driver.state(id), JobState::Running);
}

#[test]
fn a_job_keeps_off_the_node_that_failed_it_while_another_fits() {
    let mut driver = JobDriver::with("a b");
    let id = driver.submit(job_spec(1, |_| {}));
    assert_eq!(driver.nodes_of(id), "a");
    driver.reports.get_mut(&node("a")).unwrap().faults.insert(0, "Xid 79".into());
    driver.exit(id, "a", exited(1));
    assert!(matches!(driver.causes(id)[..], [EndCause::GpuFault { gpu: 0, .. }]));
    assert_eq!(driver.nodes_of(id), "b");

    driver.admit("b", NodeAdmission::Draining(1));
    driver.exit(id, "b", stopped(143));
    assert_eq!(driver.nodes_of(id), "a");
}

#[test]
fn the_first_cause_is_blamed_whichever_exit_comes_first() {
    let of_rank = |rank, exit| TaskExit { rank: Some(rank), failed_ms: Some(1000), ..exit };
    let lost_rank_9 = TaskExit { lost_rank: Some(9), ..of_rank(0, exited(1)) };
    let later = |exit| TaskExit { failed_ms: Some(2000), ..exit };
    for (case, on_a, on_b, code) in [
        ("named by its clique", lost_rank_9.clone(), later(of_rank(9, exited(7))), 7),
        ("stalled", lost_rank_9, of_rank(8, stopped(143)), 143),
        ("killed", of_rank(0, exited(1)), later(of_rank(9, exited(137))), 137),
        ("earlier", later(of_rank(0, exited(1))), of_rank(9, exited(3)), 3),
        ("not stopped", of_rank(0, stopped(143)), later(of_rank(9, exited(3))), 3),
    ] {
        for is_reversed in [false, true] {
            let (mut driver, id) = gang_on_two_nodes();
            let mut exits = [("a", on_a.clone()), ("b", on_b.clone())];
            if is_reversed {
                exits.reverse();
            }
            for (name, exit) in exits {
                driver.exit(id, name, exit);
            }
            assert_eq!(
                driver.reason(id),
                format!("on node b, rank 9 exited with {code}"),
                "{case}"
            );
        }
    }
}

#[test]
fn a_failed_task_stops_the_others_and_one_that_never_reports_is_given_up() {
    let (mut driver, id) = gang_on_two_nodes();
    driver.exit(id, "a", exited(3));
    assert_eq!(driver.order(id), None);
    driver.pass(1);
    assert_eq!(driver.order(id), Some(StopOrder::KillAfter(5)));
    driver.pass(185);
    assert_eq!(driver.jobs.status(id).unwrap().exit_code, Some(3));
}

#[test]
fn a_large_array_takes_a_few_places_in_line_and_keeps_its_age() {
    let mut driver = JobDriver::with("a");
    let array = driver.submit(job_spec(8, |spec| spec.array = "0-99999".parse().ok()));
    let later = driver.submit(job_spec(8, |_| {}));
    for index in 0..100 {
        assert_eq!(driver.cluster.live_from(0).count(), 34);
        driver.exit(job_id(&format!("1_{index}")), "a", exited(0));
    }
    assert_eq!((driver.store.jobs.len(), driver.jobs.queued_jobs()), (134, 99_900));

    driver.send(JobCommand::Cancel(array)).unwrap();
    driver.exit(job_id("1_100"), "a", stopped(143));
    assert_eq!(driver.jobs.status(array).unwrap().counts.unwrap().cancelled, 99_900);
    assert_eq!(driver.state(later), JobState::Running);
}

#[test]
fn a_failure_cancels_a_whole_chain_of_dependents() {
    let mut driver = JobDriver::with("a");
    let first = driver.submit(job_spec(1, |_| {}));
    let mut last = first;
    for _ in 0..600 {
        let after = Dependency { job: last, must_succeed: true };
        last = driver.submit(job_spec(1, |spec| spec.after.push(after)));
    }
    driver.restart();
    driver.exit(first, "a", exited(1));
    assert_eq!(driver.reason(last), "job 600, which it waited for, did not succeed");
}

#[test]
fn a_job_goes_only_to_an_agent_that_runs_jobs() {
    let mut driver = JobDriver::with("a");
    driver.reports.get_mut(&node("a")).unwrap().agent.capabilities = None;
    driver.pass(1);
    let refusal = driver.send(JobCommand::Submit(job_spec(1, |_| {}))).unwrap_err().to_string();
    assert!(refusal.contains("an agent that is too old to run jobs"), "{refusal}");
    driver.command(Command::Allocate("plain".to_owned().into(), AllocationSpec::new(1)));
}

#[test]
fn old_jobs_are_forgotten_and_their_numbers_never_come_again() {
    let mut driver = JobDriver::with("a");
    for _ in 0..2 {
        let id = driver.submit(job_spec(1, |_| {}));
        driver.exit(id, "a", exited(0));
    }
    driver.now += Duration::from_secs(31 * 24 * 3600);
    driver.pass(1);
    assert_eq!(Vec::from_iter(driver.store.jobs.keys()), [&job_id("2")]);
    driver.restart();
    assert_eq!(driver.submit(job_spec(1, |_| {})), job_id("3"));
}
