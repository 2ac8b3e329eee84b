//! Times the solver beside NVIDIA's go-gpuallocator. `docs/benchmarks.md` explains the columns.

use std::hint::black_box;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tightknit_scheduler::{GpuSet, Request, Solver};
use tightknit_topology::{LinkType, Topology};

const MIN_TIME: Duration = Duration::from_millis(5);
const COLD_RUNS: usize = 5;
const COLD_FLAG: &str = "--one-cold-call";
/// A warm call of the peer that takes longer than this is not timed again in a new process: it
/// drowns the start-up, so its warm time stands for its cold one.
const SLOW_CALL_NANOS: f64 = 1e7;

/// What a timed program reads on standard input: one placement for each free set.
#[derive(Serialize, Deserialize)]
struct Question {
    links: Vec<Vec<String>>,
    gpus: usize,
    free: Vec<GpuSet>,
    /// Each placement is repeated until it has taken this long.
    min_nanos: u128,
}

/// What a timed program writes for each free set.
#[derive(Serialize, Deserialize)]
struct Answer {
    nanos: f64,
    gpus: GpuSet,
}

fn main() {
    if std::env::args().any(|argument| argument == COLD_FLAG) {
        answer_one_cold_call();
        return;
    }
    let peer = build_peer();
    println!(
        "| Machine | GPUs asked | NVIDIA | Loaded | Loaded, new question | First call \
         | First call, new process | Cheaper set |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for (name, topology) in [
        ("8, cube mesh", meshes(8)),
        ("8, NVLink pairs", pairs(8)),
        ("16, two meshes", meshes(16)),
        ("16, NVLink pairs", pairs(16)),
    ] {
        for gpus in [2, 4] {
            println!("| {name} | {gpus} | {} |", compare(&peer, &topology, gpus).join(" | "));
        }
    }
}

/// Cube meshes of 8 GPUs, each on a socket of its own.
fn meshes(count: usize) -> Topology {
    let mesh = Topology::simulated_mesh();
    let link = |a, b| match mesh.link(a % 8, b % 8) {
        Some(link) if a / 8 == b / 8 => link.kind(),
        _ => LinkType::CrossSocket,
    };
    Topology::from_links(count, link).unwrap()
}

/// NV4 pairs, in fours under PCIe switches, on two sockets.
fn pairs(count: usize) -> Topology {
    let levels = [(2, "NV4"), (4, "PXB"), (count / 2, "NODE"), (count, "SYS")];
    let link = |a, b| {
        let (_, label) = levels.iter().find(|(size, _)| a / size == b / size).unwrap();
        label.parse().unwrap()
    };
    Topology::from_links(count, link).unwrap()
}

/// Seeded random free sets, equally many for each number of free GPUs that leaves a choice.
fn free_sets(count: usize, gpus: usize) -> Vec<GpuSet> {
    let mut rng = fastrand::Rng::with_seed(7450);
    let sets_per_size = if count <= 8 { 8 } else { 2 };
    let mut sets = Vec::new();
    for size in gpus + 1..=count {
        for _ in 0..sets_per_size {
            sets.push(GpuSet::from_indices(rng.choose_multiple(0..count, size)).unwrap());
        }
    }
    sets
}

/// The cells of one row. Each list of times has the nanoseconds for each free set.
fn compare(peer: &Path, topology: &Topology, gpus: usize) -> Vec<String> {
    let free = free_sets(topology.gpu_count(), gpus);
    let requests: Vec<Request> = free.iter().map(|&free| Request::new(gpus, free)).collect();
    let their_answers = ask(&mut Command::new(peer), &question(topology, gpus, &free, MIN_TIME));
    let their_warm: Vec<f64> = their_answers.iter().map(|answer| answer.nanos).collect();

    let solver = Solver::new(topology);
    let cheaper = count_cheaper_sets(&solver, &requests, &their_answers);
    let loaded = time_each(&requests, |request| time(|| solver.place(black_box(request))));
    let first =
        time_each(&requests, |request| time(|| Solver::new(black_box(topology)).place(request)));
    let new_question = time_each(&requests, |request| time_new_question(topology, request));

    let mut this_program = Command::new(std::env::current_exe().unwrap());
    this_program.arg(COLD_FLAG);
    let our_cold = time_each(&requests, |request| time_cold(&mut this_program, topology, request));
    let mut their_cold = Vec::new();
    for (request, &warm) in requests.iter().zip(&their_warm) {
        if warm > SLOW_CALL_NANOS {
            their_cold.push(warm);
        } else {
            their_cold.push(time_cold(&mut Command::new(peer), topology, request));
        }
    }

    vec![
        duration(mean(&their_warm)),
        speedup(&their_warm, &loaded),
        speedup(&their_warm, &new_question),
        speedup(&their_warm, &first),
        speedup(&their_cold, &our_cold),
        format!("{cheaper} of {}", free.len()),
    ]
}

fn question(topology: &Topology, gpus: usize, free: &[GpuSet], min_time: Duration) -> Question {
    let mut document = serde_json::to_value(topology).unwrap();
    let links = serde_json::from_value(document["links"].take()).unwrap();
    Question { links, gpus, free: free.to_vec(), min_nanos: min_time.as_nanos() }
}

/// Checks that our set is never costlier than the peer's, and counts how often it is cheaper.
fn count_cheaper_sets(solver: &Solver, requests: &[Request], their_answers: &[Answer]) -> usize {
    let mut cheaper = 0;
    for (request, answer) in requests.iter().zip(their_answers) {
        assert_eq!((answer.gpus & request.free).len(), request.gpus);
        let their_cost = solver.cost(answer.gpus);
        let ours = solver.place(request).unwrap();
        assert!(ours.optimal);
        assert!(ours.cost <= their_cost);
        if ours.cost < their_cost {
            cheaper += 1;
        }
    }
    cheaper
}

fn time_each(requests: &[Request], time_one: impl FnMut(&Request) -> f64) -> Vec<f64> {
    requests.iter().map(time_one).collect()
}

/// The nanoseconds of one call. The batch doubles until it fills `MIN_TIME`, as the peer's does.
fn time<T>(call: impl Fn() -> T) -> f64 {
    let mut calls = 1u32;
    loop {
        let start = Instant::now();
        for _ in 0..calls {
            black_box(call());
        }
        let spent = start.elapsed();
        if spent >= MIN_TIME {
            return spent.as_nanos() as f64 / f64::from(calls);
        }
        calls *= 2;
    }
}

/// The time on solvers that have placed only a one-GPU job, and so lack this answer.
fn time_new_question(topology: &Topology, request: &Request) -> f64 {
    let solvers: Vec<Solver> = (0..200).map(|_| Solver::new(topology)).collect();
    for solver in &solvers {
        assert!(solver.place(&Request::new(1, solver.gpus())).is_ok());
    }
    let start = Instant::now();
    for solver in &solvers {
        assert!(black_box(solver.place(request)).is_ok());
    }
    start.elapsed().as_nanos() as f64 / solvers.len() as f64
}

/// The median time of the first call in a new process of `program`.
fn time_cold(program: &mut Command, topology: &Topology, request: &Request) -> f64 {
    let question = question(topology, request.gpus, &[request.free], Duration::ZERO);
    let mut times = Vec::new();
    for _ in 0..COLD_RUNS {
        times.push(ask(program, &question)[0].nanos);
    }
    median(times)
}

/// Our side of [`time_cold`], in the new process.
fn answer_one_cold_call() {
    let question: Question = serde_json::from_reader(std::io::stdin().lock()).unwrap();
    let links = &question.links;
    let topology = Topology::from_links(links.len(), |a, b| links[a][b].parse().unwrap()).unwrap();
    let start = Instant::now();
    let request = Request::new(question.gpus, question.free[0]);
    let gpus = Solver::new(&topology).place(&request).unwrap().gpus;
    let answer = Answer { nanos: start.elapsed().as_nanos() as f64, gpus };
    println!("{}", serde_json::to_string(&[answer]).unwrap());
}

fn build_peer() -> PathBuf {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("gpuallocator-peer");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/solver/peer");
    let mut build = Command::new("go");
    build.args(["build", "-o"]).arg(&program).current_dir(source).env("CGO_CFLAGS", "-O2 -w");
    assert!(build.status().expect("the peer needs Go on PATH").success());
    program
}

fn ask(program: &mut Command, question: &Question) -> Vec<Answer> {
    let mut child = program.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let input = serde_json::to_vec(question).unwrap();
    child.stdin.take().unwrap().write_all(&input).unwrap();
    let output = child.wait_with_output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Our mean time; how many times faster that is; and the same ratio in the least favourable case.
fn speedup(theirs: &[f64], ours: &[f64]) -> String {
    let ratios = theirs.iter().zip(ours).map(|(theirs, ours)| theirs / ours);
    let worst = rounded(ratios.fold(f64::MAX, f64::min));
    let overall = rounded(mean(theirs) / mean(ours));
    format!("{}, **{overall}×** ({worst}×)", duration(mean(ours)))
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn duration(nanos: f64) -> String {
    match nanos {
        ..1e3 => format!("{} ns", rounded(nanos)),
        ..1e6 => format!("{} µs", rounded(nanos / 1e3)),
        _ => format!("{} ms", rounded(nanos / 1e6)),
    }
}

/// Rounds to two significant digits.
fn rounded(value: f64) -> f64 {
    format!("{value:.1e}").parse().unwrap()
}
