//! What is to be done about one allocation, from how its pods stand. It does no I/O.

use tightknit_client::{Allocation, State};

/// How one pod stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// It waits for us.
    Held,
    /// It waits for kube-scheduler.
    Unbound,
    Bound,
    /// It got a node that we did not grant, while the extender was away.
    Astray,
    Succeeded,
    /// It is broken in this way, and may still have its GPUs.
    Leaving(&'static str),
    /// It is broken in this way, and has none.
    Gone(&'static str),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    Wait,
    Start,
    /// Delete the pods that live, for this reason. The allocation stays until they have gone.
    Stop(String),
    Release,
}

/// `is_overdue` is whether the time to bind has run out. Pods that are not yet `steered` to nodes can ask again.
pub fn verdict(
    allocation: &Allocation,
    pods: &[Standing],
    is_steered: bool,
    is_overdue: bool,
) -> Verdict {
    use Standing::*;
    let any = |wanted: fn(&Standing) -> bool| pods.iter().any(wanted);
    let broken = pods.iter().zip(&allocation.pods).find_map(|(standing, pod)| match standing {
        Leaving(how) | Gone(how) => Some(format!("pod {} {how}", pod.name)),
        _ => None,
    });
    let is_untouched = !is_steered && !any(|pod| *pod == Bound);
    let cause = match allocation.state {
        _ if any(|pod| *pod == Astray) => return Verdict::Release,
        State::Queued if any(|pod| *pod != Held) => return Verdict::Release,
        State::Queued | State::Unknown => return Verdict::Wait,
        State::Released => Some("it was released at the service".into()),
        State::Granted if is_untouched && (broken.is_some() || is_overdue) => {
            return Verdict::Release;
        }
        State::Granted if is_overdue && any(|pod| matches!(pod, Held | Unbound)) => {
            Some("not all its pods were bound in time; see their FailedScheduling events".into())
        }
        State::Granted => broken,
        _ if is_untouched => return Verdict::Release,
        _ => Some(allocation.reason.clone().unwrap_or("it was preempted or has expired".into())),
    };
    match cause {
        Some(cause) if any(|pod| matches!(pod, Held | Unbound | Bound)) => Verdict::Stop(cause),
        _ if any(|pod| *pod == Held) => Verdict::Start,
        _ if any(|pod| matches!(pod, Unbound | Bound | Leaving(_))) => Verdict::Wait,
        _ => Verdict::Release,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::Standing::*;
    use super::*;

    fn allocation(state: State, pods: usize) -> Allocation {
        let mut allocation = Allocation::default();
        allocation.state = state;
        allocation.pods = (0..pods)
            .map(|index| tightknit_client::Pod::new(format!("t/{index}"), index.to_string()))
            .collect();
        allocation
    }

    #[test]
    fn a_pod_that_succeeds_leaves_the_rest_alone_and_one_that_fails_does_not() {
        let granted = allocation(State::Granted, 2);
        assert_eq!(verdict(&granted, &[Succeeded, Bound], true, true), Verdict::Wait);
        assert_eq!(
            verdict(&granted, &[Bound, Gone("failed")], true, false),
            Verdict::Stop("pod t/1 failed".into())
        );
        assert_eq!(verdict(&granted, &[Held, Gone("was deleted")], false, false), Verdict::Release);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn a_steered_gang_ends_whole_and_leaks_nothing(
            state in select(vec![State::Granted, State::Preempted, State::Expired, State::Released]),
            pods in prop::collection::vec(select(vec![Held, Unbound, Bound, Succeeded, Leaving("x"), Gone("x")]), 1..4),
            is_overdue: bool,
        ) {
            let verdict = verdict(&allocation(state, pods.len()), &pods, true, is_overdue);
            let has = |wanted: &[Standing]| pods.iter().any(|pod| wanted.contains(pod));
            let is_doomed = state != State::Granted || has(&[Leaving("x"), Gone("x")]) || is_overdue && has(&[Held, Unbound]);
            prop_assert_eq!(verdict == Verdict::Release, !has(&[Held, Unbound, Bound, Leaving("x")]));
            prop_assert_eq!(matches!(verdict, Verdict::Stop(_)), is_doomed && has(&[Held, Unbound, Bound]));
            prop_assert_eq!(verdict == Verdict::Start, !is_doomed && has(&[Held]));
        }
    }
}
