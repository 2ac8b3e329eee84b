//! Prometheus metrics. No label holds a node, a user or an id, which bounds the number of series.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::http::Method;
use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use tightknit_scheduler::cluster::{Cluster, NodeAdmission, NodeStatus, QueueStatus};
use tightknit_scheduler::jobs::Jobs;

const PREFIX: &str = "tightknit";
/// The methods that get a label value of their own.
const METHODS: [&str; 5] = ["GET", "PUT", "POST", "PATCH", "DELETE"];

type Labels<const N: usize> = [(&'static str, String); N];

/// The metrics of this process. [`ClusterCounts`] has those of the cluster.
pub(crate) struct Metrics {
    registry: Registry,
    requests: Family<Labels<3>, Counter>,
    request_seconds: Family<Labels<1>, Histogram, fn() -> Histogram>,
    events: Family<Labels<1>, Counter>,
    pub worse_than_ideal: Counter,
    pub wait_seconds: Histogram,
    pub batch_seconds: Histogram,
    pub commit_seconds: Histogram,
    pub store_failures: Counter,
    pub compaction_failing: Gauge,
    pub connections: Gauge,
    pub turned_away: Counter,
    pub leader: Gauge,
    pub ready: Gauge,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix(PREFIX);
        Self {
            requests: register(&mut registry, "requests", "Requests answered", Family::default()),
            request_seconds: register(
                &mut registry,
                "request_seconds",
                "Time to answer, long polls included",
                Family::new_with_constructor(latency_histogram as fn() -> Histogram),
            ),
            events: register(&mut registry, "events", "Events stored", Family::default()),
            worse_than_ideal: register(
                &mut registry,
                "worse_than_ideal_grants",
                "Grants that are worse than in an empty cluster",
                Counter::default(),
            ),
            wait_seconds: register(
                &mut registry,
                "wait_seconds",
                "Time from request to grant",
                Histogram::new(exponential_buckets(1.0, 4.0, 10)),
            ),
            batch_seconds: register(
                &mut registry,
                "batch_seconds",
                "Time that the writer works on a batch before its commit",
                latency_histogram(),
            ),
            commit_seconds: register(
                &mut registry,
                "commit_seconds",
                "Time to make a batch durable",
                latency_histogram(),
            ),
            store_failures: register(
                &mut registry,
                "store_failures",
                "Failed commits and loads",
                Counter::default(),
            ),
            compaction_failing: register(
                &mut registry,
                "etcd_compaction_failing",
                "Whether this replica's last compaction of etcd's history failed",
                Gauge::default(),
            ),
            connections: register(
                &mut registry,
                "connections",
                "Open connections",
                Gauge::default(),
            ),
            turned_away: register(
                &mut registry,
                "connections_turned_away",
                "Connections past the limit",
                Counter::default(),
            ),
            leader: register(
                &mut registry,
                "leader",
                "Whether this replica leads",
                Gauge::default(),
            ),
            ready: register(
                &mut registry,
                "ready",
                "Whether this replica can answer",
                Gauge::default(),
            ),
            registry,
        }
    }

    pub fn count_request(&self, method: &Method, route: &str, status: u16, time: Duration) {
        let method = if METHODS.contains(&method.as_str()) { method.as_str() } else { "other" };
        let labels =
            [("method", method.into()), ("route", route.into()), ("status", status.to_string())];
        self.requests.get_or_create(&labels).inc();
        self.request_seconds.get_or_create(&[("route", route.into())]).observe(time.as_secs_f64());
    }

    pub fn count_event(&self, kind: &str) {
        self.events.get_or_create(&[("kind", kind.into())]).inc();
    }

    /// These metrics, and those of the cluster if they are given, in OpenMetrics' text format.
    pub fn encode(&self, cluster: Option<ClusterCounts>) -> String {
        // Writing to a string cannot fail.
        let mut text = String::new();
        let _ = encode_registry(&mut text, &self.registry);
        if let Some(cluster) = cluster {
            let _ = encode_registry(&mut text, &cluster.into_registry());
        }
        let _ = encode_eof(&mut text);
        text
    }
}

/// Registers a metric, and returns a handle to it.
fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn latency_histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.000_25, 2.0, 18))
}

/// What the gauges of the cluster's nodes, GPUs and queues are made from. Only the leader has them.
pub(crate) struct ClusterCounts {
    queues: Vec<QueueStatus>,
    /// The recent usage of each leaf queue that counts it.
    recent_gpu_times: Vec<(Arc<str>, Duration)>,
    nodes_by_state: BTreeMap<&'static str, usize>,
    gpus: GpuCounts,
    findings: FindingCounts,
    /// The GPUs that allocations and tenants hold, and that do no work.
    idle_gpus: usize,
    /// Those of them that allocations hold, for each leaf queue.
    idle_gpus_by_queue: BTreeMap<Arc<str>, usize>,
    jobs_by_state: Vec<(&'static str, usize)>,
}

impl ClusterCounts {
    /// The counts of a cluster's queues, and of no node yet.
    pub fn of_queues(cluster: &Cluster, now: Duration) -> Self {
        let queues: Vec<QueueStatus> = cluster.queues().cloned().collect();
        let mut recent_gpu_times = Vec::new();
        for queue in queues.iter().filter(|queue| queue.is_leaf) {
            if let Some(time) = cluster.recent_gpu_time(&queue.name, now) {
                recent_gpu_times.push((Arc::clone(&queue.name), time));
            }
        }
        let nodes_by_state = BTreeMap::from(NODE_STATES.map(|state| (state, 0)));
        let leaves = queues.iter().filter(|queue| queue.is_leaf);
        let idle_gpus_by_queue = leaves.map(|queue| (Arc::clone(&queue.name), 0)).collect();
        Self {
            queues,
            recent_gpu_times,
            nodes_by_state,
            gpus: GpuCounts::default(),
            findings: FindingCounts::default(),
            idle_gpus: 0,
            idle_gpus_by_queue,
            jobs_by_state: Vec::new(),
        }
    }

    pub fn with_jobs(mut self, jobs: &Jobs) -> Self {
        self.jobs_by_state = vec![("queued", jobs.queued_jobs()), ("running", jobs.running_jobs())];
        self
    }

    pub fn add_node(&mut self, node: &NodeStatus) {
        *self.nodes_by_state.entry(node_state(node)).or_default() += 1;
        self.gpus.add(node);
        self.findings.add(node);
        for idle in &node.idle {
            self.idle_gpus += idle.gpus.len();
            if let Some(count) = idle.queue.and_then(|name| self.idle_gpus_by_queue.get_mut(name)) {
                *count += idle.gpus.len();
            }
        }
    }

    fn into_registry(self) -> Registry {
        let mut registry = Registry::with_prefix(PREFIX);
        registry.register("nodes", "Nodes", gauges("state", self.nodes_by_state));
        registry.register("gpus", "GPUs", gauges("state", self.gpus.by_state()));
        register_idle_gauges(&mut registry, self.idle_gpus, &self.idle_gpus_by_queue);
        registry.register("jobs", "Jobs that have not ended", gauges("state", self.jobs_by_state));
        self.findings.register(&mut registry);
        register_queue_gauges(&mut registry, &self.queues);
        register_model_gauges(&mut registry, &self.queues);
        register_usage_gauges(&mut registry, &self.recent_gpu_times);
        registry
    }
}

/// Every result of [`node_state`]. A state that no node is in is still shown, as 0.
const NODE_STATES: [&str; 5] = ["unconfirmed", "silent", "draining", "cordoned", "open"];

fn node_state(node: &NodeStatus) -> &'static str {
    if node.health.unconfirmed {
        return "unconfirmed";
    }
    if node.health.silent {
        return "silent";
    }
    match node.settings.admission {
        NodeAdmission::Draining(_) => "draining",
        NodeAdmission::Cordoned => "cordoned",
        NodeAdmission::Open => "open",
    }
}

/// How many GPUs are in each of the states of the core's `GpuUsage`.
#[derive(Default)]
struct GpuCounts {
    faulty: usize,
    allocated: usize,
    held_back: usize,
    busy: usize,
    withheld: usize,
    closed: usize,
    free: usize,
}

impl GpuCounts {
    fn add(&mut self, node: &NodeStatus) {
        let usage = node.usage();
        self.faulty += usage.faulty.len();
        self.allocated += usage.allocated.len();
        self.held_back += usage.held_back.len();
        self.busy += usage.busy.len();
        self.withheld += usage.withheld.len();
        self.closed += usage.closed.len();
        self.free += usage.free.len();
    }

    fn by_state(&self) -> [(&'static str, usize); 7] {
        [
            ("faulty", self.faulty),
            ("allocated", self.allocated),
            ("held_back", self.held_back),
            ("busy", self.busy),
            ("withheld", self.withheld),
            ("closed", self.closed),
            ("free", self.free),
        ]
    }
}

/// How many nodes measuring and `doctor` have found something on.
#[derive(Default)]
struct FindingCounts {
    slow_gpus: usize,
    slow_network: usize,
    slow_uplink: usize,
    measured: usize,
    failed_tests: usize,
    with_doctor_faults: usize,
}

impl FindingCounts {
    fn add(&mut self, node: &NodeStatus) {
        self.with_doctor_faults += usize::from(node.doctor_faults() > 0);
        let Some(measurement) = node.measurement() else { return };
        let slow = measurement.slow_links();
        self.slow_gpus += usize::from(slow.gpus);
        self.slow_network += usize::from(slow.network);
        self.slow_uplink += usize::from(slow.uplink);
        self.measured += usize::from(measurement.tested_ms.is_some());
        self.failed_tests += usize::from(measurement.problem.is_some());
    }

    fn register(&self, registry: &mut Registry) {
        let slow = [
            ("gpus", self.slow_gpus),
            ("network", self.slow_network),
            ("uplink", self.slow_uplink),
        ];
        registry.register("slow_nodes", "Nodes with a link measured slow", gauges("link", slow));
        for (name, help, nodes) in [
            ("measured_nodes", "Nodes that have been tested", self.measured),
            ("failed_test_nodes", "Nodes whose last test failed or hung", self.failed_tests),
            (
                "doctor_fault_nodes",
                "Nodes in whose topology doctor finds a fault",
                self.with_doctor_faults,
            ),
        ] {
            register(registry, name, help, Gauge::<i64>::default()).set(nodes as i64);
        }
    }
}

fn register_queue_gauges(registry: &mut Registry, queues: &[QueueStatus]) {
    let mut register = |name: &str, help: &str, amount: fn(&QueueStatus) -> usize| {
        let leaves = queues.iter().filter(|queue| queue.is_leaf);
        let amounts = leaves.map(|queue| (&*queue.name, amount(queue)));
        registry.register(name, help, gauges("queue", amounts));
    };
    register("queue_guaranteed_gpus", "A queue's guarantee", |queue| queue.guaranteed);
    register("queue_claimable_gpus", "Its guarantee with the spare of its parents", |queue| {
        queue.claimable
    });
    register("queue_maximum_gpus", "A queue's maximum", |queue| queue.maximum);
    register("queue_held_gpus", "GPUs that a queue holds", |queue| queue.held);
    register("queue_waiting_gpus", "GPUs that its waiting allocations ask for", |queue| {
        queue.waiting_gpus
    });
    register("queue_waiting_allocations", "Allocations that wait in it", |queue| queue.waiting);
}

/// The gauges of each limit on a model, a parent queue's too.
fn register_model_gauges(registry: &mut Registry, queues: &[QueueStatus]) {
    let maximum = Family::<Labels<2>, Gauge>::default();
    let held = Family::<Labels<2>, Gauge>::default();
    for queue in queues {
        for limit in &queue.model_limits {
            let labels = [("queue", queue.name.to_string()), ("model", limit.model.to_string())];
            maximum.get_or_create(&labels).set(limit.maximum as i64);
            held.get_or_create(&labels).set(limit.used as i64);
        }
    }
    registry.register("queue_model_maximum_gpus", "A queue's limit on a model", maximum);
    registry.register("queue_model_held_gpus", "GPUs that count against that limit", held);
}

fn register_idle_gauges(registry: &mut Registry, all: usize, by_queue: &BTreeMap<Arc<str>, usize>) {
    let total: Gauge = Gauge::default();
    total.set(all as i64);
    registry.register("idle_gpus", "GPUs that are held and do no work", total);
    let counts = by_queue.iter().map(|(queue, &count)| (&**queue, count));
    registry.register("queue_idle_gpus", "Those that a queue holds", gauges("queue", counts));
}

fn register_usage_gauges(registry: &mut Registry, times: &[(Arc<str>, Duration)]) {
    let usage = times.iter().map(|(queue, time)| (&**queue, time.as_secs() as usize));
    let help = "A queue's recent usage, after decay";
    registry.register("queue_recent_gpu_seconds", help, gauges("queue", usage));
}

/// A family with one gauge for each value of one label.
fn gauges<'a>(
    label: &'static str,
    amounts: impl IntoIterator<Item = (&'a str, usize)>,
) -> Family<Labels<1>, Gauge> {
    let family = Family::<Labels<1>, Gauge>::default();
    for (label_value, amount) in amounts {
        family.get_or_create(&[(label, label_value.into())]).set(amount as i64);
    }
    family
}
