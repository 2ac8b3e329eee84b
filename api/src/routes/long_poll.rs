//! Long polling: delays a reply until there is news.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::Instant;

use super::app::App;
use crate::ledger::{Ledger, Topic};
use crate::problem::Problem;

const MAX_WAIT_SECONDS: u64 = 60;

#[derive(Clone, Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct WaitQuery {
    /// How long the reply may be delayed while nothing changes.
    #[param(maximum = 60)]
    pub wait_seconds: Option<u64>,
    /// The `revision` that the caller already has. The reply waits for a different one.
    pub after: Option<String>,
}

/// The result of one check of the ledger.
pub(super) enum Check<T> {
    /// There is news, and this is the reply.
    Ready(T),
    /// There is no news. Wait on the topic, and send this reply if the time runs out.
    Unchanged(T, Topic),
}

/// Runs `check` on the writer, and again each time that its topic is woken, until it finds news or
/// the time is up.
pub(super) async fn long_poll<T: Send + 'static>(
    app: &App,
    wait_seconds: Option<u64>,
    check: impl Fn(&mut Ledger) -> Result<Check<T>, Problem> + Clone + Send + 'static,
) -> Result<T, Problem> {
    let wait_seconds = wait_seconds.unwrap_or(0);
    if wait_seconds > MAX_WAIT_SECONDS {
        let detail = format!("`wait_seconds` must be at most {MAX_WAIT_SECONDS}");
        return Err(Problem::malformed(detail));
    }
    let deadline = Instant::now() + Duration::from_secs(wait_seconds);
    let mut may_wait = wait_seconds > 0;
    loop {
        let check = check.clone();
        // Checking and subscribing are one call, so that no change can come between them.
        let check_and_watch = move |ledger: &mut Ledger| match check(ledger)? {
            Check::Unchanged(reply, topic) if may_wait => Ok((reply, Some(ledger.watch(topic)))),
            Check::Unchanged(reply, _) | Check::Ready(reply) => Ok((reply, None)),
        };
        let (reply, wakeup) = app.writer.call(check_and_watch).await?;
        let Some(mut wakeup) = wakeup else { return Ok(reply) };
        // One more check follows even at the deadline, because a position in the queue changes
        // without a wake-up.
        may_wait = tokio::select! {
            _ = wakeup.changed() => Instant::now() < deadline,
            () = tokio::time::sleep_until(deadline) => false,
            () = app.shutdown.requested() => return Ok(reply),
        };
    }
}
