//! How long a run repeats the calls that get and release its GPUs.

use std::io::{self, Write};
use std::time::Duration;

use tightknit_client::Error as CallError;
use tightknit_client::shared::retry_transient;

/// Enough for the service to restart.
const RESTART_TIME: Duration = Duration::from_secs(30);

/// Repeats a call that is safe to repeat, for as long as the service may be restarting, and warns
/// the user once. `should_give_up` is asked before each pause.
pub(super) fn retry_through_restart<T>(
    call: impl FnMut() -> Result<T, CallError>,
    mut should_give_up: impl FnMut() -> bool,
) -> Result<T, CallError> {
    let mut has_warned = false;
    retry_transient(RESTART_TIME, call, |error| {
        if should_give_up() {
            return false;
        }
        if !has_warned {
            has_warned = true;
            let _ = writeln!(io::stderr(), "warning: {error}; trying again for {RESTART_TIME:?}");
        }
        true
    })
}
