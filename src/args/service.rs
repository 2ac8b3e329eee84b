//! The flags that say how to reach the service.

use std::path::PathBuf;

use tightknit_client::{Access, Client, env};

use crate::failure::Failure;
use crate::output::Format;
use crate::service;

/// For a command that calls the service, prints the answer and ends. Its credentials come from the
/// environment.
#[derive(clap::Args)]
pub struct ServiceArgs {
    /// The service [default: $TIGHTKNIT_URL, or else http://127.0.0.1:7450]
    #[arg(long, value_name = "URL", global = true)]
    service: Option<String>,
    /// How to print the answer
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table, global = true)]
    pub format: Format,
}

impl ServiceArgs {
    pub fn client(&self) -> Result<Client, Failure> {
        service::client(self.service.as_deref())
    }
}

/// For a daemon, such as the agent, whose credentials are flags too.
#[derive(clap::Args)]
pub struct AccessArgs {
    /// The service, or a comma-separated list of its replicas
    #[arg(long, value_name = "URL", env = env::URL)]
    pub service: Option<String>,
    /// A file with the token [default: the token in $TIGHTKNIT_TOKEN]
    #[arg(long, value_name = "FILE", env = env::TOKEN_FILE)]
    token_file: Option<PathBuf>,
    /// The certificate authority (CA) of the service's certificate
    #[arg(long, value_name = "FILE", env = env::CA_FILE)]
    ca_file: Option<PathBuf>,
    /// The client certificate, if the service requires one
    #[arg(long, value_name = "FILE", env = env::CERT_FILE)]
    cert_file: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, value_name = "FILE", env = env::KEY_FILE)]
    key_file: Option<PathBuf>,
}

impl AccessArgs {
    /// The CA's file as an absolute path, since ranks start in another folder.
    pub fn ca_file(&self) -> Option<PathBuf> {
        let path = self.ca_file.clone()?;
        Some(std::path::absolute(&path).unwrap_or(path))
    }

    /// Without `--service`, the client calls the service on this machine.
    pub fn client(&self) -> Result<Client, Failure> {
        let mut access = Access::from_env();
        if self.token_file.is_some() {
            access.token = None;
        }
        access.token_file = self.token_file.clone();
        access.ca_file = self.ca_file();
        access.cert_file = self.cert_file.clone();
        access.key_file = self.key_file.clone();
        let url = self.service.as_deref().unwrap_or(service::DEFAULT_URL);
        Ok(Client::with_access(url, access)?)
    }
}
