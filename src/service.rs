//! Finds the service to call, and the user to call it as, from a flag or the environment.

use tightknit_client::{Access, Client, env};

use crate::failure::Failure;

pub const DEFAULT_URL: &str = "http://127.0.0.1:7450";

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

/// The user to name in a request: `$USER`, unless there is a token, which names the user itself.
pub fn default_user() -> Option<String> {
    let access = Access::from_env();
    if access.token.is_some() || access.token_file.is_some() {
        return None;
    }
    std::env::var("USER").ok()
}
