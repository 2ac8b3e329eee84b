//! Rates the sets that any device plugin has handed out. It only reads.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde::Serialize;
use tightknit_agent::Gpus;
use tightknit_scheduler::GpuSet;
use tightknit_topology::Weights;

use crate::devices::{Devices, Watched};
use crate::http::Port;
use crate::kubelet::Assignment;
use crate::{Error, Kubelet};

/// Reads what one kubelet has handed out.
#[derive(Clone)]
pub struct Audit {
    kubelet: Kubelet,
    devices: Watched,
}

/// What an audit found.
#[derive(Debug, Serialize)]
pub struct Findings {
    /// Whether the node's GPUs are simulated.
    pub simulated: bool,
    /// One for each container with GPUs.
    pub items: Vec<Finding>,
    /// The devices that are none of this node's GPUs.
    pub warnings: Vec<String>,
}

/// One container's set.
#[derive(Debug, Serialize)]
pub struct Finding {
    /// `namespace/pod`.
    pub pod: String,
    /// The container's name.
    pub container: String,
    /// Its GPUs.
    pub gpus: Vec<usize>,
    /// Their cost.
    pub cost: u64,
    /// The lowest cost among its own GPUs and the free ones: what a restart could gain now.
    pub best_cost: u64,
    /// The lowest cost on the empty node.
    pub ideal_cost: u64,
}

impl Audit {
    /// Starts to watch the GPUs.
    pub fn new(kubelet: Kubelet, gpus: Gpus, weights: Option<Weights>) -> Result<Self, Error> {
        Ok(Self { kubelet, devices: Devices::watch(gpus, weights)? })
    }

    /// As things stand.
    pub async fn findings(&self) -> Result<Findings, Error> {
        let assignments = self.kubelet.assignments().await?;
        let devices = Arc::clone(&self.devices.borrow());
        Ok(rate(&devices, assignments))
    }

    /// Serves the findings at `/metrics`.
    pub async fn serve(self, address: SocketAddr) -> Result<Infallible, Error> {
        let scrape = async move || match self.findings().await {
            Ok(findings) => {
                let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
                Ok(([(header::CONTENT_TYPE, kind)], metrics(&findings)))
            }
            Err(error) => Err((StatusCode::SERVICE_UNAVAILABLE, error.to_string())),
        };
        let router = Router::new().route("/metrics", get(move || async move { scrape().await }));
        Ok(Port::open(address, None).await?.serve(router.route("/healthz", get(""))).await)
    }
}

fn rate(devices: &Devices, assignments: Vec<Assignment>) -> Findings {
    let taken = assignments.iter().fold(GpuSet::EMPTY, |all, own| all | devices.set(&own.ids));
    let (solver, free) = (&devices.solver, devices.healthy() - taken);
    let mut findings = Findings {
        simulated: devices.topology.is_simulated(),
        items: Vec::new(),
        warnings: Vec::new(),
    };
    for Assignment { pod, container, ids } in assignments {
        if let Some(id) = ids.iter().find(|id| devices.index(id).is_none()) {
            findings
                .warnings
                .push(format!("{pod} is left out: its device {id:?} is no whole GPU of this node"));
            continue;
        }
        let gpus = devices.set(&ids);
        let cost = solver.cost(gpus);
        let best = |among| solver.best_cost(gpus.len(), among).map_or(cost, |best| best.min(cost));
        let (best_cost, ideal_cost) = (best(gpus | free), best(solver.usable_gpus()));
        findings.items.push(Finding {
            pod,
            container,
            gpus: gpus.iter().collect(),
            cost,
            best_cost,
            ideal_cost,
        });
    }
    findings
}

fn metrics(findings: &Findings) -> String {
    let mut registry = Registry::with_prefix("tightknit_audit");
    let mut gauge = |name: &str, help: &str, value: fn(&Finding) -> u64| {
        let family = Family::<[(&str, String); 4], Gauge>::default();
        for finding in &findings.items {
            // Prometheus keeps `namespace`, `pod` and `container` for the target itself.
            let (namespace, pod) = finding.pod.split_once('/').unwrap_or_default();
            let labels = [
                ("gpu_namespace", namespace.into()),
                ("gpu_pod", pod.into()),
                ("gpu_container", finding.container.clone()),
                ("simulated", findings.simulated.to_string()),
            ];
            family.get_or_create(&labels).set(value(finding).try_into().unwrap_or(i64::MAX));
        }
        registry.register(name, help, family);
    };
    gauge("gpus", "How many GPUs the container has", |finding| finding.gpus.len() as u64);
    gauge("cost", "The cost of its set", |finding| finding.cost);
    gauge("best_cost", "The lowest cost among its own GPUs and the free ones", |finding| {
        finding.best_cost
    });
    gauge("ideal_cost", "The lowest cost on the empty node", |finding| finding.ideal_cost);
    let mut text = String::new();
    let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    text
}
