//! The loop that acts on nodes that have changed in the cache.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use serde_json::json;
use tightknit_client::{self as wire, Tenant};
use tightknit_scheduler::shared::VersusIdeal;
use tightknit_scheduler::{GpuSet, Policy, Request, Require, Solver};
use tokio::time::sleep;

use super::cache::{Cache, NodeInfo, Phase, Pod, ServiceNode, gpu_set};
use super::context::Context;
use super::events::Reason;
use super::extender::Filter;
use super::{names, pod_api};
use crate::api_server::CallError;

const ROUND_INTERVAL: Duration = Duration::from_millis(500);

struct ChangedNode {
    name: String,
    info: Arc<NodeInfo>,
}

struct NodeReconciler<'a> {
    context: &'a Context,
    /// The UIDs of the pods that we have annotated, until the pod watch shows the annotation.
    annotated: FxHashSet<String>,
}

pub async fn run(context: &Context) -> Infallible {
    let mut reconciler = NodeReconciler { context, annotated: FxHashSet::default() };
    loop {
        sleep(ROUND_INTERVAL).await;
        reconciler.reconcile().await;
    }
}

impl NodeReconciler<'_> {
    async fn reconcile(&mut self) {
        // 1. Find the nodes that have changed since the last round.
        let nodes = self.take_changed_nodes();
        // 2. Have kube-scheduler retry the rejected pods that fit on one of them.
        let retried = self.retry_rejected_pods(&nodes).await;
        // 3. Tell their new pods which GPUs the kubelet gave them, and at what cost.
        let annotated = self.annotate_new_pods(&nodes).await;
        if let Err(error) = retried.and(annotated) {
            tracing::warn!("cannot annotate a pod: {error}");
        }
        // 4. Remove from the service the nodes that Kubernetes has deleted.
        for node in &nodes {
            if is_deleted_and_idle(&node.info) {
                self.remove_from_service(&node.name).await;
            }
        }
    }

    fn take_changed_nodes(&mut self) -> Vec<ChangedNode> {
        let mut cache = self.context.cache();
        cache.expire_assumed_pods(Instant::now());
        self.annotated.retain(|uid| {
            cache.pods.get(uid).is_some_and(|pod| pod.annotation(names::GPUS).is_none())
        });
        let mut nodes = Vec::new();
        for name in cache.take_changed_nodes() {
            if let Some(info) = cache.nodes.get(&name) {
                nodes.push(ChangedNode { name, info: Arc::clone(info) });
            }
        }
        nodes
    }

    /// kube-scheduler cannot see the service's state change, but it retries a pod that changes.
    async fn retry_rejected_pods(&self, nodes: &[ChangedNode]) -> Result<(), CallError> {
        let pods = self.take_rejected_pods_that_fit(nodes);
        let stamp = json!({names::RETRY: jiff::Timestamp::now().to_string()});
        let kube = &self.context.kube;
        pod_api::run_all(pods.iter().map(|pod| pod_api::annotate(kube, pod, stamp.clone()))).await
    }

    fn take_rejected_pods_that_fit(&self, nodes: &[ChangedNode]) -> Vec<Arc<Pod>> {
        let cache = self.context.cache();
        let mut rejected = self.context.rejected_pods();
        rejected.retain(|uid| cache.pending.contains(uid));
        let fitting: Vec<Arc<Pod>> = rejected
            .iter()
            .filter_map(|uid| cache.pods.get(uid))
            .filter(|pod| self.fits_on_any(&cache, pod, nodes))
            .cloned()
            .collect();
        for pod in &fitting {
            rejected.remove(&pod.uid);
        }
        fitting
    }

    fn fits_on_any(&self, cache: &Cache, pod: &Pod, nodes: &[ChangedNode]) -> bool {
        let mut filter = Filter::new(cache, pod, self.context.queue_by_namespace);
        nodes.iter().any(|node| {
            node.info.free_gpus.len() >= pod.gpu_count() && filter.rejection(&node.name).is_none()
        })
    }

    async fn annotate_new_pods(&mut self, nodes: &[ChangedNode]) -> Result<(), CallError> {
        let mut calls = Vec::new();
        for ChangedNode { info, .. } in nodes {
            let Some(node) = info.service.as_deref() else { continue };
            for pod in &info.pods {
                if pod.node.is_none() || pod.phase != Phase::Active {
                    continue;
                }
                let Some(tenant) = info.tenant(pod) else { continue };
                let gpus = gpu_set(&tenant.gpus).to_string();
                if pod.annotation(names::GPUS) == Some(&gpus) || self.annotated.contains(&pod.uid) {
                    continue;
                }
                self.annotated.insert(pod.uid.clone());
                calls.push(report_placement(self.context, pod, node, tenant));
            }
        }
        pod_api::run_all(calls).await
    }

    async fn remove_from_service(&self, node: &str) {
        let name = node.to_owned();
        match self.context.call_service(move |service| service.remove_node(&name)).await {
            Ok(()) => tracing::info!(node, "removed a node that Kubernetes no longer has"),
            Err(error) => {
                tracing::warn!(node, "cannot remove a node that Kubernetes no longer has: {error}");
            }
        }
    }
}

fn is_deleted_and_idle(node: &NodeInfo) -> bool {
    node.kube.is_none()
        && !node.is_reporting()
        && node.service.as_ref().is_some_and(|service| service.view.allocations.is_empty())
}

/// Writes the GPUs that the kubelet really gave into the pod's events and annotations.
async fn report_placement(
    context: &Context,
    pod: &Pod,
    node: &ServiceNode,
    tenant: &Tenant,
) -> Result<(), CallError> {
    let gpus = gpu_set(&tenant.gpus);
    let kind = if node.view.simulated { "simulated GPUs" } else { "GPUs" };
    let versus_ideal = VersusIdeal::by_cost(tenant.cost, tenant.ideal_cost, Policy::Pack);
    let message = format!("{kind} {gpus} of {}; {versus_ideal}", node.view.name);
    context.events.record(pod, Reason::Placed, &message);

    if misses_required_links(pod, &node.solver, gpus) {
        let message = format!(
            "the kubelet gave {kind} {gpus}, which do not meet {}; create the pod again",
            names::REQUIRE
        );
        context.events.record(pod, Reason::RequirementMissed, &message);
    }
    let annotations = json!({names::GPUS: gpus.to_string(), names::COST: tenant.cost.to_string()});
    pod_api::annotate(&context.kube, pod, annotations).await
}

fn misses_required_links(pod: &Pod, solver: &Solver, gpus: GpuSet) -> bool {
    // A report has the GPUs of a whole pod, and does not say which container has which.
    if pod.gpus_per_container.len() != 1 {
        return false;
    }
    let Ok(Some(conditions)) = pod.conditions(names::REQUIRE) else {
        return false;
    };
    let mut request = Request::new(gpus.len(), gpus);
    request.require = match conditions.links {
        Some(wire::Require::Nvlink) => Some(Require::Nvlink),
        Some(wire::Require::Socket) => Some(Require::Socket),
        _ => return false,
    };
    solver.place(&request).is_err()
}
