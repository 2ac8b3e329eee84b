//! The audit's findings as Prometheus metrics.

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::findings::{Finding, Findings};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = [(&'static str, String); 4];

pub fn encode(findings: &Findings) -> String {
    let mut registry = Registry::with_prefix("tightknit_audit");
    registry.register(
        "gpus",
        "How many GPUs the container has",
        gauges(findings, |finding| finding.gpus.len() as u64),
    );
    registry.register("cost", "The cost of its set", gauges(findings, |finding| finding.cost));
    registry.register(
        "best_cost",
        "The lowest cost among its own GPUs and the free ones",
        gauges(findings, |finding| finding.best_cost),
    );
    registry.register(
        "ideal_cost",
        "The lowest cost on the empty node",
        gauges(findings, |finding| finding.ideal_cost),
    );
    let mut text = String::new();
    let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    text
}

/// One gauge for each container.
fn gauges(findings: &Findings, value_of: fn(&Finding) -> u64) -> Family<Labels, Gauge> {
    let family = Family::<Labels, Gauge>::default();
    for finding in &findings.items {
        let (namespace, pod) = finding.pod.split_once('/').unwrap_or_default();
        // The labels have a prefix because Prometheus puts the scraped pod into the plain ones.
        let labels = [
            ("gpu_namespace", namespace.into()),
            ("gpu_pod", pod.into()),
            ("gpu_container", finding.container.clone()),
            ("simulated", findings.simulated.to_string()),
        ];
        let value = value_of(finding).try_into().unwrap_or(i64::MAX);
        family.get_or_create(&labels).set(value);
    }
    family
}
