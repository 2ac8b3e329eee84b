//! Times `tightknit place` on an 8-GPU paste, as a whole process, beside `tightknit --version`.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tightknit_topology::Topology;

const RUNS: usize = 1000;

fn main() {
    let mesh = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&mesh, Topology::simulated_mesh().to_table()).unwrap();
    // Cargo adds `--bench`; any other argument is a paste to time in place of the mesh.
    let own_file = std::env::args().skip(1).find(|argument| !argument.starts_with("--"));
    let file = own_file.unwrap_or_else(|| mesh.path().display().to_string());

    // The commands take turns, so that a change of load affects all alike.
    let mut version = Vec::new();
    let mut place_2 = Vec::new();
    let mut place_4 = Vec::new();
    for _ in 0..RUNS {
        version.push(time(&["--version"]));
        place_2.push(time(&["place", &file, "--gpus", "2"]));
        place_4.push(time(&["place", &file, "--gpus", "4"]));
    }

    let baseline = median(version);
    println!("--version: {baseline:.2?}");
    for (gpus, times) in [(2, place_2), (4, place_4)] {
        let time = median(times);
        let ratio = time.div_duration_f64(baseline);
        println!("place --gpus {gpus}: {time:.2?}, {ratio:.2} times as long");
    }
}

fn time(arguments: &[&str]) -> Duration {
    let start = Instant::now();
    let status = Command::new(env!("CARGO_BIN_EXE_tightknit"))
        .args(arguments)
        .stdout(Stdio::null())
        .status();
    assert!(status.unwrap().success());
    start.elapsed()
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}
