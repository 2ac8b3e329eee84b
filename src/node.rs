//! The arguments of the commands that run on a node: its GPUs, and its way to the service.

use std::path::PathBuf;

use tightknit_agent::Gpus;
use tightknit_client::{Access, Client, env};

use crate::commands::health::Watch;
use crate::failure::Failure;
use crate::input;

#[derive(clap::Args)]
pub struct GpuArgs {
    /// Simulated GPUs to stand in for this machine's: any file that `topo` reads
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// While this file exists, it makes simulated GPUs faulty or busy, as in `{faulty: [1], busy: [2]}`
    #[arg(long, value_name = "FILE")]
    simulated_state: Option<PathBuf>,
    #[command(flatten)]
    watch: Watch,
}

impl GpuArgs {
    pub fn gpus(self) -> Result<Gpus, Failure> {
        match (&self.topology, self.simulated_state) {
            (Some(path), state) => Ok(Gpus::Simulated(input::read_node(path)?.topology, state)),
            (None, None) => Ok(Gpus::Real(self.watch.classes()?, self.watch.probe_interval())),
            (None, Some(_)) => {
                Err(Failure::bad_input("--simulated-state is for the GPUs of --topology"))
            }
        }
    }
}

/// How a program that keeps running reaches the service.
#[derive(clap::Args)]
pub struct AccessArgs {
    /// The service, or its replicas parted by commas
    #[arg(long, value_name = "URL", env = env::URL)]
    pub service: Option<String>,
    /// A file with our token [default: the token in $TIGHTKNIT_TOKEN]
    #[arg(long, value_name = "FILE", env = env::TOKEN_FILE)]
    token_file: Option<PathBuf>,
    /// The authority of the service's certificate
    #[arg(long, value_name = "FILE", env = env::CA_FILE)]
    ca_file: Option<PathBuf>,
    /// Our certificate, where the service wants one
    #[arg(long, value_name = "FILE", env = env::CERT_FILE)]
    cert_file: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", env = env::KEY_FILE)]
    key_file: Option<PathBuf>,
}

impl AccessArgs {
    /// It is absolute, since ranks start in another folder.
    pub fn ca_file(&self) -> Option<PathBuf> {
        self.ca_file.clone().map(|path| std::path::absolute(&path).unwrap_or(path))
    }

    /// With no `--service`, it calls the one on this machine.
    pub fn client(&self) -> Result<Client, Failure> {
        let mut access = Access::from_env();
        access.token = access.token.filter(|_| self.token_file.is_none());
        (access.token_file, access.ca_file) = (self.token_file.clone(), self.ca_file());
        (access.cert_file, access.key_file) = (self.cert_file.clone(), self.key_file.clone());
        Ok(Client::with_access(
            self.service.as_deref().unwrap_or(crate::service::DEFAULT_URL),
            access,
        )?)
    }
}

#[derive(clap::Args)]
pub struct NameArg {
    /// This machine's name at the service [default: its host name]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
}

impl NameArg {
    pub fn name(&self) -> String {
        self.node.clone().unwrap_or_else(crate::commands::host_name)
    }
}
