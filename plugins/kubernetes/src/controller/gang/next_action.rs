//! Decides what to do next about one gang, from the states of its allocation and its pods. No I/O.

use tightknit_client::{Allocation, State};

/// The state of one pod of a gang.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PodState {
    /// The pod waits for us to start the gang.
    NotStarted,
    /// The pod waits for kube-scheduler.
    Unbound,
    /// The pod is bound to its granted node.
    Bound,
    /// The pod got a node that was not granted, while the extender was down.
    BoundElsewhere,
    Succeeded,
    /// The pod is being deleted, and may still have its GPUs.
    Terminating,
    /// The pod has no GPUs any more, and did not succeed.
    Lost(Loss),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    Deleted,
    Failed,
    NodeDeleted,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Action {
    Wait,
    /// Pin the pods to their nodes, and lift their gates.
    Start,
    /// Delete the active pods, for this reason. The allocation stays until they have gone.
    Stop(String),
    /// Release the allocation. Pods that are still pending then ask again.
    Release,
}

/// What is known of a gang in one round.
pub struct Observation<'a> {
    pub allocation: &'a Allocation,
    /// In the order of the allocation's pods.
    pub pods: &'a [PodState],
    /// Whether any pod has been pinned to its node, which cannot be undone.
    pub is_pinned: bool,
    /// Whether the time to bind all pods has run out.
    pub is_overdue: bool,
}

pub fn next_action(gang: &Observation) -> Action {
    if gang.has_pod(PodState::BoundElsewhere) {
        return Action::Release;
    }
    match gang.allocation.state {
        State::Unknown => Action::Wait,
        State::Queued if gang.pods.iter().all(|&pod| pod == PodState::NotStarted) => Action::Wait,
        State::Queued => Action::Release,
        State::Granted => action_while_granted(gang),
        State::Released => end_gang(gang, "it was released at the service".into()),
        // The allocation was preempted or has expired.
        _ if gang.can_ask_again() => Action::Release,
        _ => {
            let reason = gang.allocation.reason.as_deref();
            end_gang(gang, reason.unwrap_or("it was preempted or has expired").into())
        }
    }
}

fn action_while_granted(gang: &Observation) -> Action {
    let broken_pod = gang.first_broken_pod();
    if gang.can_ask_again() && (broken_pod.is_some() || gang.is_overdue) {
        return Action::Release;
    }
    if gang.is_overdue && gang.has_pod_without_node() {
        let cause = "not all its pods were bound in time; see their FailedScheduling events";
        return end_gang(gang, cause.into());
    }
    if let Some(cause) = broken_pod {
        return end_gang(gang, cause);
    }
    if gang.has_pod(PodState::NotStarted) {
        Action::Start
    } else if gang.has_active_pod() {
        Action::Wait
    } else {
        // All pods have succeeded.
        Action::Release
    }
}

/// Ending a gang takes several rounds: delete its pods, wait until they have gone, and release.
fn end_gang(gang: &Observation, cause: String) -> Action {
    if gang.has_active_pod() {
        Action::Stop(cause)
    } else if gang.has_pod(PodState::Terminating) {
        Action::Wait
    } else {
        Action::Release
    }
}

impl Observation<'_> {
    fn has_pod(&self, state: PodState) -> bool {
        self.pods.contains(&state)
    }

    fn has_pod_without_node(&self) -> bool {
        self.has_pod(PodState::NotStarted) || self.has_pod(PodState::Unbound)
    }

    fn has_active_pod(&self) -> bool {
        self.has_pod_without_node() || self.has_pod(PodState::Bound)
    }

    /// Whether no pod is tied to a node yet, so that the same pods can get another allocation.
    fn can_ask_again(&self) -> bool {
        !self.is_pinned && !self.has_pod(PodState::Bound)
    }

    /// Says what has happened to the first pod that is terminating or lost.
    fn first_broken_pod(&self) -> Option<String> {
        for (state, pod) in self.pods.iter().zip(&self.allocation.pods) {
            let what_happened = match state {
                PodState::Terminating | PodState::Lost(Loss::Deleted) => "was deleted",
                PodState::Lost(Loss::Failed) => "failed",
                PodState::Lost(Loss::NodeDeleted) => "lost its node",
                _ => continue,
            };
            return Some(format!("pod {} {what_happened}", pod.name));
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::PodState::*;
    use super::*;

    const FAILED: PodState = Lost(Loss::Failed);

    fn action(state: State, pods: &[PodState], is_pinned: bool, is_overdue: bool) -> Action {
        let mut allocation = Allocation::default();
        allocation.state = state;
        allocation.pods = (0..pods.len())
            .map(|index| tightknit_client::Pod::new(format!("t/{index}"), index.to_string()))
            .collect();
        next_action(&Observation { allocation: &allocation, pods, is_pinned, is_overdue })
    }

    #[test]
    fn a_pod_that_succeeds_leaves_the_rest_alone_and_one_that_fails_does_not() {
        assert_eq!(action(State::Granted, &[Succeeded, Bound], true, true), Action::Wait);
        assert_eq!(
            action(State::Granted, &[Bound, FAILED], true, false),
            Action::Stop("pod t/1 failed".into())
        );
        assert_eq!(
            action(State::Granted, &[NotStarted, Lost(Loss::Deleted)], false, false),
            Action::Release
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn a_pinned_gang_ends_whole_and_leaks_nothing(
            state in select(vec![
                State::Granted, State::Preempted, State::Expired, State::Released,
            ]),
            pods in prop::collection::vec(
                select(vec![NotStarted, Unbound, Bound, Succeeded, Terminating, FAILED]),
                1..4,
            ),
            is_overdue: bool,
        ) {
            let action = action(state, &pods, true, is_overdue);
            let has = |wanted: &[PodState]| pods.iter().any(|pod| wanted.contains(pod));
            let must_end = state != State::Granted
                || has(&[Terminating, FAILED])
                || is_overdue && has(&[NotStarted, Unbound]);
            let is_stop = matches!(action, Action::Stop(_));
            let is_release = action == Action::Release;
            prop_assert_eq!(is_release, !has(&[NotStarted, Unbound, Bound, Terminating]));
            prop_assert_eq!(is_stop, must_end && has(&[NotStarted, Unbound, Bound]));
            prop_assert_eq!(action == Action::Start, !must_end && has(&[NotStarted]));
        }
    }
}
