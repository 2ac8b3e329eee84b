//! Keeps the plugin registered with the kubelet, through restarts of either.

use std::convert::Infallible;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::UnixListener;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::grpc;
use super::handlers::PluginState;
use crate::error::Error;
use crate::node::devices::DevicesWatch;
use crate::node::kubelet::Kubelet;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How long a plugin that we replace has to leave.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves one kubelet process after the other, and notifies `registered` at each registration. It
/// fails only if another plugin serves our GPUs.
pub async fn stay_registered(
    kubelet: &Kubelet,
    state: &PluginState,
    registered: &Notify,
) -> Result<Infallible, Error> {
    let mut last_problem = String::new();
    loop {
        wait_for_other_plugin_to_leave(kubelet, &state.devices).await?;
        match serve_until_kubelet_stops(kubelet, state, registered).await {
            Ok(()) => {
                tracing::info!("the kubelet has gone; waiting for the next");
                last_problem.clear();
            }
            Err(error) => {
                let problem = error.to_string();
                if problem != last_problem {
                    tracing::warn!("{problem}; trying again");
                }
                last_problem = problem;
            }
        }
        sleep(CHECK_INTERVAL).await;
    }
}

/// The kubelet does not keep two plugins apart: it lets the second take a resource name over, and
/// would hand out one GPU once under each of two names.
async fn wait_for_other_plugin_to_leave(
    kubelet: &Kubelet,
    devices: &DevicesWatch,
) -> Result<(), Error> {
    let start = Instant::now();
    while let Some(resource) = conflicting_resource(kubelet, devices).await {
        if start.elapsed() >= HANDOVER_TIMEOUT {
            return Err(Error::Failed(format!(
                "another device plugin already serves {resource} on this node; remove it first, \
                 or run `tightknit audit` beside it"
            )));
        }
        sleep(CHECK_INTERVAL).await;
    }
    Ok(())
}

/// A resource that another plugin serves, and that has our resource's name or one of our GPUs.
async fn conflicting_resource(kubelet: &Kubelet, devices: &DevicesWatch) -> Option<String> {
    // A kubelet that does not answer takes no registration either, and that failure is logged.
    let allocatable = kubelet.allocatable_devices().await.ok()?;
    let devices = Arc::clone(&devices.borrow());
    for resource in allocatable {
        let has_our_gpu =
            resource.ids.iter().any(|id| id.starts_with("GPU-") && devices.index_of(id).is_some());
        if has_our_gpu || resource.resource_name == kubelet.resource {
            return Some(resource.resource_name);
        }
    }
    None
}

async fn serve_until_kubelet_stops(
    kubelet: &Kubelet,
    state: &PluginState,
    registered: &Notify,
) -> Result<(), Error> {
    // The chart's probes look for the socket under this name.
    let short_resource = kubelet.resource.rsplit('/').next().unwrap_or_default();
    let socket_name = format!("tightknit-{short_resource:.24}.sock");
    let path = kubelet.plugin_folder().join(&socket_name);
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path).map_err(|error| {
        Error::Failed(format!("cannot listen on {}: {error}; run as root", path.display()))
    })?;
    let socket_file = SocketFile::new(path);

    let register_and_wait = async {
        kubelet.register(&socket_name).await?;
        tracing::info!(resource = kubelet.resource, "registered with the kubelet");
        registered.notify_one();
        // A kubelet that starts deletes all plugins' sockets.
        while socket_file.is_ours() {
            sleep(CHECK_INTERVAL).await;
        }
        Ok(())
    };
    tokio::select! {
        () = grpc::serve(listener, state.clone()) => Ok(()),
        end = register_and_wait => end,
    }
}

/// Our socket's file. Dropping it removes the file, unless another process has replaced that.
struct SocketFile {
    path: PathBuf,
    identity: Option<FileIdentity>,
}

/// Tells a file from a later one at the same path, which may reuse the inode.
#[derive(PartialEq)]
struct FileIdentity {
    inode: u64,
    modified_seconds: i64,
    modified_nanoseconds: i64,
}

impl SocketFile {
    fn new(path: PathBuf) -> Self {
        Self { identity: FileIdentity::of(&path), path }
    }

    fn is_ours(&self) -> bool {
        FileIdentity::of(&self.path) == self.identity
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.is_ours() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl FileIdentity {
    fn of(path: &Path) -> Option<Self> {
        let file = fs::metadata(path).ok()?;
        Some(Self {
            inode: file.ino(),
            modified_seconds: file.mtime(),
            modified_nanoseconds: file.mtime_nsec(),
        })
    }
}
