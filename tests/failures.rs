//! A rank that dies, stalls or calls something else is named by all the others.

mod support;

use std::sync::Barrier;
use std::time::Duration;

use nix::sys::signal::Signal;
use support::ranks::*;
use support::*;
use tightknit_collectives::{BatchPlan, Clique, Error, ReduceOp, Route, Transport};

const SHORT: Duration = Duration::from_millis(1500);

type Operation = fn(&mut Clique) -> Result<(), Error>;

fn large_allreduce(clique: &mut Clique) -> Result<(), Error> {
    clique.allreduce(&mut vec![0f32; 1 << 18], ReduceOp::Sum)
}

/// What `tightknit bench` calls again and again under each name, at 1 MiB.
const LOOPS: [(&str, Operation); 3] = [
    ("allreduce", large_allreduce),
    ("broadcast", |clique| clique.broadcast(&mut vec![0f32; 1 << 18], 0)),
    ("barrier", |clique| clique.context("exercise").barrier("exercise", true).map(drop)),
];

/// The errors of the other four ranks once rank 2 has got `signal` in the midst of each loop.
fn errors_after(signal: Signal, timeout: Duration) -> Vec<Error> {
    let mut errors = Vec::new();
    for transport in ON_HOST {
        for (name, operation) in LOOPS {
            errors.extend(errors_in_loop(transport, name, operation, signal, timeout));
        }
    }
    errors
}

fn errors_in_loop(
    transport: Transport,
    name: &str,
    operation: Operation,
    signal: Signal,
    timeout: Duration,
) -> Vec<Error> {
    let meeting = Meeting::new(5, transport);
    let warmed_up = Barrier::new(4);
    let arguments = format!("bench {name} --join --bytes 1M --iterations 1 --warm-up 1000000");
    let victim = meeting.start(2, &mut tightknit(&arguments));
    on_threads([0, 1, 3, 4], |rank| {
        let mut clique = meeting.join(rank);
        for _ in 0..3 {
            operation(&mut clique).unwrap();
        }
        clique.set_timeout(timeout);
        if warmed_up.wait().is_leader() {
            victim.signal(signal);
        }
        let error = loop {
            if let Err(error) = operation(&mut clique) {
                break error;
            }
        };
        assert_eq!(
            clique.allreduce(&mut [0u8], ReduceOp::Sum),
            Err(error.clone()),
            "a failure is final"
        );
        error
    })
}

#[test]
fn a_killed_rank_is_named_without_waiting_for_the_deadline() {
    let errors = errors_after(Signal::SIGKILL, DEADLINE);
    assert!(
        errors.iter().all(|error| matches!(error, Error::RankGone { rank: 2, .. })),
        "{errors:?}"
    );
}

#[test]
fn a_stopped_rank_is_named_at_the_deadline() {
    let errors = errors_after(Signal::SIGSTOP, SHORT);
    assert!(
        errors.iter().all(|error| matches!(error, Error::RankStalled { rank: 2, .. })),
        "{errors:?}"
    );
}

/// The errors of the other ranks, and that of rank 2, when rank 2 does `odd` in place of `usual`.
/// Every rank stays in the clique until all have their errors.
fn errors_when(
    transport: Transport,
    usual: Operation,
    odd: Operation,
) -> (Vec<Error>, Option<Error>) {
    let all_done = Barrier::new(5);
    let mut errors = Meeting::new(5, transport).run(|mut clique| {
        clique.set_timeout(SHORT);
        let outcome = if clique.rank() == 2 {
            odd(&mut clique)
        } else {
            call_until_error(&mut clique, usual)
        };
        all_done.wait();
        outcome.err()
    });
    let own = errors.remove(2);
    (errors.into_iter().map(Option::unwrap).collect(), own)
}

/// Makes further calls after `usual`, since a rank whose own part was done learns of a failure only
/// in a later call.
fn call_until_error(clique: &mut Clique, usual: Operation) -> Result<(), Error> {
    usual(clique)?;
    usual(clique)?;
    large_allreduce(clique)
}

#[test]
fn a_rank_that_is_busy_elsewhere_is_named_at_the_deadline() {
    for (_, usual) in LOOPS {
        let (errors, _) = errors_when(Transport::Shm, usual, |_| Ok(()));
        assert!(
            errors.iter().all(|error| matches!(error, Error::RankStalled { rank: 2, .. })),
            "{errors:?}"
        );
    }
}

#[test]
fn a_rank_that_calls_something_else_is_named() {
    let sum: Operation = |clique| clique.allreduce(&mut [0f32; 5], ReduceOp::Sum);
    let from_0: Operation = |clique| clique.broadcast(&mut [0u8; 5], 0);
    let barrier: Operation = |clique| clique.context("c").barrier("a", true).map(drop);
    let cases: [(Operation, Operation, &str); 10] = [
        (
            sum,
            |clique| clique.allreduce(&mut [0i32; 5], ReduceOp::Sum),
            "allreduce (sum) of 5 i32 values",
        ),
        (
            sum,
            |clique| clique.allreduce(&mut [0f32; 5], ReduceOp::Max),
            "allreduce (max) of 5 f32 values",
        ),
        (sum, large_allreduce, "allreduce (sum) of 262144 f32 values"),
        (
            sum,
            |clique| clique.allreduce(&mut [0f32; 0], ReduceOp::Sum),
            "allreduce (sum) of 0 f32 values",
        ),
        (sum, |clique| clique.all_to_all(&mut [0f32; 5]), "all-to-all of 1 f32 values a rank"),
        (sum, |clique| clique.send(&[0f32; 5], 3), "send to rank 3 of 5 f32 values"),
        (
            from_0,
            |clique| clique.broadcast(&mut [0u8; 5], 2),
            "broadcast from rank 2 of 5 u8 values",
        ),
        (sum, barrier, "barrier (\"a\" in \"c\")"),
        (
            barrier,
            |clique| clique.context("c").barrier("b", true).map(drop),
            "barrier (\"b\" in \"c\")",
        ),
        (
            barrier,
            |clique| clique.context("c").allgather("a", &[1]).map(drop),
            "object allgather (\"a\" in \"c\")",
        ),
    ];
    for ((usual, odd, call), transport) in cases.into_iter().zip(ON_HOST.into_iter().cycle()) {
        let (errors, own) = errors_when(transport, usual, odd);
        for error in errors {
            assert!(
                error
                    .to_string()
                    .starts_with(&format!("rank 2 called {call}, but this rank called ")),
                "{call}: {error}"
            );
        }
        assert!(matches!(&own, Some(Error::Mismatch { ours, .. }) if ours == call), "{own:?}");
    }
}

#[test]
fn a_rank_that_fails_by_itself_tells_its_cause_and_is_named() {
    fn batch(clique: &mut Clique, finish: bool) -> Result<(), Error> {
        let (batch, sources) = clique
            .context("c")
            .batch_allreduce::<u8>("b", BatchPlan::new(5, 1, 1, ReduceOp::Sum))?;
        for source in sources {
            if finish {
                source.finish();
            }
        }
        batch.results().map(drop)
    }
    let cases: [(Operation, Operation, &str); 2] = [
        (|clique| batch(clique, true), |clique| batch(clique, false), "source 2 was dropped"),
        (
            |clique| {
                clique
                    .context("c")
                    .broadcast("b", Some("text".to_owned()), 0, Route::Chain)
                    .map(drop)
            },
            |clique| clique.context("c").broadcast::<u8>("b", None, 0, Route::Chain).map(drop),
            "cannot read what rank 0 sent as u8",
        ),
    ];
    for (usual, odd, cause) in cases {
        let (errors, own) = errors_when(Transport::Shm, usual, odd);
        assert!(
            errors.iter().all(|error| matches!(error, Error::RankFailed { rank: 2, .. })),
            "{errors:?}"
        );
        assert!(own.as_ref().unwrap().to_string().contains(cause), "{own:?}");
    }
}

#[test]
fn two_ranks_that_both_send_are_told_so() {
    let errors = Meeting::new(2, Transport::Shm)
        .run(|mut clique| clique.send(&[0u8], 1 - clique.rank()).unwrap_err());
    assert_eq!(
        errors[0].to_string(),
        "rank 1 called send to rank 0 of 1 u8 values, \
         but this rank called send to rank 1 of 1 u8 values"
    );
}

#[test]
fn a_context_that_outlives_its_clique_says_so() {
    let contexts = Meeting::new(2, Transport::Tcp).run(|clique| clique.context("c"));
    assert!(contexts.iter().all(|context| context.barrier("b", true) == Err(Error::Left)));
}
