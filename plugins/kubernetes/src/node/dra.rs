//! A node whose GPUs NVIDIA's DRA driver hands out. That driver publishes no links, so we report
//! them to the service, with the GPUs' health and their tenants.

use std::convert::Infallible;

use tightknit_agent::Gpus;
use tightknit_agent::shared::Reporter;
use tightknit_client::Client;
use tightknit_topology::Weights;
use tokio::sync::Notify;

use crate::api_server;
use crate::error::Error;
use crate::node::admin_access::AdminAccess;
use crate::node::devices::watch_devices;
use crate::node::kubelet::Kubelet;
use crate::node::tenants::{self, TenantTracker};

/// Reports a node's GPUs and who has them. It hands out nothing.
#[derive(Debug)]
pub struct DraNode {
    /// The node's kubelet.
    pub kubelet: Kubelet,
    /// The node's GPUs.
    pub gpus: Gpus,
    /// Link weights that replace those of the GPUs' topology.
    pub weights: Option<Weights>,
    /// The service to report to.
    pub service: Client,
    /// The node's name at the service.
    pub node_name: String,
}

impl DraNode {
    /// Reports until the future is dropped.
    pub async fn run(self) -> Result<Infallible, Error> {
        let admin_access = AdminAccess::new(api_server::connect().await?);
        let devices = watch_devices(self.gpus, self.weights)?;
        let reporter = Reporter::new(self.service, &self.node_name)?;
        // The kubelet tells only the driver of a new pod, so polling alone finds it.
        let never = Notify::new();
        let tracker = TenantTracker::for_claims(admin_access);
        tenants::keep_reporting(&self.kubelet, &devices, &never, tracker, reporter).await
    }
}
