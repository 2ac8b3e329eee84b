//! The way to a running service.

pub use tightknit_client::shared::all_pages;
use tightknit_client::{Access, Client, Error, env};

use crate::failure::Failure;
use crate::output::Format;

pub const DEFAULT_URL: &str = "http://127.0.0.1:7450";

/// What every command that calls the service takes.
#[derive(clap::Args)]
pub struct Remote {
    /// The service [default: $TIGHTKNIT_URL, or else http://127.0.0.1:7450]
    #[arg(long, value_name = "URL", global = true)]
    service: Option<String>,
    /// How to print the answer
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table, global = true)]
    pub format: Format,
}

impl Remote {
    pub fn client(&self) -> Result<Client, Failure> {
        client(self.service.as_deref())
    }
}

pub fn client(flag: Option<&str>) -> Result<Client, Failure> {
    Ok(Client::new(url(flag).as_deref().unwrap_or(DEFAULT_URL))?)
}

/// The URL that a flag or else the environment gives.
pub fn url(flag: Option<&str>) -> Option<String> {
    let url = flag.map(Into::into).or_else(|| std::env::var(env::URL).ok());
    url.filter(|url| !url.trim().is_empty())
}

/// Whose allocations these are, unless a flag or a token says otherwise.
pub fn user() -> Option<String> {
    let Access { token, token_file, .. } = Access::from_env();
    std::env::var("USER").ok().filter(|_| token.is_none() && token_file.is_none())
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(problem) if matches!(problem.status, 409 | 429 | 500..) => {
                Self::failed(problem.detail)
            }
            Error::Refused(problem) => Self::bad_input(problem.detail),
            Error::Unreachable { ref cause, .. } if cause.contains("not valid for name") => {
                Self::failed(format!("{error}; use a name that its certificate has"))
            }
            Error::Unreachable { ref cause, .. } if cause.contains("CaUsedAsEndEntity") => {
                Self::failed(format!(
                    "{error}; the service's certificate must not be an authority's own"
                ))
            }
            Error::Unreachable { ref cause, .. } if cause.contains("ertificate") => {
                Self::failed(format!(
                    "{error}; set {} to the service's authority, and {} and {} if it wants a certificate",
                    env::CA_FILE,
                    env::CERT_FILE,
                    env::KEY_FILE
                ))
            }
            Error::Unreachable { .. } => Self::failed(format!(
                "{error}; start it with `tightknit serve`, or name it with --service"
            )),
            Error::BadCall(_) => Self::bad_input(error),
            _ => Self::failed(error),
        }
    }
}
