//! Where the service keeps its state, for `serve` and `restore`.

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
    /// Keep it in etcd instead, for several replicas: etcd://host:port[,host:port…][/prefix], or etcds:// for TLS
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// The authority of etcd's certificate
    #[arg(long, value_name = "FILE")]
    etcd_ca: Option<PathBuf>,
    /// Our certificate for etcd
    #[arg(long, value_name = "FILE")]
    etcd_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE")]
    etcd_key: Option<PathBuf>,
    /// The user to log in to etcd as
    #[arg(long, value_name = "NAME")]
    etcd_user: Option<String>,
    /// A file with that user's password
    #[arg(long, value_name = "FILE")]
    etcd_password_file: Option<PathBuf>,
    /// This often, have etcd drop all history older than that, of other programs' keys too; 0 is never
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    etcd_compact_seconds: u32,
}

impl StorageArgs {
    pub fn storage(self) -> Result<Storage, Failure> {
        let has_etcd_flag =
            [&self.etcd_ca, &self.etcd_cert, &self.etcd_key, &self.etcd_password_file]
                .iter()
                .any(|file| file.is_some());
        match (self.store, self.data_dir) {
            (Some(_), Some(_)) => Err(Failure::bad_input(
                "the state is in one place; give --store or --data-dir, not both",
            )),
            (None, _) if has_etcd_flag || self.etcd_user.is_some() => {
                Err(Failure::bad_input("the settings for etcd need --store"))
            }
            (None, folder) => {
                let no_home = || {
                    Failure::bad_input(
                        "HOME is not set; say where to keep the state with --data-dir",
                    )
                };
                folder.or_else(default_data_dir).map(Storage::Folder).ok_or_else(no_home)
            }
            (Some(url), None) => {
                let mut etcd = EtcdConfig::default();
                (etcd.url, etcd.user, etcd.password_file) =
                    (url, self.etcd_user, self.etcd_password_file);
                (etcd.tls.ca_file, etcd.tls.cert_file, etcd.tls.key_file) =
                    (self.etcd_ca, self.etcd_cert, self.etcd_key);
                etcd.compact_every = Some(Duration::from_secs(self.etcd_compact_seconds.into()))
                    .filter(|time| !time.is_zero());
                Ok(Storage::Etcd(Box::new(etcd)))
            }
        }
    }
}

fn default_data_dir() -> Option<PathBuf> {
    let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(state.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("tightknit"))
}
