//! Acts on changed nodes: reports placed pods' costs, retries refused pods, and drops nodes that are gone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use serde_json::json;
use tightknit_client::{self as wire, Tenant};
use tightknit_scheduler::{Request, Require};

use super::cluster::{Cluster, Entry, Life, Machine, Pod, gpu_set};
use super::events::Reason;
use super::extender::Judge;
use super::{Shared, names, pod_calls};
use crate::api_server::CallError;

const ROUND_TIME: Duration = Duration::from_millis(500);

pub async fn keep_up(shared: &Shared) {
    let mut reported = FxHashSet::default();
    loop {
        tokio::time::sleep(ROUND_TIME).await;
        let (machines, retries) = {
            let mut cluster = shared.cluster();
            cluster.expire_promises(Instant::now());
            let changed = std::mem::take(&mut cluster.changed);
            reported.retain(|uid| {
                cluster.pods.get(uid).is_some_and(|pod| pod.note(names::GPUS).is_none())
            });
            let machines = changed
                .iter()
                .filter_map(|name| Some((name.clone(), Arc::clone(cluster.machines.get(name)?))));
            (Vec::from_iter(machines), worth_retrying(shared, &cluster, &changed))
        };
        // kube-scheduler cannot see our ledger change, but tries a pod again when the pod does.
        let stamp = json!({names::RETRY: jiff::Timestamp::now().to_string()});
        let retried = pod_calls::all(
            retries
                .iter()
                .map(|pod| pod_calls::annotate(&shared.kube, pod, stamp.clone()))
                .collect(),
        );
        let mut reports = Vec::new();
        for (_, machine) in &machines {
            let Some(entry) = machine.entry.as_deref() else { continue };
            let fresh =
                machine.pods.iter().filter(|pod| pod.node.is_some() && pod.life == Life::Live);
            for (pod, tenant) in fresh.filter_map(|pod| Some((pod, machine.tenant(pod)?))) {
                if pod.note(names::GPUS) != Some(&gpu_set(&tenant.gpus).to_string())
                    && reported.insert(pod.uid.clone())
                {
                    reports.push(report(shared, pod, entry, tenant));
                }
            }
        }
        if let Err(error) = retried.await.and(pod_calls::all(reports).await) {
            tracing::warn!("cannot annotate a pod: {error}");
        }
        for (name, _) in machines.into_iter().filter(|(_, machine)| is_gone(machine)) {
            match shared
                .ask({
                    let name = name.clone();
                    move |service| service.remove_node(&name)
                })
                .await
            {
                Ok(()) => {
                    tracing::info!(node = name, "removed a node that Kubernetes no longer has")
                }
                Err(error) => tracing::warn!(
                    node = name,
                    "cannot remove a node that Kubernetes no longer has: {error}"
                ),
            }
        }
    }
}

fn is_gone(machine: &Machine) -> bool {
    machine.host.is_none()
        && !machine.is_reporting()
        && machine.entry.as_ref().is_some_and(|entry| entry.node.allocations.is_empty())
}

fn worth_retrying(
    shared: &Shared,
    cluster: &Cluster,
    changed: &FxHashSet<String>,
) -> Vec<Arc<Pod>> {
    let mut retries = Vec::new();
    shared.refused().retain(|uid| {
        let Some(pod) = cluster.pods.get(uid).filter(|pod| pod.waiting.is_some()) else {
            return false;
        };
        let mut judge = Judge::new(cluster, pod, shared.queue_by_namespace);
        let has_room = |node: &&String| {
            cluster.machines.get(*node).is_some_and(|machine| machine.free.len() >= pod.gpus())
        };
        let fits_now = changed.iter().filter(has_room).any(|node| judge.objection(node).is_none());
        retries.extend(fits_now.then(|| Arc::clone(pod)));
        !fits_now
    });
    retries
}

/// The set is the one that the kubelet really gave.
async fn report(
    shared: &Shared,
    pod: &Pod,
    entry: &Entry,
    tenant: &Tenant,
) -> Result<(), CallError> {
    let (Tenant { cost, ideal_cost, .. }, gpus) = (tenant, gpu_set(&tenant.gpus));
    let kind = if entry.node.simulated { "simulated GPUs" } else { "GPUs" };
    let message = format!(
        "{kind} {gpus} of {} at cost {cost}; the best on the empty node costs {ideal_cost}",
        entry.node.name
    );
    shared.events.record(pod, Reason::Placed, &message);
    let mut request = Request::new(gpus.len(), gpus);
    request.require =
        match pod.conditions(names::REQUIRE).ok().flatten().and_then(|conditions| conditions.links)
        {
            Some(wire::Require::Nvlink) => Some(Require::Nvlink),
            Some(wire::Require::Socket) => Some(Require::Socket),
            _ => None,
        };
    if pod.sizes.len() == 1 && request.require.is_some() && entry.solver.place(&request).is_err() {
        let message = format!(
            "the kubelet gave {kind} {gpus}, which do not meet {}; create the pod again",
            names::REQUIRE
        );
        shared.events.record(pod, Reason::RequirementMissed, &message);
    }
    pod_calls::annotate(
        &shared.kube,
        pod,
        json!({names::GPUS: gpus.to_string(), names::COST: cost.to_string()}),
    )
    .await
}
