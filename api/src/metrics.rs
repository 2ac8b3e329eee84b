//! Prometheus metrics. No label holds a node, a user or an id, so their number is bounded.

use std::time::Duration;

use axum::http::Method;
use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tightknit_scheduler::cluster::{Admission, Cluster, QueueStatus};

use crate::usage::Usage;

type Amount = fn(&QueueStatus) -> usize;
type Labels<const N: usize> = [(&'static str, String); N];

pub(crate) struct Metrics {
    registry: Registry,
    requests: Family<Labels<3>, Counter>,
    request_seconds: Family<Labels<1>, Histogram, fn() -> Histogram>,
    events: Family<Labels<1>, Counter>,
    pub worse_than_ideal: Counter,
    pub wait_seconds: Histogram,
    pub commit_seconds: Histogram,
    pub store_failures: Counter,
    pub connections: Gauge,
    pub turned_away: Counter,
    pub leader: Gauge,
    pub ready: Gauge,
}

fn latencies() -> Histogram {
    Histogram::new(exponential_buckets(0.000_25, 2.0, 18))
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("tightknit");
        macro_rules! registered {
            ($name:literal, $help:literal, $metric:expr) => {{
                let metric = $metric;
                registry.register($name, $help, Clone::clone(&metric));
                metric
            }};
        }
        Self {
            requests: registered!("requests", "Requests answered", Family::default()),
            request_seconds: registered!(
                "request_seconds",
                "Time to answer, long polls included",
                Family::new_with_constructor(latencies as fn() -> Histogram)
            ),
            events: registered!("events", "Events stored", Family::default()),
            worse_than_ideal: registered!(
                "worse_than_ideal_grants",
                "Grants that cost more than in an empty cluster",
                Counter::default()
            ),
            wait_seconds: registered!(
                "wait_seconds",
                "Time from request to grant",
                Histogram::new(exponential_buckets(1.0, 4.0, 10))
            ),
            commit_seconds: registered!(
                "commit_seconds",
                "Time to make a batch durable",
                latencies()
            ),
            store_failures: registered!(
                "store_failures",
                "Failed commits and loads",
                Counter::default()
            ),
            connections: registered!("connections", "Open connections", Gauge::default()),
            turned_away: registered!(
                "connections_turned_away",
                "Connections past the limit",
                Counter::default()
            ),
            leader: registered!("leader", "Whether this replica leads", Gauge::default()),
            ready: registered!("ready", "Whether this replica can answer", Gauge::default()),
            registry,
        }
    }

    pub fn count_request(&self, method: &Method, route: &str, status: u16, time: Duration) {
        let known =
            ["GET", "PUT", "POST", "PATCH", "DELETE"].into_iter().find(|known| method == known);
        let labels = [
            ("method", known.unwrap_or("other").into()),
            ("route", route.into()),
            ("status", status.to_string()),
        ];
        self.request_seconds.get_or_create(&[labels[1].clone()]).observe(time.as_secs_f64());
        self.requests.get_or_create(&labels).inc();
    }

    pub fn count_event(&self, kind: &str) {
        self.events.get_or_create(&[("kind", kind.into())]).inc();
    }

    /// In OpenMetrics' text format.
    pub fn text(&self, cluster: Option<Registry>) -> String {
        let mut text = String::new();
        let mut registries = [&self.registry].into_iter().chain(&cluster);
        let _ = registries
            .try_for_each(|registry| encode_registry(&mut text, registry))
            .and_then(|()| encode_eof(&mut text));
        text
    }
}

/// The cluster as it stands. Only the leader has it.
pub(crate) fn of_cluster(cluster: &Cluster) -> Registry {
    let (mut nodes, mut gpus) = ([0; 5], [0; 7]);
    for node in cluster.nodes_from(None) {
        let (health, admission) = (node.health, node.settings.admission);
        let states = [
            health.unconfirmed,
            health.silent,
            matches!(admission, Admission::Draining(_)),
            admission != Admission::Open,
        ];
        let state = states.iter().position(|&is| is).unwrap_or(states.len());
        nodes[state] += 1;
        let Usage { faulty, allocated, held_back, busy, withheld, closed, free } = Usage::of(&node);
        let sets = [faulty, allocated, held_back, busy, withheld, closed, free];
        gpus.iter_mut().zip(sets).for_each(|(count, set)| *count += set.len());
    }
    let mut registry = Registry::with_prefix("tightknit");
    let mut gauges = |name, help, label, values: &mut dyn Iterator<Item = (&str, usize)>| {
        let family = Family::<Labels<1>, Gauge>::default();
        values.for_each(|(key, value)| {
            _ = family.get_or_create(&[(label, key.into())]).set(value as i64)
        });
        registry.register(name, help, family);
    };
    gauges(
        "nodes",
        "Nodes",
        "state",
        &mut ["unconfirmed", "silent", "draining", "cordoned", "open"].into_iter().zip(nodes),
    );
    gauges(
        "gpus",
        "GPUs",
        "state",
        &mut ["faulty", "allocated", "held_back", "busy", "withheld", "closed", "free"]
            .into_iter()
            .zip(gpus),
    );
    let amounts: [(_, _, Amount); 5] = [
        ("queue_guaranteed_gpus", "A queue's guarantee", |queue| queue.guaranteed),
        ("queue_maximum_gpus", "A queue's maximum", |queue| queue.maximum),
        ("queue_held_gpus", "GPUs that a queue holds", |queue| queue.held),
        ("queue_waiting_gpus", "GPUs that its waiting allocations ask for", |queue| {
            queue.waiting_gpus
        }),
        ("queue_waiting_allocations", "Allocations that wait in it", |queue| queue.waiting),
    ];
    for (name, help, amount) in amounts {
        gauges(
            name,
            help,
            "queue",
            &mut cluster
                .queues()
                .filter(|queue| queue.is_leaf)
                .map(|queue| (&*queue.name, amount(queue))),
        );
    }
    registry
}
