//! Loads the real service over loopback. `docs/benchmarks.md` has the method.
//!
//! An `etcd://` URL as an argument names the store. The argument `soak` adds a run of a million
//! allocations.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tightknit_topology::Topology;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

const CONNECTIONS: usize = 64;
const NODES: usize = 12_500;
/// The jobs that stay allocated throughout. They fill 90 % of the GPUs.
const STANDING_JOBS: usize = 40_000;
/// The jobs take these numbers of GPUs in turn.
const SIZES: [usize; 4] = [1, 2, 2, 4];
const ROUNDS: usize = 5;
const SOAK_STEP: usize = 200_000;
const SOAK_STEPS: usize = 5;

/// What a connection does for each piece of work.
#[derive(Clone, Copy)]
enum Load {
    Health,
    Register,
    Allocate,
    AllocateAndRelease,
}

/// The result of one run of a load.
struct Timing {
    requests_per_second: f64,
    p50_seconds: f64,
    p99_seconds: f64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let etcd = std::env::args().find(|argument| argument.starts_with("etcd://"));
    let service = Service::start(etcd.as_deref(), folder.path());
    service.run(Load::Register, NODES).await;
    service.run(Load::Allocate, STANDING_JOBS).await;

    let allocations = if etcd.is_some() { 5000 } else { 25_000 };
    let mut health = Vec::new();
    let mut durable = Vec::new();
    for _ in 0..ROUNDS {
        health.push(service.run(Load::Health, 100_000).await);
        durable.push(service.run(Load::AllocateAndRelease, allocations).await);
    }

    let store = if etcd.is_some() { "etcd" } else { "redb" };
    println!("| Store | Load | Requests a second | p50 | p99 |\n|---|---|---|---|---|");
    print_row(store, "`/healthz`", &health);
    print_row(store, "Allocate and release", &durable);
    let ratios = durable
        .iter()
        .zip(&health)
        .map(|(durable, health)| durable.requests_per_second / health.requests_per_second);
    let ratio = median(ratios);
    let sync_ms = 1e3 * sync_seconds(folder.path());
    println!("\nThat is {ratio:.2} of `/healthz`. The disk syncs 4 KiB in {sync_ms:.2} ms.\n");

    if std::env::args().any(|argument| argument == "soak") {
        soak(&service, folder.path()).await;
    }
}

/// Prints the medians over the rounds.
fn print_row(store: &str, load: &str, rounds: &[Timing]) {
    let rate = median(rounds.iter().map(|round| round.requests_per_second));
    let p50_ms = 1e3 * median(rounds.iter().map(|round| round.p50_seconds));
    let p99_ms = 1e3 * median(rounds.iter().map(|round| round.p99_seconds));
    println!("| {store} | {load} | {rate:.0} | {p50_ms:.1} ms | {p99_ms:.1} ms |");
}

/// Shows whether the rate, the memory and the store's size stay level over many allocations.
async fn soak(service: &Service, folder: &Path) {
    println!("| Allocations | Requests a second | Memory | Store |\n|---|---|---|---|");
    for step in 1..=SOAK_STEPS {
        let rate = service.run(Load::AllocateAndRelease, SOAK_STEP).await.requests_per_second;
        let allocations = step * SOAK_STEP;
        let store_bytes = folder.join("tightknit.redb").metadata().map_or(0, |file| file.size());
        let store_mb = store_bytes / 1_000_000;
        let memory_mb = service.resident_bytes() / 1_000_000;
        println!("| {allocations} | {rate:.0} | {memory_mb} MB | {store_mb} MB |");
    }
}

/// A running `tightknit serve`.
struct Service {
    process: Child,
    address: String,
    /// The number of the next piece of work. It names a node, or is an allocation's key.
    next_number: Arc<AtomicUsize>,
}

impl Service {
    fn start(etcd: Option<&str>, folder: &Path) -> Self {
        let address = free_address();
        let mut command = Command::new(env!("CARGO_BIN_EXE_tightknit"));
        command.args(["serve", "--listen", &address]).env_clear().stderr(Stdio::null());
        match etcd {
            Some(url) => command.args(["--store", url]),
            None => command.arg("--data-dir").arg(folder),
        };
        let process = command.spawn().unwrap();
        let mut service = Self { process, address, next_number: Arc::default() };
        while std::net::TcpStream::connect(&service.address).is_err() {
            assert!(service.process.try_wait().unwrap().is_none(), "the service did not start");
            std::thread::sleep(Duration::from_millis(10));
        }
        service
    }

    /// Does `count` pieces of work, which all connections take from one counter.
    async fn run(&self, load: Load, count: usize) -> Timing {
        let start = Instant::now();
        let end = self.next_number.load(Relaxed) + count;
        let mut callers = tokio::task::JoinSet::new();
        for _ in 0..CONNECTIONS {
            let next_number = Arc::clone(&self.next_number);
            let mut connection = Connection::open(&self.address).await;
            callers.spawn(async move {
                while let Some(number) = take_number(&next_number, end) {
                    connection.work(load, number).await;
                }
                connection.latencies
            });
        }
        let mut latencies = callers.join_all().await.concat();
        let requests_per_second = latencies.len() as f64 / start.elapsed().as_secs_f64();
        latencies.sort_unstable();
        Timing {
            requests_per_second,
            p50_seconds: latencies[latencies.len() / 2].as_secs_f64(),
            p99_seconds: latencies[latencies.len() * 99 / 100].as_secs_f64(),
        }
    }

    fn resident_bytes(&self) -> usize {
        let statm = std::fs::read_to_string(format!("/proc/{}/statm", self.process.id())).unwrap();
        let resident_pages: usize = statm.split(' ').nth(1).unwrap().parse().unwrap();
        4096 * resident_pages
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if self.process.kill().is_ok() {
            let _ = self.process.wait();
        }
    }
}

fn free_address() -> String {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap().to_string()
}

/// Takes the counter's next number, unless the counter has reached `end`.
fn take_number(counter: &AtomicUsize, end: usize) -> Option<usize> {
    counter.fetch_update(Relaxed, Relaxed, |number| (number < end).then_some(number + 1)).ok()
}

/// An HTTP connection with one request in flight at a time.
struct Connection {
    stream: BufReader<TcpStream>,
    latencies: Vec<Duration>,
}

impl Connection {
    async fn open(address: &str) -> Self {
        let stream = TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self { stream: BufReader::new(stream), latencies: Vec::new() }
    }

    async fn work(&mut self, load: Load, number: usize) {
        match load {
            Load::Health => {
                self.call("GET /healthz", number, "").await;
            }
            Load::Register => {
                self.call(&format!("PUT /v1/nodes/n{number}"), number, &mesh_json(number)).await;
            }
            Load::Allocate => {
                self.allocate(number).await;
            }
            Load::AllocateAndRelease => {
                let location = self.allocate(number).await;
                self.call(&format!("DELETE {location}"), number, "").await;
            }
        }
    }

    /// Returns the allocation's path.
    async fn allocate(&mut self, number: usize) -> String {
        let body = format!(r#"{{"gpus": {}}}"#, SIZES[number % SIZES.len()]);
        self.call("POST /v1/allocations", number, &body).await
    }

    /// Times one request, which must succeed. Returns the reply's `Location`.
    async fn call(&mut self, route: &str, key: usize, body: &str) -> String {
        let request = format!(
            "{route} HTTP/1.1\r\nHost: localhost\r\nIdempotency-Key: {key}\r\n\
             Content-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let start = Instant::now();
        self.stream.write_all(request.as_bytes()).await.unwrap();

        // The head ends with an empty line.
        let mut head = String::new();
        while self.stream.read_line(&mut head).await.unwrap() > "\r\n".len() {}
        assert!(head.starts_with("HTTP/1.1 20"), "{route}: {head}");
        let header = |name: &str| head.lines().find_map(|line| line.strip_prefix(name));
        let length = header("content-length: ").map_or(0, |length| length.parse().unwrap());
        self.stream.read_exact(&mut vec![0; length]).await.unwrap();

        self.latencies.push(start.elapsed());
        header("location: ").unwrap_or_default().into()
    }
}

/// The simulated mesh, with UUIDs that no other node has.
fn mesh_json(node: usize) -> String {
    let mut mesh = serde_json::to_value(Topology::simulated_mesh()).unwrap();
    for gpu in 0..8 {
        mesh["gpus"][gpu]["uuid"] = format!("GPU-{node:08x}-0000-0000-0000-{gpu:012x}").into();
    }
    mesh.to_string()
}

/// The median time that the folder's disk takes to write and sync 4 KiB.
fn sync_seconds(folder: &Path) -> f64 {
    let mut file = tempfile::tempfile_in(folder).unwrap();
    let mut times = Vec::new();
    for _ in 0..500 {
        let start = Instant::now();
        file.write_all(&[1; 4096]).unwrap();
        file.sync_data().unwrap();
        times.push(start.elapsed().as_secs_f64());
    }
    median(times)
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
