//! How long a small read takes while the mixed cluster is busy.

use std::time::Duration;

use tokio::time::{Instant, interval, sleep, sleep_until};

use super::HEARTBEAT_INTERVAL;
use super::churn::Churn;
use super::nodes::Node;
use crate::harness::{Connection, Service};

/// The length of the measurement, in reports of each agent.
const HEARTBEATS: u32 = 2;
const READ_INTERVAL: Duration = Duration::from_millis(10);
const CHURN_PAUSE: Duration = Duration::from_millis(50);
const LONG_READ_PAUSE: Duration = Duration::from_millis(500);
/// These follow one backup, in turn.
const LONG_READS: [&str; 5] = [
    "GET /metrics",
    "GET /v1/allocations?waiting=true&limit=1000",
    "GET /v1/allocations?waiting=false&limit=1000",
    "GET /v1/nodes?limit=1000",
    "GET /v1/overview",
];

/// The latencies of reads of `paths`, while agents report, jobs and nodes come and go, and another
/// caller takes a backup and long lists.
pub async fn latencies(service: &Service, node_count: usize, paths: &[String]) -> Vec<Duration> {
    let end = Instant::now() + HEARTBEATS * HEARTBEAT_INTERVAL;
    let (latencies, ..) = tokio::join!(
        read_steadily(service, paths, end),
        report_steadily(service, node_count),
        churn(service, node_count, end),
        read_long_lists(service, end),
    );
    latencies
}

/// A latency counts from when the read was due, so a stall also shows in the reads that it delays.
async fn read_steadily(service: &Service, paths: &[String], end: Instant) -> Vec<Duration> {
    let mut connection = service.connect().await;
    let mut random = fastrand::Rng::with_seed(1);
    let mut schedule = interval(READ_INTERVAL);
    let mut latencies = Vec::new();
    loop {
        let due = schedule.tick().await;
        if due >= end {
            return latencies;
        }
        let path = &paths[random.usize(..paths.len())];
        // The node may just have left.
        connection.call_allowing(&[404], &format!("GET {path}"), "").await;
        latencies.push(due.elapsed());
    }
}

async fn report_steadily(service: &Service, node_count: usize) {
    let start = Instant::now();
    let spacing = HEARTBEAT_INTERVAL / node_count as u32;
    let report = async move |connection: &mut Connection, number| {
        sleep_until(start + spacing * number as u32).await;
        Node(number % node_count).heartbeat(connection).await;
    };
    service.in_parallel(HEARTBEATS as usize * node_count, report).await;
}

async fn churn(service: &Service, node_count: usize, end: Instant) {
    let mut churn = Churn::new(service, node_count, u64::MAX).await;
    while Instant::now() < end {
        churn.step().await;
        sleep(CHURN_PAUSE).await;
    }
}

async fn read_long_lists(service: &Service, end: Instant) {
    let mut connection = service.connect().await;
    connection.download("GET /v1/backup").await;
    for route in LONG_READS.iter().cycle().take_while(|_| Instant::now() < end) {
        connection.download(route).await;
        sleep(LONG_READ_PAUSE).await;
    }
}
