//! A job whose ranks the nodes' agents start: allocates, launches, passes the output on, and releases.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use signal_hook::consts::{SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use tightknit_client::shared::retry_transient;
use tightknit_client::{
    Allocation, AllocationRequest, Client, Error as CallError, Exit, Launch, Outputs, State, Taken,
};

use super::retry::retry_through_restart;
use crate::error::AgentError;

/// If this process is killed, the job is stopped this long after.
const LEASE_SECONDS: u32 = 60;
const RENEW_TIME: Duration = Duration::from_secs(5);
const OUTPUT_WAIT: Duration = Duration::from_secs(5);
const ROUND: Duration = Duration::from_millis(100);
/// After one node has failed, the others get this long to say why themselves.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// On top of the ranks' grace, for the agents to report their end.
const REPORT_TIME: Duration = Duration::from_secs(15);
const DEFAULT_GRACE_SECONDS: u32 = 30;
/// A job outlives an outage of the service, but nobody waits for ever.
const OUTAGE_TIME: Duration = Duration::from_secs(600);

/// How a job on several nodes ended, if not well.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct RemoteFailure {
    /// As a shell gives it.
    pub code: u8,
    /// The first thing that went wrong.
    pub cause: String,
}

enum News {
    Exit(String, Exit),
    Allocation(Box<Allocation>),
    Lost(String),
}

/// Runs `launch` on the GPUs that `request` is granted, on nodes whose agents start ranks. It takes
/// over this process's signals and output.
pub fn run_remotely(
    client: &Client,
    mut request: AllocationRequest,
    launch: &Launch,
    granted: impl FnOnce(&Allocation),
) -> Result<Option<RemoteFailure>, AgentError> {
    let signalled = Arc::new(AtomicUsize::new(0));
    for signal in [SIGINT, SIGQUIT, SIGTERM] {
        signal_hook::flag::register_usize(signal, Arc::clone(&signalled), signal as usize)
            .map_err(AgentError::host("catch signals"))?;
    }
    // They cannot be passed on, and must not end the job.
    for signal in [SIGUSR1, SIGUSR2] {
        signal_hook::flag::register(signal, Arc::default())
            .map_err(AgentError::host("catch signals"))?;
    }
    request.require.get_or_insert_default().launcher = true;
    request.ttl_seconds = Some(LEASE_SECONDS);
    let allocation = client.allocate(&request, None).map_err(AgentError::refusal("allocate"))?;
    granted(&allocation);
    let outcome = client
        .launch(&allocation.id, launch)
        .map_err(AgentError::refusal("launch"))
        .and_then(|()| {
            let grace =
                Duration::from_secs(launch.grace_seconds.unwrap_or(DEFAULT_GRACE_SECONDS).into());
            Ok(follow(
                client,
                &allocation,
                &start_watching(client, &allocation.id)?,
                &signalled,
                grace,
            ))
        });
    // Agents hold the GPUs back for as long as any rank lives, and the lease ends it if this fails.
    let released = match retry_through_restart(
        || client.release(&allocation.id),
        || signalled.load(Relaxed) != 0,
    ) {
        Err(CallError::Refused(problem)) if problem.status == 404 => Ok(()),
        released => released,
    };
    outcome.and_then(|failure| {
        released
            .map(|()| failure)
            .map_err(AgentError::host("release the GPUs before their lease ends"))
    })
}

fn start_watching(client: &Client, id: &str) -> Result<Receiver<News>, AgentError> {
    let (sender, news) = mpsc::sync_channel(64);
    for watch in [pass_output_on, keep_renewing] {
        let (client, id, sender) = (client.clone(), id.to_owned(), sender.clone());
        let run =
            move || watch(&client, &id, &sender).map_err(|cause| sender.send(News::Lost(cause)));
        thread::Builder::new().spawn(run).map_err(AgentError::host("start a thread"))?;
    }
    Ok(news)
}

fn follow(
    client: &Client,
    allocation: &Allocation,
    news: &Receiver<News>,
    signalled: &AtomicUsize,
    grace: Duration,
) -> Option<RemoteFailure> {
    let mut running =
        BTreeSet::from_iter(allocation.containers.iter().map(|container| container.node.clone()));
    let (mut failure, mut stop_at, mut give_up_at, mut told) =
        (None, None, None::<Instant>, BTreeSet::new());
    while !running.is_empty() {
        let mut fail = |code: u8, cause: String, pause: Duration| {
            failure.get_or_insert(RemoteFailure { code, cause });
            stop_at.get_or_insert(Instant::now() + pause);
        };
        match news.recv_timeout(ROUND) {
            Ok(News::Exit(node, Exit { code, problem, .. }))
                if running.remove(&node) && code != 0 =>
            {
                fail(
                    code,
                    format!(
                        "on node {node}, {}",
                        problem.unwrap_or(format!("the ranks ended with code {code}"))
                    ),
                    LAST_WORDS,
                );
            }
            Ok(News::Allocation(now)) => {
                for fault in now.faults.iter().filter(|&fault| told.insert(fault.clone())) {
                    let _ = writeln!(io::stderr(), "warning: {fault}");
                }
                let is_silent = |node: &&String| {
                    client.node(node).is_ok_and(|node| node.agent.as_deref() == Some("silent"))
                };
                for node in Vec::from_iter(
                    running.iter().filter(|_| !now.faults.is_empty()).filter(is_silent).cloned(),
                ) {
                    fail(1, format!("the agent of node {node} is silent"), Duration::ZERO);
                    running.remove(&node);
                }
                now.reason
                    .into_iter()
                    .for_each(|reason| fail(128 + SIGTERM as u8, reason, Duration::ZERO));
            }
            Ok(News::Lost(cause)) => return failure.or(Some(RemoteFailure { code: 1, cause })),
            Ok(News::Exit(..))
            | Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => {}
        }
        match signalled.swap(0, Relaxed) {
            0 => {}
            // A second Ctrl-C leaves the rest to the agents.
            signal if give_up_at.is_some() && signal == SIGINT as usize => break,
            signal => fail(128 + signal as u8, "the job was told to stop".into(), Duration::ZERO),
        }
        match give_up_at {
            None if stop_at.is_some_and(|at| at <= Instant::now()) => {
                let _ = client.stop_launch(&allocation.id);
                give_up_at = Some(Instant::now() + grace + REPORT_TIME);
            }
            Some(at) if at <= Instant::now() => break,
            _ => {}
        }
    }
    if !running.is_empty() {
        let _ = writeln!(
            io::stderr(),
            "warning: some ranks still run; their agents kill them when their grace ends"
        );
    }
    failure
}

/// Repeats a call through an outage of the service, and warns the user once. The error says why
/// the run cannot go on.
fn retry_through_outage<T>(call: impl FnMut() -> Result<T, CallError>) -> Result<T, String> {
    let mut has_warned = false;
    let outcome = retry_transient(OUTAGE_TIME, call, |error| {
        if !has_warned {
            has_warned = true;
            let _ = writeln!(io::stderr(), "warning: {error}; the job goes on");
        }
        true
    });
    outcome.map_err(|error| match &error {
        CallError::Refused(problem) if problem.status == 404 => {
            "the allocation has been released, or is not in a backup that was restored".into()
        }
        CallError::Refused(problem) if !error.is_transient() => problem.detail.clone(),
        _ => format!("{error}; the job stops when its lease runs out"),
    })
}

fn pass_output_on(client: &Client, id: &str, news: &SyncSender<News>) -> Result<(), String> {
    // For each stream, the node whose line has begun and not ended.
    let (mut taken, mut open_lines) = (Taken::default(), [None::<String>, None]);
    loop {
        let Outputs { nodes, .. } =
            retry_through_outage(|| client.read_output(id, &taken, OUTPUT_WAIT))?;
        for (node, output) in nodes {
            let count = taken.taken.entry(node.clone()).or_default();
            for chunk in output
                .chunks
                .iter()
                .skip(count.saturating_sub(output.first).try_into().unwrap_or(usize::MAX))
            {
                let (mut bytes, open_line) = (
                    BASE64_STANDARD.decode(&chunk.base64).unwrap_or_default(),
                    &mut open_lines[usize::from(chunk.stderr)],
                );
                if open_line.take().is_some_and(|other| other != node) {
                    bytes.insert(0, b'\n');
                }
                *open_line = (!bytes.ends_with(b"\n")).then(|| node.clone());
                let written = match chunk.stderr {
                    true => io::stderr().write_all(&bytes),
                    false => io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush()),
                };
                written.map_err(|error| format!("cannot write the ranks' output: {error}"))?;
            }
            *count = if output.exit.is_some() { u64::MAX } else { output.end().max(*count) };
            output
                .exit
                .map(|exit| news.send(News::Exit(node, exit)))
                .transpose()
                .map_err(|error| error.to_string())?;
        }
    }
}

fn keep_renewing(client: &Client, id: &str, news: &SyncSender<News>) -> Result<(), String> {
    let mut known = retry_through_outage(|| client.allocation(id))?;
    while news.send(News::Allocation(Box::new(known.clone()))).is_ok() {
        if known.state == State::Granted {
            // If this fails, the state that follows says why.
            let _ = client.renew(id);
        }
        known = retry_through_outage(|| client.await_change(&known, RENEW_TIME))?;
    }
    Ok(())
}
