//! Finds who is to blame at a deadline.
//!
//! The rank that is waited for is often waiting too. So every courier is asked what its rank waits
//! for, and the waits are followed to a rank that does not answer or is in no call.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::peer::Frame;
use super::state::State;
use super::{NEWS_TIME, Post, Progress, Verdict};

/// Keeps a report within a frame, however many threads wait.
const MAX_REPORTED_WAITS: usize = 64;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Wait {
    pub peers: Vec<usize>,
    pub call: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Report {
    waits: Vec<Wait>,
    progress: Progress,
}

impl Report {
    pub fn new<'a>(waits: impl Iterator<Item = &'a Wait>, progress: Progress) -> Self {
        Self { waits: waits.take(MAX_REPORTED_WAITS).cloned().collect(), progress }
    }
}

impl Post {
    pub(super) fn inquire(&self, wait: &Wait) -> Verdict {
        self.change(|state| {
            state.peers.iter_mut().for_each(|peer| peer.report = None);
            state.send_to_all(&Frame::Probe);
        });
        let unanswered = |state: &mut State| {
            state.verdict.is_none()
                && state.peers.iter().any(|peer| peer.is_here() && peer.report.is_none())
        };
        let state = self.wait_while(NEWS_TIME, unanswered);
        let mut answers: Vec<Answer> = (state.peers.iter())
            .map(|peer| match &peer.report {
                Some(report) => Answer::Given(report.clone()),
                None if peer.is_here() => Answer::Silent,
                None => Answer::Gone,
            })
            .collect();
        answers[self.rank] = Answer::Given(Report::new([wait].into_iter(), state.progress));
        blame(self.rank, wait, &answers, state.timeout)
    }
}

enum Answer {
    Given(Report),
    Silent,
    Gone,
}

fn blame(own_rank: usize, own: &Wait, answers: &[Answer], timeout: Duration) -> Verdict {
    let (mut next, mut seen) = (VecDeque::from([own_rank]), BTreeSet::from([own_rank]));
    let (mut idle, mut different, mut on_gpu) = (None, None, None);
    while let Some(rank) = next.pop_front() {
        let report = match answers.get(rank) {
            Some(Answer::Given(report)) => report,
            Some(Answer::Silent) => return Verdict::Stalled(rank),
            _ => return Verdict::Gone(rank),
        };
        if report.waits.is_empty() {
            idle = idle.or(Some(rank));
        }
        for wait in &report.waits {
            next.extend(wait.peers.iter().filter(|&&peer| seen.insert(peer)));
            if wait.peers.is_empty() {
                on_gpu = on_gpu.or(Some(report.progress));
            } else if wait.call != own.call && different.is_none() {
                different = Some(Verdict::mismatch(own_rank, &own.call, rank, &wait.call));
            }
        }
    }
    (idle.or_else(|| behind(on_gpu?, answers)).map(Verdict::Stalled))
        .or(different)
        .unwrap_or(Verdict::Unfinished(timeout))
}

/// The rank that holds up a GPU that has come as far as `waiter`. NCCL itself cannot tell.
fn behind(waiter: Progress, answers: &[Answer]) -> Option<usize> {
    let progress = answers.iter().enumerate().filter_map(|(rank, answer)| match answer {
        Answer::Given(report) => Some((report.progress, rank)),
        _ => None,
    });
    let silent = answers.iter().position(|answer| matches!(answer, Answer::Silent));
    let ((least, rank), (most, _)) = (progress.clone().min()?, progress.max()?);
    // The waiter itself is to blame if it is stuck in a call that another has got past.
    silent.or((least < waiter || !least.is_queued && least < most).then_some(rank))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(9);

    fn waits(peers: &[usize], call: &str) -> Answer {
        let wait = Wait { peers: peers.to_vec(), call: call.into() };
        Answer::Given(Report::new(
            [&wait].into_iter(),
            Progress { collectives: 5, is_queued: true },
        ))
    }

    fn idle(collectives: u64, is_queued: bool) -> Answer {
        Answer::Given(Report::new([].into_iter(), Progress { collectives, is_queued }))
    }

    #[test]
    fn the_waits_lead_to_the_culprit() {
        let (stalled, unfinished) = (Verdict::Stalled(2), Verdict::Unfinished(TIMEOUT));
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
                &Verdict::mismatch(0, "a", 2, "b"),
            ),
            ("late for NCCL", [waits(&[], "a"), idle(5, true), idle(4, true)], &stalled),
            ("stuck in NCCL", [waits(&[], "a"), idle(5, true), idle(5, false)], &stalled),
            ("stopped in NCCL", [waits(&[], "a"), idle(4, true), Answer::Silent], &stalled),
            ("a hung GPU", [waits(&[], "a"), idle(5, true), idle(6, false)], &unfinished),
        ];
        for (name, answers, verdict) in cases {
            let Answer::Given(own) = &answers[0] else { unreachable!() };
            assert_eq!(&blame(0, &own.waits[0], &answers, TIMEOUT), verdict, "{name}");
        }
    }
}
