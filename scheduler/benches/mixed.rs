//! Times the scheduler's core on a mixed cluster under a mixed load, on one thread, with no store
//! or network. `docs/benchmarks.md` has the method.
//!
//! Pass `whole` for requests of whole GPUs only, without cores or memory.

#[path = "../tests/suite/support/mixed.rs"]
mod mixed;
#[path = "../tests/suite/support/racks.rs"]
mod racks;

use std::time::Duration;

use mixed::{MixedSite, Operation, Size};

const SMALL: Size =
    Size { nodes: 1250, kinds: 1000, users: 1000, pending: 10_000, has_parts: true };
const LARGE: Size = Size { nodes: 12_500, ..SMALL };
const TURNS: usize = 10;
const ROUNDS_PER_TURN: usize = 2000;

fn main() {
    let has_parts = !std::env::args().any(|argument| argument == "whole");
    let mut large = MixedSite::new(Size { has_parts, ..LARGE });
    let megabytes = resident_megabytes();
    let mut small = MixedSite::new(Size { has_parts, ..SMALL });

    // The two sites take turns, so that a change in the machine's load strikes both.
    for _ in 0..TURNS {
        for site in [&mut small, &mut large] {
            for _ in 0..ROUNDS_PER_TURN {
                site.run_round();
            }
        }
    }

    println!(
        "| Command | Mean, 1,250 nodes | Mean, 12,500 nodes | Ratio | p99, 12,500 | Longest, 12,500 | Steps, 12,500 |"
    );
    println!("|---|---|---|---|---|---|---|");
    for operation in Operation::ALL {
        let small = Costs::of(&small, operation);
        let large = Costs::of(&large, operation);
        println!(
            "| {} | {:.0} µs | {:.0} µs | {:.1} | {:.2} ms | {:.1} ms | {} |",
            name_of(operation),
            small.mean * 1e6,
            large.mean * 1e6,
            large.mean / small.mean,
            large.p99 * 1e3,
            large.longest * 1e3,
            large.mean_steps
        );
    }

    println!();
    println!("| Nodes | GPUs held | All agents return in |");
    println!("|---|---|---|");
    for (size, site) in [(SMALL, &mut small), (LARGE, &mut large)] {
        site.cluster.check().unwrap();
        let percent = 100.0 * site.utilisation();
        let seconds = site.silence_and_return().as_secs_f64();
        println!("| {} | {percent:.1} % | {seconds:.2} s |", size.nodes);
    }
    println!();
    println!("Memory at 12,500 nodes: {megabytes:.0} MB");
}

fn name_of(operation: Operation) -> &'static str {
    match operation {
        Operation::Submit => "Submit",
        Operation::Release => "Release",
        Operation::IdleReport => "Report GPUs idle, and serve the line",
        Operation::UnchangedReport => "Report nothing new",
        Operation::FaultReport => "Report a fault, or its end",
        Operation::Label => "Label or cordon",
        Operation::Join => "Join: register, label, report",
        Operation::Leave => "Leave",
        Operation::Tick => "A portion of a search for victims",
    }
}

/// Times are in seconds.
struct Costs {
    mean: f64,
    p99: f64,
    longest: f64,
    mean_steps: u64,
}

impl Costs {
    fn of(site: &MixedSite, operation: Operation) -> Self {
        let samples = site.samples.iter().filter(|sample| sample.operation == operation);
        let mut times: Vec<Duration> = samples.clone().map(|sample| sample.time).collect();
        times.sort_unstable();
        let count = times.len();
        Self {
            mean: times.iter().sum::<Duration>().as_secs_f64() / count as f64,
            p99: times[count * 99 / 100].as_secs_f64(),
            longest: times[count - 1].as_secs_f64(),
            mean_steps: samples.map(|sample| sample.steps).sum::<u64>() / count as u64,
        }
    }
}

fn resident_megabytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0 / 1e6
}
