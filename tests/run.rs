//! `tightknit run`, with shells for ranks.

mod support;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use support::fakes::{Fakes, NVML};
use support::*;
use tempfile::TempDir;
use tightknit_topology::Topology;

/// A simulated machine whose locks no other test shares, and a folder for its ranks' notes.
struct Machine(TempDir);

impl Machine {
    /// The first socket has this test's first processor alone.
    fn new() -> Self {
        let machine = Self(TempDir::new().unwrap());
        let mut mesh = serde_json::to_value(Topology::simulated_mesh()).unwrap();
        for gpu in 0..8 {
            let own_mark = fastrand::u32(2000..60_000);
            mesh["gpus"][gpu]["cpu_affinity"] =
                if gpu < 4 { format!("{},{own_mark}", first_cpu()) } else { own_mark.to_string() }
                    .into();
        }
        fs::write(machine.path("node.json"), mesh.to_string()).unwrap();
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, arguments: &str, script: &str) -> Command {
        let mut command = tightknit(&format!("run {arguments} --topology node.json -- sh -c"));
        command.args([script, env!("CARGO_BIN_EXE_tightknit")]).current_dir(self.0.path());
        command.env("PATH", std::env::var_os("PATH").unwrap());
        command
    }

    fn run(&self, arguments: &str, script: &str) -> Outcome {
        run(&mut self.command(arguments, script), "")
    }

    /// Starts ranks that run `script` and then linger with a child and a daemon. Returns the
    /// launcher, and the ids of all those processes.
    fn start(&self, arguments: &str, ranks: usize, script: &str) -> (Process, Vec<String>) {
        let name = fastrand::u64(..);
        let linger = format!(
            "{script}\nsleep 600 & child=$!; setsid sleep 600 & echo $$ $child $! >>{name}; \
             while :; do wait; sleep 0.1; done"
        );
        let process = Process::start(&mut self.command(arguments, &linger), "");
        let ids = || {
            Vec::from_iter(
                fs::read_to_string(self.path(&name.to_string()))
                    .unwrap_or_default()
                    .split_whitespace()
                    .map(String::from),
            )
        };
        eventually(|| ids().len() == 3 * ranks);
        (process, ids())
    }
}

fn allowed_cpus(status: &str) -> &str {
    status.split_once("Cpus_allowed_list:").unwrap().1.split_whitespace().next().unwrap()
}

fn first_cpu() -> String {
    allowed_cpus(&fs::read_to_string("/proc/self/status").unwrap())
        .split([',', '-'])
        .next()
        .unwrap()
        .into()
}

fn are_gone(processes: &[String]) -> bool {
    let stat = |process| fs::read_to_string(Path::new("/proc").join(process).join("stat"));
    processes.iter().all(|process| stat(process).map_or(true, |stat| stat.contains(") Z ")))
}

fn lines(text: &str) -> Vec<&str> {
    BTreeSet::from_iter(text.lines()).into_iter().collect()
}

#[test]
fn each_rank_gets_torchruns_variables_and_its_place_in_the_ring() {
    let machine = Machine::new();
    let shown = "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK \
                 $TIGHTKNIT_GPUS $CUDA_VISIBLE_DEVICES $MASTER_ADDR";
    let ring =
        tightknit_scheduler::Solver::new(&Topology::simulated_mesh()).ring("0-7".parse().unwrap());
    let expected = (0..8).map(|rank| {
        let gpus = Vec::from_iter(ring[rank / 4 * 4..][..4].iter().map(usize::to_string)).join(",");
        format!("[{rank}] {rank}/8 {}/4 {} {gpus} {gpus} 127.0.0.1", rank % 4, rank / 4)
    });
    assert_eq!(
        lines(&machine.run("--gpus 4 --containers 2", shown).succeeded()),
        Vec::from_iter(expected)
    );

    let outcome = machine.run(
        "--gpus 2 --containers 3",
        "\"$0\" rank | grep -c \"^{.rank.:$RANK,.size.:6,.*verified.:true\"",
    );
    assert!(outcome.stderr.contains("6 ranks on simulated GPU"), "{outcome:?}");
    outcome.succeeded();
}

#[test]
fn ranks_are_pinned_near_their_gpu_where_that_is_allowed() {
    let script = "echo $TIGHTKNIT_GPUS $(grep Cpus_allowed_list /proc/self/status)";
    let status = fs::read_to_string("/proc/self/status").unwrap();
    for line in Machine::new().run("--gpus 1 --containers 8", script).succeeded().lines() {
        let gpu: usize = line.split(' ').nth(1).unwrap().parse().unwrap();
        assert_eq!(
            allowed_cpus(line),
            if gpu < 4 { first_cpu() } else { allowed_cpus(&status).into() }
        );
    }
}

#[test]
fn output_keeps_its_stream_and_its_lines_and_input_goes_to_rank_0() {
    let script = "seq 20000; printf 'no end %s' \"$(cat)\" >&2";
    let outcome = run(&mut Machine::new().command("--gpus 2", script), "typed");
    assert_eq!(lines(&outcome.stderr)[..2], ["[0] no end typed", "[1] no end "]);
    for prefix in ["[0] ", "[1] "] {
        let numbers = outcome
            .stdout
            .lines()
            .filter_map(|line| line.strip_prefix(prefix)?.parse::<u32>().ok());
        assert!(numbers.eq(1..=20_000));
    }
}

#[test]
fn one_failure_stops_all_and_gives_its_code() {
    let machine = Machine::new();
    let script = "trap '' TERM; [ $RANK != 1 ] || trap 'exit 7' USR1; \
                  [ $RANK = 1 ] || trap 'echo passed on' USR1";
    let (job, processes) = machine.start("--gpus 3 --grace-seconds 1", 3, script);
    job.signal(Signal::SIGUSR1);
    let outcome = job.finish().failed(7, "rank 1 on GPU");
    assert_eq!(lines(&outcome.stdout), ["[0] passed on", "[2] passed on"]);
    assert!(are_gone(&processes));
    machine
        .run("--gpus 8", "[ $RANK != 5 ] || kill -SEGV $$; sleep 600")
        .failed(139, "rank 5 on GPU");
    machine.run("--gpus 1", "kill -40 $$").failed(168, "rank 0 on GPU");
    // The others fail too, for want of it.
    let leaves = "[ $RANK = 2 ] || exec \"$0\" rank --sweep; \"$0\" rank; sleep 1; exit 3";
    machine.run("--gpus 3", leaves).failed(3, "rank 2 on GPU");
}

#[test]
fn a_signal_reaches_the_ranks_and_they_decide_the_code() {
    let machine = Machine::new();
    for (signal, script, code) in [
        (Signal::SIGTERM, "trap 'echo saved; exit 0' TERM", 0),
        (Signal::SIGTERM, "", 143),
        (Signal::SIGINT, "", 130),
    ] {
        let (job, processes) = machine.start("--gpus 2", 2, script);
        job.signal(signal);
        let outcome = job.finish();
        assert_eq!(
            (outcome.code, outcome.stdout.matches("saved").count()),
            (Some(code), if code == 0 { 2 } else { 0 }),
            "{outcome:?}"
        );
        assert!(are_gone(&processes));
    }
}

#[test]
fn ranks_save_their_work_although_the_same_ctrl_c_ends_the_reader() {
    let machine = Machine::new();
    let script = "trap 'seq 99999; seq 99999 && touch saved; exit' INT; touch ready; \
                  while :; do sleep 0.1; done";
    let mut job = machine
        .command("--gpus 1", script)
        .stdout(std::process::Stdio::piped())
        .stderr(std::process::Stdio::null())
        .spawn()
        .unwrap();
    eventually(|| machine.path("ready").exists());
    drop(job.stdout.take());
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(job.id() as i32), Signal::SIGINT).unwrap();
    job.wait().unwrap();
    assert!(machine.path("saved").exists());
}

#[test]
fn a_job_can_start_a_clique_of_its_own() {
    Machine::new().run("--gpus 1", "\"$0\" bench barrier --ranks 3 --iterations 1").succeeded();
}

#[test]
fn two_runs_never_share_a_gpu_and_a_killed_one_leaves_nothing() {
    let machine = Machine::new();
    let note = "[ $RANK != 0 ] || echo $TIGHTKNIT_GPUS | tr , '\\n' >>taken";
    let mut jobs = support::ranks::on_threads(0..4, |_| machine.start("--gpus 2", 2, note));
    assert_eq!(lines(&fs::read_to_string(machine.path("taken")).unwrap()).len(), 8);
    machine.run("--gpus 1", "true").failed(1, "other runs hold GPU 0,1,2,3,4,5,6,7");

    let (job, processes) = jobs.pop().unwrap();
    job.signal(Signal::SIGKILL);
    // Its guard shares its standard error, which so ends only when all is cleared.
    job.finish();
    assert!(are_gone(&processes));
    machine.run("--gpus 2", "true").succeeded();
}

#[test]
fn with_a_service_it_takes_its_own_node_and_always_releases() {
    let machine = Machine::new();
    let service = Service::with_node();
    service
        .client()
        .register_node("worse", &Topology::from_links(4, |_, _| "SYS".parse().unwrap()).unwrap())
        .unwrap();
    let at = |node: &str, gpus: usize| {
        format!("--service http://{} --node {node} --gpus {gpus}", service.address)
    };
    let live = || service.client().allocations(None).unwrap().items;
    machine.run(&at("worse", 4), "\"$0\" rank").succeeded();
    machine.run(&at("worse", 4), "exit 3").failed(3, "ended with exit status: 3");
    for links in ["nvlink", "socket"] {
        machine.run(&format!("{} --require {links}", at("a", 2)), "true").succeeded();
    }
    machine.run(&at("worse", 5), "true").failed(1, "on node worse, 0 of 1 nodes fit");
    machine.run(&at("other", 1), "true").failed(2, "the service has no node other");
    run(&mut tightknit(&format!("run {} -- /no/such/program", at("a", 1))), "")
        .failed(2, "cannot run \"/no/such/program\"");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/ddp.py");
    let as_for_torchrun = at("a", 1).replace("--gpus", "--nproc_per_node");
    run(tightknit(&format!("run {as_for_torchrun}")).arg(script), "")
        .failed(2, "put `python` before");
    assert_eq!(live(), []);

    let (job, processes) = machine.start(&at("worse", 2), 2, "");
    assert_eq!(live()[0].containers[0].node, "worse");
    job.signal(Signal::SIGKILL);
    job.finish();
    assert!(are_gone(&processes) && live().is_empty());
}

#[test]
fn real_gpus_with_processes_are_skipped() {
    let fakes = Fakes::build(&[NVML]);
    for gpu in [0, 1, 3, 4, 5, 6] {
        fs::write(fakes.path(&format!("busy-{gpu}")), "").unwrap();
    }
    let job = |gpus| {
        run(
            fakes
                .tightknit(&format!("run --gpus {gpus} -- /bin/sh -c"), "pcie")
                .arg("echo $CUDA_VISIBLE_DEVICES"),
            "",
        )
    };
    job(3).failed(1, "other processes use GPU 0,1,3,4,5,6");
    assert_eq!(
        lines(&job(2).succeeded()),
        ["[0] GPU-fake-2,GPU-fake-7", "[1] GPU-fake-2,GPU-fake-7"]
    );
    run(&mut fakes.tightknit("run --gpus 1 -- true", "none"), "").failed(2, "--topology FILE");
}

#[test]
fn an_inherited_cuda_visible_devices_is_kept_to() {
    let fakes = Fakes::build(&[NVML]).with_own_uuids();
    let job = |arguments: &str, visible: &str| {
        let mut command = fakes.tightknit(&format!("run {arguments} -- /bin/sh -c"), "hgx");
        command.arg("echo $TIGHTKNIT_GPUS").env("CUDA_VISIBLE_DEVICES", visible);
        run(&mut command, &PAIRS.replace("16-31", "16-30"))
    };
    for (arguments, visible) in [
        ("--gpus 2", "6,7"),
        ("--gpus 2", "GPU-fake-7,GPU-fake-6"),
        ("--gpus 2 --topology -", "0,6,7"),
    ] {
        assert_eq!(lines(&job(arguments, visible).succeeded()), ["[0] 6,7", "[1] 6,7"]);
    }
    job("--gpus 3", "6,7").failed(1, "CUDA_VISIBLE_DEVICES hides GPU 0,1,2,3,4,5");
    job("--gpus 1 --topology -", "").failed(1, "CUDA_VISIBLE_DEVICES hides GPU 0,1,2,3,4,5,6,7");
    job("--gpus 2", "6,9,7").failed(1, "`9` in CUDA_VISIBLE_DEVICES names no whole GPU");
}

#[test]
fn a_grant_outside_cuda_visible_devices_is_given_back() {
    let service = Service::with_node();
    let job = |visible: &str| {
        let mut command = service.caller("run --node a --gpus 2 -- /bin/true");
        run(command.env("CUDA_VISIBLE_DEVICES", visible), "")
    };
    job("0,1,2,3,4,5,6,7").succeeded();
    job("3,4").failed(1, "CUDA_VISIBLE_DEVICES hides GPU");
    assert_eq!(service.client().allocations(None).unwrap().items, []);
}

#[test]
fn a_gpu_that_drives_a_desktop_is_used_when_that_is_allowed_and_no_idle_one_is_left() {
    let fakes = Fakes::build(&[NVML]).with_own_uuids();
    fakes.stage("busy-0", "");
    let job = |arguments: &str| {
        let mut command = fakes.tightknit(&format!("run {arguments} -- /bin/sh -c"), "desktop");
        run(command.arg("echo $TIGHTKNIT_GPUS $TORCH_NCCL_ASYNC_ERROR_HANDLING"), "")
    };
    job("--gpus 2").failed(1, "run --allow-busy");
    assert_eq!(job("--gpus 1 --allow-busy").succeeded(), "[0] 1 1\n");
    assert_eq!(lines(&job("--gpus 2 --allow-busy").succeeded()), ["[0] 0,1 1", "[1] 0,1 1"]);
}
