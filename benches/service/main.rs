//! Loads the real service over loopback. `docs/benchmarks.md` has the method.
//!
//! With an `etcd://` URL as its argument, that is the store. With `soak`, it goes on to a million allocations.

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
/// They fill 90 % of the GPUs.
const STANDING_JOBS: usize = 40_000;
const SIZES: [usize; 4] = [1, 2, 2, 4];
const ROUNDS: usize = 5;
const SOAK_STEP: usize = 200_000;

#[derive(Clone, Copy)]
enum Load {
    Health,
    Register,
    Allocate,
    AllocateAndRelease,
}

struct Service {
    process: Child,
    address: String,
    /// Numbers the nodes, and the keys of the allocations.
    next: Arc<AtomicUsize>,
}

struct Connection {
    stream: BufReader<TcpStream>,
    latencies: Vec<Duration>,
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let etcd = std::env::args().find(|argument| argument.starts_with("etcd://"));
    let service = Service::start(etcd.as_deref(), folder.path());
    service.run(Load::Register, NODES).await;
    service.run(Load::Allocate, STANDING_JOBS).await;

    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let count = if etcd.is_some() { 5000 } else { 25_000 };
        rounds.push([
            service.run(Load::Health, 100_000).await,
            service.run(Load::AllocateAndRelease, count).await,
        ]);
    }
    println!("| Store | Load | Requests a second | p50 | p99 |\n|---|---|---|---|---|");
    let store = if etcd.is_some() { "etcd" } else { "redb" };
    let column =
        |load: usize, figure: usize| median(rounds.iter().map(|round| round[load][figure]));
    for (load, name) in ["`/healthz`", "Allocate and release"].into_iter().enumerate() {
        println!(
            "| {store} | {name} | {:.0} | {:.1} ms | {:.1} ms |",
            column(load, 0),
            1e3 * column(load, 1),
            1e3 * column(load, 2)
        );
    }
    let ratio = median(rounds.iter().map(|[health, durable]| durable[0] / health[0]));
    println!(
        "\nThat is {ratio:.2} of `/healthz`. The disk syncs 4 KiB in {:.2} ms.\n",
        1e3 * sync_seconds(folder.path())
    );

    if std::env::args().any(|argument| argument == "soak") {
        println!("| Allocations | Requests a second | Memory | Store |\n|---|---|---|---|");
        for step in 1..=5 {
            let [rate, ..] = service.run(Load::AllocateAndRelease, SOAK_STEP).await;
            let stored =
                folder.path().join("tightknit.redb").metadata().map_or(0, |file| file.size());
            println!(
                "| {} | {rate:.0} | {} MB | {} MB |",
                step * SOAK_STEP,
                service.resident_bytes() / 1_000_000,
                stored / 1_000_000
            );
        }
    }
}

impl Service {
    fn start(etcd: Option<&str>, folder: &Path) -> Self {
        let address =
            std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut command = Command::new(env!("CARGO_BIN_EXE_tightknit"));
        command.args(["serve", "--listen", &address]).env_clear().stderr(Stdio::null());
        match etcd {
            Some(url) => command.args(["--store", url]),
            None => command.arg("--data-dir").arg(folder),
        };
        let mut service = Self { process: command.spawn().unwrap(), address, next: Arc::default() };
        while std::net::TcpStream::connect(&service.address).is_err() {
            assert!(service.process.try_wait().unwrap().is_none(), "the service did not start");
            std::thread::sleep(Duration::from_millis(10));
        }
        service
    }

    /// Requests a second, and the median and the 99th percentile of their seconds.
    async fn run(&self, load: Load, count: usize) -> [f64; 3] {
        let (start, end, mut callers) =
            (Instant::now(), self.next.load(Relaxed) + count, tokio::task::JoinSet::new());
        for _ in 0..CONNECTIONS {
            let (next, stream) =
                (Arc::clone(&self.next), TcpStream::connect(&self.address).await.unwrap());
            stream.set_nodelay(true).unwrap();
            callers.spawn(async move {
                let mut connection =
                    Connection { stream: BufReader::new(stream), latencies: Vec::new() };
                while let Ok(number) = next
                    .fetch_update(Relaxed, Relaxed, |number| (number < end).then_some(number + 1))
                {
                    connection.work(load, number).await;
                }
                connection.latencies
            });
        }
        let mut latencies = callers.join_all().await.concat();
        let rate = latencies.len() as f64 / start.elapsed().as_secs_f64();
        latencies.sort_unstable();
        [
            rate,
            latencies[latencies.len() / 2].as_secs_f64(),
            latencies[latencies.len() * 99 / 100].as_secs_f64(),
        ]
    }

    fn resident_bytes(&self) -> usize {
        let pages = std::fs::read_to_string(format!("/proc/{}/statm", self.process.id())).unwrap();
        4096 * pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap()
    }
}

impl Connection {
    async fn work(&mut self, load: Load, number: usize) {
        match load {
            Load::Health => drop(self.call("GET /healthz", number, "").await),
            Load::Register => {
                let mut mesh = serde_json::to_value(Topology::simulated_mesh()).unwrap();
                (0..8).for_each(|gpu| {
                    mesh["gpus"][gpu]["uuid"] =
                        format!("GPU-{number:08x}-0000-0000-0000-{gpu:012x}").into()
                });
                self.call(&format!("PUT /v1/nodes/n{number}"), number, &mesh.to_string()).await;
            }
            Load::Allocate | Load::AllocateAndRelease => {
                let body = format!(r#"{{"gpus": {}}}"#, SIZES[number % SIZES.len()]);
                let location = self.call("POST /v1/allocations", number, &body).await;
                if let Load::AllocateAndRelease = load {
                    self.call(&format!("DELETE {location}"), number, "").await;
                }
            }
        }
    }

    /// The reply must be a success. Gives its `Location`.
    async fn call(&mut self, route: &str, key: usize, body: &str) -> String {
        let request = format!(
            "{route} HTTP/1.1\r\nHost: localhost\r\nIdempotency-Key: {key}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let (start, mut head) = (Instant::now(), String::new());
        self.stream.write_all(request.as_bytes()).await.unwrap();
        while self.stream.read_line(&mut head).await.unwrap() > 2 {}
        assert!(head.starts_with("HTTP/1.1 20"), "{route}: {head}");
        let header = |name: &str| head.lines().find_map(|line| line.strip_prefix(name));
        self.stream
            .read_exact(&mut vec![
                0;
                header("content-length: ")
                    .map_or(0, |length| length.parse().unwrap())
            ])
            .await
            .unwrap();
        self.latencies.push(start.elapsed());
        header("location: ").unwrap_or_default().into()
    }
}

fn sync_seconds(folder: &Path) -> f64 {
    let mut file = tempfile::tempfile_in(folder).unwrap();
    median((0..500).map(|_| {
        let start = Instant::now();
        file.write_all(&[1; 4096]).and_then(|()| file.sync_data()).unwrap();
        start.elapsed().as_secs_f64()
    }))
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
