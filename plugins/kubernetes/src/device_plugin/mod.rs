//! The device plugin: stays registered with the kubelet, through restarts of either.

mod calls;
mod exposure;
mod tenants;

use std::convert::Infallible;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tightknit_agent::Gpus;
use tightknit_agent::shared::Reporter;
use tightknit_client::Client;
use tightknit_topology::Weights;
use tokio::net::UnixListener;
use tokio::time::sleep;

use crate::devices::Devices;
use crate::{Error, Kubelet};
use calls::Answers;
pub use exposure::Exposure;

const CHECK_TIME: Duration = Duration::from_millis(500);
/// A plugin that is being replaced has this long to leave.
const RIVAL_TIME: Duration = Duration::from_secs(10);

/// Hands a node's GPUs to its kubelet.
#[derive(Debug)]
pub struct DevicePlugin {
    /// The kubelet.
    pub kubelet: Kubelet,
    /// The GPUs.
    pub gpus: Gpus,
    /// The weights of their links, in place of those that their topology has.
    pub weights: Option<Weights>,
    /// How they get into containers.
    pub exposure: Exposure,
    /// The service to keep told, with this node's name.
    pub service: Option<(Client, String)>,
}

impl DevicePlugin {
    /// Serves until the future is dropped, or another plugin has the resource.
    pub async fn run(self) -> Result<Infallible, Error> {
        let folder = self.kubelet.plugin_socket("");
        if !folder.is_dir() {
            let fix = "run this on a node with a kubelet, or set --kubelet-dir";
            return Err(Error::Settings(format!("{} does not exist; {fix}", folder.display())));
        }
        let devices = Devices::watch(self.gpus, self.weights)?;
        let answers = Answers {
            devices: devices.clone(),
            exposure: self.exposure,
            allocated: Arc::default(),
        };
        let reporter =
            self.service.map(|(client, node)| Reporter::new(client, &node)).transpose()?;
        let registered = tokio::sync::Notify::new();
        let follow = async {
            let Some(reporter) = reporter else { return std::future::pending().await };
            registered.notified().await;
            tenants::follow(&self.kubelet, devices, &answers.allocated, reporter).await
        };
        let serve = async {
            let mut last_problem = String::new();
            loop {
                refuse_to_fight(&self.kubelet, &answers).await?;
                match serve_one_kubelet(&self.kubelet, &answers, || registered.notify_one()).await {
                    Ok(()) => {
                        tracing::info!("the kubelet has gone; waiting for the next");
                        last_problem.clear();
                    }
                    Err(error) if error.to_string() == last_problem => {}
                    Err(error) => {
                        tracing::warn!("{error}; trying again");
                        last_problem = error.to_string();
                    }
                }
                sleep(CHECK_TIME).await;
            }
        };
        tokio::select! {
            end = follow => end,
            end = serve => end,
        }
    }
}

/// The kubelet lets a second plugin take a name over, and would hand out a GPU once under each of two names.
async fn refuse_to_fight(kubelet: &Kubelet, answers: &Answers) -> Result<(), Error> {
    let start = Instant::now();
    loop {
        // A kubelet that does not answer takes no registration either, which is reported there.
        let offered = kubelet.offered().await.unwrap_or_default();
        let devices = Arc::clone(&answers.devices.borrow());
        let is_ours = |id: &String| id.starts_with("GPU-") && devices.index(id).is_some();
        let rival = offered
            .iter()
            .find(|offer| offer.resource_name == kubelet.resource || offer.ids.iter().any(is_ours));
        match rival {
            None => return Ok(()),
            Some(_) if start.elapsed() < RIVAL_TIME => sleep(CHECK_TIME).await,
            Some(rival) => {
                return Err(Error::Failed(format!(
                    "another device plugin already serves {} on this node; remove it first, or run `tightknit audit` beside it",
                    rival.resource_name
                )));
            }
        }
    }
}

/// Our socket's file, which is removed with us unless it is already another's.
struct Socket {
    path: PathBuf,
    identity: Option<(u64, i64, i64)>,
}

impl Socket {
    fn identity(path: &Path) -> Option<(u64, i64, i64)> {
        fs::metadata(path).ok().map(|file| (file.ino(), file.mtime(), file.mtime_nsec()))
    }

    fn is_in_place(&self) -> bool {
        Self::identity(&self.path) == self.identity
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.is_in_place() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

async fn serve_one_kubelet(
    kubelet: &Kubelet,
    answers: &Answers,
    on_registered: impl Fn(),
) -> Result<(), Error> {
    let short = kubelet.resource.rsplit('/').next().unwrap_or_default();
    let name = format!("tightknit-{short:.24}.sock");
    let path = kubelet.plugin_socket(&name);
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path).map_err(|error| {
        Error::Failed(format!("cannot listen on {}: {error}; run as root", path.display()))
    })?;
    let socket = Socket { identity: Socket::identity(&path), path };
    let stay = async {
        kubelet.register(&name).await?;
        tracing::info!(resource = kubelet.resource, "registered with the kubelet");
        on_registered();
        // A kubelet that starts deletes all plugins' sockets.
        while socket.is_in_place() {
            sleep(CHECK_TIME).await;
        }
        Ok(())
    };
    tokio::select! {
        () = calls::serve(listener, answers.clone()) => Ok(()),
        end = stay => end,
    }
}
