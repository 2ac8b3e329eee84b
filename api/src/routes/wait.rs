//! Long polling: holds a reply back until there is news.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::Instant;

use super::App;
use crate::ledger::{Ledger, Topic};
use crate::problem::Problem;

const MAX_WAIT_SECONDS: u64 = 60;

#[derive(Clone, Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct WaitQuery {
    /// How long to hold the reply back while there is no news.
    #[param(maximum = 60)]
    pub wait_seconds: Option<u64>,
    /// The `revision` that is no news.
    pub after: Option<String>,
}

impl App {
    /// Calls `look` each time that its topic is woken, until it names none or the time is up.
    pub(super) async fn poll<T: Send + 'static>(
        &self,
        wait_seconds: Option<u64>,
        look: impl Fn(&mut Ledger) -> Result<(T, Option<Topic>), Problem> + Clone + Send + 'static,
    ) -> Result<T, Problem> {
        let seconds =
            Some(wait_seconds.unwrap_or(0)).filter(|&seconds| seconds <= MAX_WAIT_SECONDS);
        let seconds = seconds.ok_or_else(|| {
            Problem::malformed(format!("`wait_seconds` must be at most {MAX_WAIT_SECONDS}"))
        })?;
        let (deadline, mut may_wait) = (Instant::now() + Duration::from_secs(seconds), seconds > 0);
        loop {
            let look = look.clone();
            let look_and_watch = move |ledger: &mut Ledger| {
                let (answer, topic) = look(ledger)?;
                Ok((answer, topic.filter(|_| may_wait).map(|topic| ledger.watchers.watch(topic))))
            };
            let (answer, wakeup) = self.writer.call(look_and_watch).await?;
            let Some(mut wakeup) = wakeup else { return Ok(answer) };
            // One more look follows in any case, since a place in line moves without a wake-up.
            may_wait = tokio::select! {
                _ = wakeup.changed() => Instant::now() < deadline,
                () = tokio::time::sleep_until(deadline) => false,
                () = self.stopping() => return Ok(answer),
            };
        }
    }
}
