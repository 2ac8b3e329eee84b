//! Finds the service to call, and the user to call it as, from a flag or the environment, and
//! outlasts its outages.

use std::time::Duration;

use tightknit_client::shared::retry_transient;
use tightknit_client::{Access, Client, Error as CallError, env};

use crate::failure::Failure;
use crate::output;

pub const DEFAULT_URL: &str = "http://127.0.0.1:7450";
/// A command that follows something gives up when the service has not answered for this long.
const MAX_OUTAGE: Duration = Duration::from_secs(3600);

/// A client for the service of [`url`], or else for the one on this machine.
pub fn client(flag: Option<&str>) -> Result<Client, Failure> {
    Ok(Client::new(url(flag).as_deref().unwrap_or(DEFAULT_URL))?)
}

/// The URL of `--service`, or else of `$TIGHTKNIT_URL`. A blank one means no service.
pub fn url(flag: Option<&str>) -> Option<String> {
    let url = match flag {
        Some(url) => url.to_owned(),
        None => std::env::var(env::URL).ok()?,
    };
    if url.trim().is_empty() { None } else { Some(url) }
}

/// Repeats a call through an outage of the service, with one warning.
pub fn through_outage<T>(call: impl FnMut() -> Result<T, CallError>) -> Result<T, CallError> {
    let mut has_warned = false;
    let warn_once = |error: &CallError| {
        if !has_warned {
            output::warn(format!("{error}; trying again"));
            has_warned = true;
        }
        true
    };
    retry_transient(MAX_OUTAGE, call, warn_once)
}

/// The user to name in a request: `$USER`, unless there is a token, which names the user itself.
pub fn default_user() -> Option<String> {
    let access = Access::from_env();
    if access.token.is_some() || access.token_file.is_some() {
        return None;
    }
    std::env::var("USER").ok()
}
