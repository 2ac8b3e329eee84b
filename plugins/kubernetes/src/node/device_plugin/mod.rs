//! The device plugin: hands the node's GPUs, their replicas or their MIG instances to the kubelet,
//! and tells the service who has whole GPUs.

mod exposure;
mod grpc;
mod handlers;
mod offers;
mod packing;
mod registration;

use std::convert::Infallible;
use std::sync::Arc;

use tightknit_agent::Gpus;
use tightknit_agent::shared::Reporter;
use tightknit_client::Client;
use tightknit_topology::Weights;
use tokio::sync::Notify;

use crate::error::Error;
use crate::node::devices::watch_devices;
use crate::node::kubelet::Kubelet;
use crate::node::tenants::{self, TenantTracker};
pub use exposure::Exposure;
use handlers::PluginState;
use offers::Resource;
pub use offers::{MigStrategy, Sharing};

/// Hands a node's GPUs to its kubelet.
#[derive(Debug)]
pub struct DevicePlugin {
    /// The node's kubelet.
    pub kubelet: Kubelet,
    /// The node's GPUs.
    pub gpus: Gpus,
    /// Link weights that replace those of the GPUs' topology.
    pub weights: Option<Weights>,
    /// How GPUs get into containers.
    pub exposure: Exposure,
    /// How pods get parts of GPUs.
    pub sharing: Sharing,
    /// The service to report to, if any.
    pub service: Option<Client>,
    /// The node's name at the service.
    pub node_name: String,
}

impl DevicePlugin {
    /// Serves until the future is dropped, or another plugin has the resource.
    pub async fn run(self) -> Result<Infallible, Error> {
        self.sharing.check(&self.kubelet.resource)?;
        let is_time_sliced = self.sharing.replicas.contains_key(&self.kubelet.resource);
        let folder = self.kubelet.plugin_folder();
        if !folder.is_dir() {
            return Err(Error::Settings(format!(
                "{} does not exist; run this on a node with a kubelet, or set --kubelet-dir",
                folder.display()
            )));
        }
        let state = PluginState {
            devices: watch_devices(self.gpus, self.weights)?,
            exposure: self.exposure,
            allocated: Arc::default(),
            sharing: Arc::new(self.sharing),
            resource: Resource::of_gpus(&self.kubelet.resource),
        };
        let registered = Notify::new();
        let serve = registration::serve_resources(&self.kubelet, &state, &registered);
        let Some(service) = self.service else {
            return serve.await;
        };

        let reporter = Reporter::new(service, &self.node_name)?;
        let report = async {
            registered.notified().await;
            let PluginState { devices, allocated, .. } = &state;
            let tracker = TenantTracker::for_plugin(is_time_sliced);
            tenants::keep_reporting(&self.kubelet, devices, allocated, tracker, reporter).await
        };
        tokio::select! {
            end = report => end,
            end = serve => end,
        }
    }
}
