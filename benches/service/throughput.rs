//! The service's throughput on identical nodes.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Instant;

use tightknit_topology::Topology;

use crate::harness::{Connection, Service, data_folder, gpu_uuid, percentile};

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

pub async fn run(etcd: Option<&str>, with_soak: bool) {
    let folder = data_folder();
    let service = Service::start(etcd, folder.path());
    time(&service, Load::Register, NODES).await;
    time(&service, Load::Allocate, STANDING_JOBS).await;

    let allocations = if etcd.is_some() { 5000 } else { 25_000 };
    let mut health = Vec::new();
    let mut durable = Vec::new();
    for _ in 0..ROUNDS {
        health.push(time(&service, Load::Health, 100_000).await);
        durable.push(time(&service, Load::AllocateAndRelease, allocations).await);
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

    if with_soak {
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
        let rate = time(service, Load::AllocateAndRelease, SOAK_STEP).await.requests_per_second;
        let allocations = step * SOAK_STEP;
        let store_bytes = folder.join("tightknit.redb").metadata().map_or(0, |file| file.size());
        let store_mb = store_bytes / 1_000_000;
        let memory_mb = service.resident_bytes() / 1_000_000;
        println!("| {allocations} | {rate:.0} | {memory_mb} MB | {store_mb} MB |");
    }
    println!();
}

/// Does `count` pieces of work.
async fn time(service: &Service, load: Load, count: usize) -> Timing {
    let start = Instant::now();
    let each =
        async move |connection: &mut Connection, number| work(connection, load, number).await;
    let mut latencies = service.in_parallel(count, each).await;
    Timing {
        requests_per_second: latencies.len() as f64 / start.elapsed().as_secs_f64(),
        p50_seconds: percentile(&mut latencies, 50).as_secs_f64(),
        p99_seconds: percentile(&mut latencies, 99).as_secs_f64(),
    }
}

async fn work(connection: &mut Connection, load: Load, number: usize) {
    match load {
        Load::Health => {
            connection.call("GET /healthz", "").await;
        }
        Load::Register => {
            connection.call(&format!("PUT /v1/nodes/n{number}"), &mesh_json(number)).await;
        }
        Load::Allocate => {
            allocate(connection, number).await;
        }
        Load::AllocateAndRelease => {
            let location = allocate(connection, number).await;
            connection.call(&format!("DELETE {location}"), "").await;
        }
    }
}

/// Returns the allocation's path.
async fn allocate(connection: &mut Connection, number: usize) -> String {
    let body = format!(r#"{{"gpus": {}}}"#, SIZES[number % SIZES.len()]);
    connection.call("POST /v1/allocations", &body).await.location
}

/// The simulated mesh, with UUIDs that no other node has.
fn mesh_json(node: usize) -> String {
    let mut mesh = serde_json::to_value(Topology::simulated_mesh()).unwrap();
    for gpu in 0..8 {
        mesh["gpus"][gpu]["uuid"] = gpu_uuid(node, gpu).into();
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
