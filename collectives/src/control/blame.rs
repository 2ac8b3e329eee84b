//! Finds the rank to blame for a wait that has reached its deadline.
//!
//! The rank that is waited for is often waiting too. So the waits are followed from rank to rank,
//! until they reach one that does not answer or is in no call.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::failure::Failure;
use super::frames::{Progress, Wait, WaitReport};

/// How a rank reacted to a probe.
pub(super) enum Answer {
    Given(WaitReport),
    /// Its link is open, and no report came in time.
    Silent,
    /// Its link is closed.
    Gone,
}

/// The failure that explains why `own_wait` has not ended. `answers` is by rank.
///
/// Of the ranks that the waits lead to, the culprit is, in this order: one that is silent or gone,
/// one that is in no call, one that holds up a GPU, and one that is in another call.
pub(super) fn blame(
    own_rank: usize,
    own_wait: &Wait,
    answers: &[Answer],
    timeout: Duration,
) -> Failure {
    let mut to_visit = VecDeque::from([own_rank]);
    let mut seen = BTreeSet::from([own_rank]);
    // The first of each that the search meets.
    let mut idle_rank = None;
    let mut gpu_waiter = None;
    let mut mismatch = None;

    while let Some(rank) = to_visit.pop_front() {
        let report = match answers.get(rank) {
            Some(Answer::Given(report)) => report,
            Some(Answer::Silent) => return Failure::Stalled(rank),
            Some(Answer::Gone) | None => return Failure::Gone(rank),
        };
        if report.progress.is_inside_nccl() {
            // NCCL blocks a call once its queue is full, and no watchdog reports that wait.
            gpu_waiter.get_or_insert(report.progress);
        } else if report.waits.is_empty() {
            idle_rank.get_or_insert(rank);
        }
        for wait in &report.waits {
            for &peer in &wait.peers {
                if seen.insert(peer) {
                    to_visit.push_back(peer);
                }
            }
            if wait.peers.is_empty() {
                gpu_waiter.get_or_insert(report.progress);
            } else if wait.call != own_wait.call && mismatch.is_none() {
                mismatch = Some(Failure::mismatch(own_rank, &own_wait.call, rank, &wait.call));
            }
        }
    }

    if let Some(rank) = idle_rank {
        return Failure::Stalled(rank);
    }
    if let Some(waiter) = gpu_waiter
        && let Some(rank) = rank_holding_up_gpu(waiter, answers)
    {
        return Failure::Stalled(rank);
    }
    mismatch.unwrap_or(Failure::Unfinished(timeout))
}

/// The rank that holds up a GPU that has come as far as `waiter`. NCCL itself cannot tell.
fn rank_holding_up_gpu(waiter: Progress, answers: &[Answer]) -> Option<usize> {
    let mut progress_and_rank = Vec::new();
    for (rank, answer) in answers.iter().enumerate() {
        match answer {
            Answer::Given(report) => progress_and_rank.push((report.progress, rank)),
            Answer::Silent => return Some(rank),
            Answer::Gone => {}
        }
    }
    let &(least, slowest_rank) = progress_and_rank.iter().min()?;
    let &(most, _) = progress_and_rank.iter().max()?;
    // This can blame the waiter itself, if it is stuck in a call that another rank has got past.
    let is_stuck_in_call = !least.is_queued && least < most;
    if least < waiter || is_stuck_in_call { Some(slowest_rank) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(9);

    fn waits(peers: &[usize], call: &str) -> Answer {
        let wait = Wait { peers: peers.to_vec(), call: call.into() };
        Answer::Given(WaitReport::new([&wait], Progress { collectives: 5, is_queued: true }))
    }

    fn idle(collectives: u64, is_queued: bool) -> Answer {
        Answer::Given(WaitReport::new([], Progress { collectives, is_queued }))
    }

    #[test]
    fn the_waits_lead_to_the_culprit() {
        let stalled = Failure::Stalled(2);
        let unfinished = Failure::Unfinished(TIMEOUT);
        let cases = [
            (
                "stopped behind a waiter",
                [waits(&[1], "a"), waits(&[2], "a"), Answer::Silent],
                &stalled,
            ),
            ("late behind a waiter", [waits(&[1], "a"), waits(&[2], "b"), idle(0, true)], &stalled),
            ("stopped before late", [waits(&[1, 2], "a"), idle(0, true), Answer::Silent], &stalled),
            (
                "a bystander is innocent",
                [waits(&[2], "a"), Answer::Silent, idle(0, true)],
                &stalled,
            ),
            (
                "a cycle of one call",
                [waits(&[1], "a"), waits(&[0], "a"), idle(0, true)],
                &unfinished,
            ),
            (
                "a cycle of two calls",
                [waits(&[1], "a"), waits(&[2], "a"), waits(&[0], "b")],
                &Failure::mismatch(0, "a", 2, "b"),
            ),
            ("late for NCCL", [waits(&[], "a"), idle(5, true), idle(4, true)], &stalled),
            ("stuck in NCCL", [waits(&[], "a"), idle(5, true), idle(5, false)], &stalled),
            ("stopped in NCCL", [waits(&[], "a"), idle(4, true), Answer::Silent], &stalled),
            (
                "on the host while others block in NCCL",
                [waits(&[1], "a"), idle(20, false), idle(20, false)],
                &Failure::Stalled(0),
            ),
            (
                "awaited and stuck in NCCL",
                [waits(&[2], "a"), idle(5, true), idle(5, false)],
                &stalled,
            ),
            ("a hung GPU", [waits(&[], "a"), idle(5, true), idle(6, false)], &unfinished),
        ];
        for (name, answers, failure) in cases {
            let Answer::Given(own) = &answers[0] else { unreachable!() };
            assert_eq!(&blame(0, &own.waits[0], &answers, TIMEOUT), failure, "{name}");
        }
    }
}
