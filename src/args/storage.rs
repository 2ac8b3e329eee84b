//! The flags that say where the service keeps its state, for `serve` and `restore`.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use tightknit_api::{EtcdConfig, Storage};

use crate::failure::Failure;

#[derive(clap::Args)]
#[command(next_help_heading = "Store")]
pub struct StorageArgs {
    /// Where to keep the state [default: $XDG_STATE_HOME/tightknit or ~/.local/state/tightknit]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Keep the state in etcd instead, for several replicas:
    /// etcd://host:port[,host:port…][/prefix], or etcds:// for TLS
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// The certificate authority (CA) of etcd's certificate
    #[arg(long, value_name = "FILE")]
    etcd_ca: Option<PathBuf>,
    /// The client certificate for etcd
    #[arg(long, value_name = "FILE")]
    etcd_cert: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, value_name = "FILE")]
    etcd_key: Option<PathBuf>,
    /// The user to log in to etcd as
    #[arg(long, value_name = "NAME")]
    etcd_user: Option<String>,
    /// A file with that user's password
    #[arg(long, value_name = "FILE")]
    etcd_password_file: Option<PathBuf>,
    /// Compact etcd this often, dropping all older history, even of other programs' keys; 0 is
    /// never
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    etcd_compact_seconds: u32,
}

impl StorageArgs {
    pub fn storage(mut self) -> Result<Storage, Failure> {
        if self.store.is_some() && self.data_dir.is_some() {
            let problem = "the state is in one place; give --store or --data-dir, not both";
            return Err(Failure::bad_input(problem));
        }
        if let Some(url) = self.store.take() {
            return Ok(Storage::Etcd(Box::new(self.etcd_config(url))));
        }
        if self.has_etcd_credentials() {
            return Err(Failure::bad_input("the settings for etcd need --store"));
        }
        let Some(folder) = self.data_dir.or_else(default_data_dir) else {
            let problem = "HOME is not set; say where to keep the state with --data-dir";
            return Err(Failure::bad_input(problem));
        };
        Ok(Storage::Folder(folder))
    }

    fn has_etcd_credentials(&self) -> bool {
        self.etcd_ca.is_some()
            || self.etcd_cert.is_some()
            || self.etcd_key.is_some()
            || self.etcd_user.is_some()
            || self.etcd_password_file.is_some()
    }

    fn etcd_config(self, url: String) -> EtcdConfig {
        let mut etcd = EtcdConfig::default();
        etcd.url = url;
        etcd.user = self.etcd_user;
        etcd.password_file = self.etcd_password_file;
        etcd.tls.ca_file = self.etcd_ca;
        etcd.tls.cert_file = self.etcd_cert;
        etcd.tls.key_file = self.etcd_key;
        etcd.compact_every = match self.etcd_compact_seconds {
            0 => None,
            seconds => Some(Duration::from_secs(seconds.into())),
        };
        etcd
    }
}

fn default_data_dir() -> Option<PathBuf> {
    let state_home = match env::var_os("XDG_STATE_HOME").map(PathBuf::from) {
        Some(path) if path.is_absolute() => path,
        _ => env::home_dir()?.join(".local/state"),
    };
    Some(state_home.join("tightknit"))
}
