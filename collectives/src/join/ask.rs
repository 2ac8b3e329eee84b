//! A rank's side of the rendezvous: asks until the clique has formed or the deadline passes.

use std::thread;
use std::time::{Duration, Instant};

use tightknit_client::{Error as CallError, JoinReply, JoinRequest, Offer};

use super::{random_token, root};
use crate::options::Venue;
use crate::rendezvous::{JoinRefusal, LONGEST_HOLD, PRESENCE};
use crate::{Error, JoinOptions};

/// How long a reply may take on top of its hold.
const PATIENCE: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// Returns the generation and rank 0's offer.
pub(super) fn until_formed(
    options: &JoinOptions,
    offer: Offer,
    deadline: Instant,
) -> Result<(u64, Offer), Error> {
    let mut request = JoinRequest::default();
    (request.secret, request.generation) = (options.secret.clone(), options.generation);
    (request.rank, request.size) = (options.rank, options.size);
    (request.attempt, request.offer) = (random_token()?, offer);

    let duplicate = JoinRefusal::DuplicateRank { rank: options.rank }.code();
    let (mut called_duplicate, mut last_missing) = (None::<(Instant, Error)>, Vec::new());
    let mut pause = FIRST_PAUSE;
    loop {
        options.check_interrupt()?;
        let left = deadline.saturating_duration_since(Instant::now());
        (request.wait_ms, request.last) =
            (left.min(LONGEST_HOLD).as_millis() as u64, left.is_zero());
        let mut error = match ask(&options.venue, &request, LONGEST_HOLD + left.min(PATIENCE)) {
            Ok(JoinReply { generation: Some(generation), offer, .. }) => {
                return Ok((generation, offer));
            }
            Ok(JoinReply { missing, .. }) if left.is_zero() => {
                return Err(Error::Missing { missing, timeout: options.timeout });
            }
            Ok(JoinReply { missing, .. }) => {
                (last_missing, called_duplicate, pause) = (missing, None, FIRST_PAUSE);
                continue;
            }
            Err(error) => error,
        };
        let may_pass = match (&mut error, &called_duplicate) {
            // The other claimant may be this rank's dead predecessor, who soon lapses.
            (Error::Refused { code, .. }, _) if code == duplicate => {
                let (since, _) =
                    called_duplicate.get_or_insert_with(|| (Instant::now(), error.clone()));
                since.elapsed() < PRESENCE + LONGEST_HOLD
            }
            // The clique has come and gone with the other claimant.
            (Error::NoRoot { .. }, Some((_, refusal))) => return Err(refusal.clone()),
            (Error::NoRoot { missing, .. }, None) => {
                missing.clone_from(&last_missing);
                true
            }
            (Error::Service(CallError::Unreachable { .. } | CallError::Refused(_)), _) => true,
            _ => false,
        };
        let left = deadline.saturating_duration_since(Instant::now());
        if !may_pass || left.is_zero() {
            return Err(error);
        }
        thread::sleep(pause.min(left));
        pause = (2 * pause).min(LONGEST_PAUSE);
    }
}

fn ask(venue: &Venue, request: &JoinRequest, patience: Duration) -> Result<JoinReply, Error> {
    let Venue::Service { client, clique } = venue else {
        return root::ask(venue, request, patience);
    };
    client
        .clone()
        .with_timeout(patience)
        .with_retry_time(Duration::ZERO)
        .join(clique, request)
        .map_err(|error| match error {
            CallError::Refused(problem) if problem.status != 429 && problem.status < 500 => {
                Error::Refused { code: problem.code, reason: problem.detail }
            }
            other => Error::Service(other),
        })
}
