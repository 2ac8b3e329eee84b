//! Keeps the plugin registered with the kubelet, through restarts of either.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::UnixListener;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::grpc;
use super::handlers::PluginState;
use crate::error::Error;
use crate::node::kubelet::Kubelet;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How long a plugin that we replace has to leave.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves each resource of the node on a socket of its own, and notifies `registered` at each
/// registration. A profile that no longer has instances stays registered, without devices.
pub async fn serve_resources(
    kubelet: &Kubelet,
    state: &PluginState,
    registered: &Notify,
) -> Result<Infallible, Error> {
    let mut changes = state.devices.clone();
    let mut served = BTreeSet::new();
    let mut servers = FuturesUnordered::new();
    loop {
        let devices = Arc::clone(&changes.borrow_and_update());
        for resource in state.sharing.resources(&kubelet.resource, &devices.topology)? {
            if served.insert(resource.clone()) {
                let state = PluginState { resource, ..state.clone() };
                servers.push(stay_registered(kubelet, state, registered));
            }
        }
        tokio::select! {
            Some(end) = servers.next() => return end,
            Ok(()) = changes.changed() => {}
        }
    }
}

/// Serves one resource to one kubelet process after the other. It fails only if another plugin
/// serves our devices.
async fn stay_registered(
    kubelet: &Kubelet,
    state: PluginState,
    registered: &Notify,
) -> Result<Infallible, Error> {
    let mut last_problem = String::new();
    loop {
        wait_for_other_plugin_to_leave(kubelet, &state).await?;
        match serve_until_kubelet_stops(kubelet, &state, registered).await {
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
    state: &PluginState,
) -> Result<(), Error> {
    let start = Instant::now();
    while let Some(resource) = conflicting_resource(kubelet, state).await {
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

/// A resource that another plugin serves, and that has our resource's name or one of its devices.
async fn conflicting_resource(kubelet: &Kubelet, state: &PluginState) -> Option<String> {
    // A kubelet that does not answer takes no registration either, and that failure is logged.
    let allocatable = kubelet.allocatable_devices().await.ok()?;
    let devices = Arc::clone(&state.devices.borrow());
    let offer = state.offer(&devices);
    let is_uuid = |id: &str| id.starts_with("GPU-") || id.starts_with("MIG-");
    for resource in allocatable {
        let has_our_device =
            resource.ids.iter().any(|id| is_uuid(id) && offer.position_of(id).is_some());
        if has_our_device || resource.resource_name == state.resource_name() {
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
    let short_resource = state.resource.plain_name.rsplit('/').next().unwrap_or_default();
    let socket_name = format!("tightknit-{short_resource:.24}.sock");
    let path = kubelet.plugin_folder().join(&socket_name);
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path).map_err(|error| {
        Error::Failed(format!("cannot listen on {}: {error}; run as root", path.display()))
    })?;
    let socket_file = SocketFile::new(path);

    let register_and_wait = async {
        let resource = state.resource_name();
        kubelet.register(&resource, &socket_name).await?;
        tracing::info!(resource, "registered with the kubelet");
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
