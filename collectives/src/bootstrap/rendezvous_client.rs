//! A rank's side of the rendezvous: asks until the clique has formed or the deadline passes.

use std::io;
use std::thread;
use std::time::{Duration, Instant};

use tightknit_client::shared::Backoff;
use tightknit_client::{Client, Error as CallError, JoinReply, JoinRequest, Offer};

use super::rendezvous::{JoinRefusal, LONGEST_HOLD, PRESENCE_TIME};
use super::root_server::RootReply;
use super::token::random_token;
use super::{address, stream};
use crate::Error;
use crate::options::{JoinOptions, RendezvousHost, RootAddress};

/// How long a reply may take on top of the time for which the host holds it back.
const REPLY_TIME: Duration = Duration::from_secs(10);
/// The pauses between requests start short, because rank 0 is often only a moment late.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const MAX_ROOT_REPLY_BYTES: usize = 64 << 10;

/// What a member learns from the rendezvous.
pub(super) struct Membership {
    pub generation: u64,
    /// Rank 0's offer.
    pub offer: Offer,
}

/// `own_offer` is empty except on rank 0.
pub(super) fn join(
    options: &JoinOptions,
    own_offer: Offer,
    deadline: Instant,
) -> Result<Membership, Error> {
    let mut request = JoinRequest::default();
    request.secret = options.secret.clone();
    request.generation = options.generation;
    request.rank = options.rank;
    request.size = options.size;
    request.attempt = random_token()?;
    request.offer = own_offer;

    let mut history = History::default();
    let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
    loop {
        options.check_interrupt()?;
        let time_left = deadline.saturating_duration_since(Instant::now());
        request.wait_ms = time_left.min(LONGEST_HOLD).as_millis() as u64;
        request.last = time_left.is_zero();
        match ask(&options.host, &request, LONGEST_HOLD + time_left.min(REPLY_TIME)) {
            Ok(JoinReply { generation: Some(generation), offer, .. }) => {
                return Ok(Membership { generation, offer });
            }
            Ok(JoinReply { missing, .. }) if request.last => {
                return Err(Error::Missing { missing, timeout: options.timeout });
            }
            Ok(JoinReply { missing, .. }) => {
                history = History { missing, duplicate: None };
                backoff.reset();
            }
            Err(error) => {
                let error = history.explain(error)?;
                let time_left = deadline.saturating_duration_since(Instant::now());
                if !history.should_retry(&error, options.rank) || time_left.is_zero() {
                    return Err(error);
                }
                thread::sleep(backoff.next_pause().min(time_left));
            }
        }
    }
}

/// What earlier replies have said, as far as it bears on a later error.
#[derive(Default)]
struct History {
    /// The ranks that were missing in the last reply.
    missing: Vec<usize>,
    /// Set if another process has claimed this rank since the last reply.
    duplicate: Option<Duplicate>,
}

struct Duplicate {
    since: Instant,
    refusal: Error,
}

impl History {
    /// Adds to an error what earlier replies have said. Fails if they show that joining is over.
    fn explain(&self, mut error: Error) -> Result<Error, Error> {
        if let Error::NoRoot { missing, .. } = &mut error {
            if let Some(duplicate) = &self.duplicate {
                // The clique has formed and ended with the other process in this rank's place.
                return Err(duplicate.refusal.clone());
            }
            missing.clone_from(&self.missing);
        }
        Ok(error)
    }

    /// Whether asking again may succeed. Remembers a refusal as a duplicate.
    fn should_retry(&mut self, error: &Error, rank: usize) -> bool {
        match error {
            // The other process may be this rank's dead predecessor, whose claim soon lapses.
            Error::Refused { code, .. } if code == (JoinRefusal::DuplicateRank { rank }).code() => {
                let first = || Duplicate { since: Instant::now(), refusal: error.clone() };
                let duplicate = self.duplicate.get_or_insert_with(first);
                duplicate.since.elapsed() < PRESENCE_TIME + LONGEST_HOLD
            }
            Error::NoRoot { .. } => true,
            // The service forgets idle named cliques, so room may appear before the deadline.
            Error::Service(CallError::Refused(problem)) if problem.code == "full" => true,
            Error::Service(error) => error.is_transient(),
            _ => false,
        }
    }
}

fn ask(
    host: &RendezvousHost,
    request: &JoinRequest,
    timeout: Duration,
) -> Result<JoinReply, Error> {
    match host {
        RendezvousHost::Service { client, clique } => ask_service(client, clique, request, timeout),
        RendezvousHost::Root(root) => ask_root(root, request, timeout),
    }
}

fn ask_service(
    client: &Client,
    clique: &str,
    request: &JoinRequest,
    timeout: Duration,
) -> Result<JoinReply, Error> {
    // The client must not retry by itself, since each request states how much time is left.
    let client = client.clone().with_timeout(timeout).with_retry_time(Duration::ZERO);
    client.join(clique, request).map_err(|error| match error {
        // The service refuses this rank. Any other error is about the service's own condition.
        CallError::Refused(problem) if problem.status != 429 && problem.status < 500 => {
            Error::Refused { code: problem.code, reason: problem.detail }
        }
        other => Error::Service(other),
    })
}

fn ask_root(
    root: &RootAddress,
    request: &JoinRequest,
    timeout: Duration,
) -> Result<JoinReply, Error> {
    match exchange_with_root(root, request, Instant::now() + timeout) {
        Ok(Ok(reply)) => Ok(reply),
        Ok(Err((code, reason))) => Err(Error::Refused { code, reason }),
        Err(error) => Err(Error::NoRoot {
            address: root.to_string(),
            cause: error.to_string(),
            missing: Vec::new(),
        }),
    }
}

fn exchange_with_root(
    root: &RootAddress,
    request: &JoinRequest,
    deadline: Instant,
) -> io::Result<RootReply> {
    let socket = match root {
        RootAddress::Local(name) => stream::connect_local(name, deadline)?,
        RootAddress::Tcp(name) => stream::connect_tcp(address::resolve(name)?, deadline)?,
    };
    stream::send_frame(&socket, request, None, deadline)?;
    stream::receive_frame(&socket, MAX_ROOT_REPLY_BYTES, deadline)
}

#[cfg(test)]
mod tests {
    use tightknit_client::Problem;

    use super::*;

    #[test]
    fn a_rank_asks_again_only_after_errors_that_can_pass() {
        for (status, code, is_retried) in [
            (429, "busy", true),
            (429, "full", true),
            (503, "unavailable", true),
            (501, "", false),
            (505, "", false),
        ] {
            let mut problem = Problem::default();
            problem.status = status;
            problem.code = code.into();
            let error = Error::Service(CallError::Refused(problem));
            assert_eq!(History::default().should_retry(&error, 0), is_retried, "{status} {code}");
        }
    }
}
