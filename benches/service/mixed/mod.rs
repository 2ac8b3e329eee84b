//! A mixed cluster at two sizes, to show whether the service's work follows the change and not the
//! size of the cluster.

mod churn;
mod nodes;
mod reads;
mod requests;

use std::time::{Duration, Instant};

use tightknit_client::AllocationPage;

use crate::harness::{Connection, Service, data_folder, percentile};
use churn::{Churn, Costs};
use nodes::{GPUS_PER_NODE, MIN_NODES, Node};
use requests::{KINDS, SUBMIT};

const WAITING_PER_KIND: usize = 10;
const NODES_PER_PINNED_JOB: usize = 10;
/// The steps of churn over which the writer's time is measured.
const STEPS: u64 = 300;
/// How often an agent reports.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);
/// The longest wait for the service to call every agent silent, which it does after 30 s.
const SILENCE_DEADLINE: Duration = Duration::from_secs(300);

/// What is measured at one size.
struct Figures {
    costs: Costs,
    /// The state of the cluster once the costs are measured.
    allocated_percent: usize,
    waiting_jobs: usize,
    return_time: Duration,
    memory_bytes: usize,
    read_latencies: Vec<Duration>,
    peak_memory_bytes: usize,
}

pub async fn run(small: usize, large: usize) {
    assert!(small.min(large) >= MIN_NODES, "a mixed cluster needs at least {MIN_NODES} nodes");
    let mut figures = [measure(small).await, measure(large).await];
    print_costs([small, large], &mut figures);
    print_totals([small, large], &mut figures);
}

async fn measure(node_count: usize) -> Figures {
    let folder = data_folder();
    let service = Service::start(None, folder.path());
    eprintln!("{node_count} nodes: filling the cluster");
    add_nodes(&service, node_count).await;
    add_jobs(&service, node_count).await;

    eprintln!("{node_count} nodes: measuring the writer's time");
    let costs = measure_costs(&service, node_count).await;
    let metrics = Metrics::of(&service).await;
    assert_eq!(metrics.silent_nodes(), 0, "the service is too slow to take every agent's reports");

    eprintln!("{node_count} nodes: letting all agents fall silent, and return");
    let return_time = measure_return(&service, node_count).await;
    let memory_bytes = service.resident_bytes();

    eprintln!("{node_count} nodes: measuring reads");
    let paths = paths_to_read(&service, node_count).await;
    let read_latencies = reads::latencies(&service, node_count, &paths).await;
    Figures {
        costs,
        allocated_percent: 100 * metrics.allocated_gpus() / (node_count * GPUS_PER_NODE),
        waiting_jobs: metrics.waiting_jobs(),
        return_time,
        memory_bytes,
        read_latencies,
        peak_memory_bytes: service.peak_resident_bytes(),
    }
}

async fn add_nodes(service: &Service, node_count: usize) {
    let mut connection = service.connect().await;
    connection.call("PUT /v1/domains", &nodes::domains(node_count)).await;
    connection.call("PUT /v1/queues", &requests::queues(node_count)).await;
    let add = async |connection: &mut Connection, number| {
        Node(number).register(connection).await;
        Node(number).label(connection).await;
    };
    service.in_parallel(node_count, add).await;
}

async fn add_jobs(service: &Service, node_count: usize) {
    let fill = async |connection: &mut Connection, number| {
        connection.call_allowing(&[409], SUBMIT, &requests::filler(number)).await;
    };
    service.in_parallel(requests::filler_count(node_count), fill).await;

    let pin = async |connection: &mut Connection, number| {
        connection.call(SUBMIT, &requests::pinned(Node(number * NODES_PER_PINNED_JOB))).await;
    };
    service.in_parallel(node_count / NODES_PER_PINNED_JOB, pin).await;

    let wait = async |connection: &mut Connection, number| {
        connection.call(SUBMIT, &requests::waiting(number)).await;
    };
    service.in_parallel(WAITING_PER_KIND * KINDS, wait).await;
}

/// All agents report between the steps, and not during them, so that each cost is of one operation.
async fn measure_costs(service: &Service, node_count: usize) -> Costs {
    let heartbeat = async |connection: &mut Connection, number| {
        Node(number).heartbeat(connection).await;
    };
    let mut costs = Costs::new();
    let mut steps = 0;
    while steps < STEPS {
        service.in_parallel(node_count, heartbeat).await;
        let start = Instant::now();
        let mut churn = Churn::new(service, node_count, steps).await;
        while steps < STEPS && start.elapsed() < HEARTBEAT_INTERVAL {
            churn.step().await;
            steps += 1;
        }
        for (operation, times) in churn.costs {
            costs.entry(operation).or_default().extend(times);
        }
    }
    costs
}

/// Waits until every agent is silent. Returns how long all of them then take to register and report.
async fn measure_return(service: &Service, node_count: usize) -> Duration {
    let silence_start = Instant::now();
    while Metrics::of(service).await.silent_nodes() < node_count {
        assert!(silence_start.elapsed() < SILENCE_DEADLINE, "some agents never fell silent");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    let come_back = async |connection: &mut Connection, number| {
        Node(number).enlist(connection).await;
        Node(number).heartbeat(connection).await;
    };
    let start = Instant::now();
    service.in_parallel(node_count, come_back).await;
    start.elapsed()
}

/// The paths of a page of waiting jobs, and of as many nodes.
async fn paths_to_read(service: &Service, node_count: usize) -> Vec<String> {
    let mut connection = service.connect().await;
    let reply = connection.call("GET /v1/allocations?waiting=true&limit=1000", "").await;
    let mut random = fastrand::Rng::with_seed(1);
    let mut paths = Vec::new();
    for job in reply.json::<AllocationPage>().items {
        paths.push(format!("/v1/allocations/{}", job.id));
        paths.push(Node(random.usize(..node_count)).path());
    }
    paths
}

/// The text of `/metrics`.
struct Metrics(String);

impl Metrics {
    async fn of(service: &Service) -> Self {
        let reply = service.connect().await.call("GET /metrics", "").await;
        Self(String::from_utf8(reply.body).unwrap())
    }

    fn silent_nodes(&self) -> usize {
        self.sum(r#"tightknit_nodes{state="silent"}"#)
    }

    fn allocated_gpus(&self) -> usize {
        self.sum(r#"tightknit_gpus{state="allocated"}"#)
    }

    fn waiting_jobs(&self) -> usize {
        self.sum("tightknit_queue_waiting_allocations{")
    }

    /// The sum of the gauges whose lines start with `prefix`.
    fn sum(&self, prefix: &str) -> usize {
        let lines = self.0.lines().filter(|line| line.starts_with(prefix));
        let values = lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap());
        values.reduce(usize::saturating_add).unwrap_or_else(|| panic!("there is no {prefix}"))
    }
}

fn print_costs([small, large]: [usize; 2], [at_small, at_large]: &mut [Figures; 2]) {
    println!(
        "| The writer's time | {small} nodes | {large} nodes | Ratio | Slowest 1 %, {large} nodes |"
    );
    println!("|---|---|---|---|---|");
    for (operation, times) in &mut at_large.costs {
        let small_ms = mean_ms(&at_small.costs[operation]);
        let large_ms = mean_ms(times);
        println!(
            "| {} | {small_ms:.2} ms | {large_ms:.2} ms | {:.1} | {:.1} ms |",
            operation.label(),
            large_ms / small_ms,
            milliseconds(percentile(times, 99)),
        );
    }
    println!();
}

fn print_totals([small, large]: [usize; 2], figures: &mut [Figures; 2]) {
    println!("| The whole service | {small} nodes | {large} nodes |\n|---|---|---|");
    let mut print_row = |label: &str, cell: fn(&mut Figures) -> String| {
        let [at_small, at_large] = figures.each_mut().map(cell);
        println!("| {label} | {at_small} | {at_large} |");
    };
    print_row("GPUs allocated", |at| format!("{} %", at.allocated_percent));
    print_row("Jobs waiting", |at| at.waiting_jobs.to_string());
    print_row("A read, p50", |at| read_latency(at, 50));
    print_row("A read, p99", |at| read_latency(at, 99));
    print_row("All agents return", |at| format!("{:.1} s", at.return_time.as_secs_f64()));
    print_row("Memory", |at| format!("{} MB", at.memory_bytes / 1_000_000));
    print_row("Peak memory, with a backup", |at| {
        format!("{} MB", at.peak_memory_bytes / 1_000_000)
    });
    println!();
}

fn read_latency(figures: &mut Figures, hundredths: usize) -> String {
    format!("{:.1} ms", milliseconds(percentile(&mut figures.read_latencies, hundredths)))
}

fn mean_ms(times: &[Duration]) -> f64 {
    milliseconds(times.iter().sum()) / times.len() as f64
}

fn milliseconds(time: Duration) -> f64 {
    1e3 * time.as_secs_f64()
}
