//! The kernel holds a job to what it has booked. These tests need root, and make cgroups of their own.

mod support;

use std::fs;
use std::path::Path;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use nix::unistd::Pid;
use support::*;
use tempfile::TempDir;
use tightknit_client::AttemptEnd;

/// The minor numbers are not the indices.
const TWO_GPUS: &str = "gpus: [{minor: 201}, {minor: 200}]\nlinks: [[X, NV2], [NV2, X]]\n";

fn service_and_agent() -> (Service, Process) {
    let mut service = Service::stopped();
    service.start("");
    let agent = start_agent(&service);
    (service, agent)
}

fn start_agent(service: &Service) -> Process {
    start_agent_of(service, TWO_GPUS)
}

/// The agent finds what it needs of `/proc` in the service's folder.
fn start_agent_of(service: &Service, topology: &str) -> Process {
    let mut command = service.caller("agent --node a --topology - --launch-as nobody");
    let agent = Process::start(command.env("TIGHTKNIT_PROCFS", service.data.path()), topology);
    eventually(|| {
        agent.log().contains("registered") && service.client().node("a").unwrap().launcher
    });
    assert_eq!(service.client().node("a").unwrap().no_limits, None);
    agent
}

fn submit(service: &Service, arguments: &str, script: &str) -> String {
    let mut command = service.caller(&format!("submit --directory / {arguments} -- /bin/bash -c"));
    run(command.arg(script), "").succeeded().trim().into()
}

fn output_of(service: &Service, arguments: &str, script: &str) -> String {
    let id = submit(service, arguments, script);
    service.cli(&format!("wait {id}"), "").succeeded();
    service.cli(&format!("logs {id}"), "").succeeded()
}

/// Waits until the agent has removed every cgroup that it made.
fn await_no_tasks(service: &Service) {
    let folder = fs::read_dir(service.data.path().join("tightknit")).unwrap().next().unwrap();
    let tasks = folder.unwrap().path().join("tasks");
    eventually(|| fs::read_dir(&tasks).unwrap().next().is_none());
}

/// A folder with a character device for each minor number, which is its name.
fn device_files(major: u64, minors: &[u64]) -> TempDir {
    // The folder of temporary files is often mounted without devices.
    let folder = tempfile::tempdir_in("/var/tmp").unwrap();
    let open_to_all = |path: &Path, mode| {
        fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode)).unwrap()
    };
    open_to_all(folder.path(), 0o755);
    for &minor in minors {
        let path = folder.path().join(minor.to_string());
        mknod(&path, SFlag::S_IFCHR, Mode::empty(), makedev(major, minor)).unwrap();
        open_to_all(&path, 0o666);
    }
    folder
}

/// A script that prints the names of the devices that it may not open. No driver has them, so one
/// that may be opened gives another error.
fn list_denied(folder: &TempDir) -> String {
    format!("cd {}; cat * 2>&1 | grep 'not permitted' | cut -c 6-8", folder.path().display())
}

#[test]
#[ignore = "needs root; tests/agents/run runs it"]
fn a_job_cannot_leave_its_cores_or_use_more_than_its_share_of_one() {
    let (service, _agent) = service_and_agent();
    let script = "taskset -pc 0-1023 $$ >/dev/null; nproc";
    assert_eq!(output_of(&service, "--gpus 0 --cpus 1", script), "1\n");

    // However busy the machine is, the job gets no more than its quota.
    let script = "TIMEFORMAT=%P; time (timeout 2 bash -c 'while :; do :; done'; true)";
    let percent: f64 = output_of(&service, "--cpus 0.1", script).trim().parse().unwrap();
    assert!(percent < 15.0, "{percent}");
    await_no_tasks(&service);
}

#[test]
#[ignore = "needs root; tests/agents/run runs it"]
fn a_rank_runs_on_all_booked_cores_even_if_only_one_is_near_its_gpu() {
    let allowed = sched_getaffinity(Pid::this()).unwrap();
    let near = (0..CpuSet::count()).find(|&core| allowed.is_set(core) == Ok(true)).unwrap();
    let mut service = Service::stopped();
    service.start("");
    let node = format!("gpus: [{{cpu_affinity: '{near}'}}]\nlinks: [[X]]\n");
    let _agent = start_agent_of(&service, &node);
    assert_eq!(output_of(&service, "--gpus 1", "nproc"), "1\n");
    assert_eq!(output_of(&service, "--gpus 1 --cpus 2", "nproc"), "2\n");
    await_no_tasks(&service);
}

#[test]
#[ignore = "needs root; tests/agents/run runs it"]
fn a_job_that_passes_its_memory_ends_so_even_across_a_restart_of_the_agent() {
    let (service, agent) = service_and_agent();
    let fill = |mib: usize| format!("head -c {mib}M /dev/zero | tail | wc -c");
    assert_eq!(output_of(&service, "--host-memory-mib 100", &fill(20)), "20971520\n");

    let script =
        format!("grep -o 'tightknit.*' /proc/self/cgroup; sleep 1; {}; sleep 600", fill(300));
    let id = submit(&service, "--host-memory-mib 100", &script);
    eventually(|| service.cli(&format!("logs {id}"), "").succeeded().contains("tightknit"));
    drop(agent);
    let _agent = start_agent(&service);
    service.cli(&format!("wait {id}"), "").failed(137, "more memory than it had asked for");
    assert_eq!(service.client().job(&id).unwrap().attempts[0].ended, Some(AttemptEnd::OutOfMemory));

    await_no_tasks(&service);
    let log = service.cli(&format!("logs {id}"), "").succeeded();
    let pattern = format!("*/{}", log.lines().next().unwrap());
    let left =
        run(std::process::Command::new("find").args(["/sys/fs/cgroup", "-path", &pattern]), "");
    assert_eq!(left.stdout, "");
}

#[test]
#[ignore = "needs root; tests/agents/run runs it"]
fn a_job_opens_only_the_device_files_of_its_own_gpus() {
    let (service, _agent) = service_and_agent();
    let folder = device_files(195, &[200, 201]);
    let script = list_denied(&folder);
    assert_eq!(output_of(&service, "--gpus 1", &script), "200\n");
    assert_eq!(output_of(&service, "--gpus 2 --per container", &script), "");
    assert_eq!(output_of(&service, "--gpus 0 --cpus 1", &script), "200\n201\n");
    await_no_tasks(&service);
}

#[test]
#[ignore = "needs root; tests/agents/run runs it"]
fn a_job_opens_only_the_device_files_of_its_own_mig_instance() {
    // The first two instances lie within one GPU instance.
    const NODE: &str = "\
gpus:
- minor: 200
- minor: 201
  mig_instances:
  - {profile: 1c.3g.40gb, uuid: MIG-a, memory_mib: 1,
     gpu_instance_minor: 100, compute_instance_minor: 101}
  - {profile: 2c.3g.40gb, uuid: MIG-b, memory_mib: 1,
     gpu_instance_minor: 100, compute_instance_minor: 102}
  - {profile: 1g.10gb, uuid: MIG-c, memory_mib: 1,
     gpu_instance_minor: 300, compute_instance_minor: 301}
links: [[X, NV2], [NV2, X]]
";
    let mut service = Service::stopped();
    service.start("");
    // Linux keeps this major number for experiments.
    fs::write(service.data.path().join("devices"), "195 nvidia\n 60 nvidia-caps\n").unwrap();
    let _agent = start_agent_of(&service, NODE);
    let capabilities = device_files(60, &[100, 101, 102, 300, 301]);
    let gpus = device_files(195, &[200, 201]);
    let script = format!("{}; {}", list_denied(&capabilities), list_denied(&gpus));
    assert_eq!(output_of(&service, "--mig 1c.3g.40gb", &script), "102\n300\n301\n200\n");
    assert_eq!(output_of(&service, "--mig 1g.10gb", &script), "100\n101\n102\n200\n");
    await_no_tasks(&service);
}

#[test]
fn a_node_without_cgroups_says_so_and_still_runs_jobs_on_their_cores() {
    let mut service = Service::stopped();
    service.start("");
    let _agent = service.launching_agent("a", "");
    assert_has(&service.cli("nodes", "").succeeded(), &["limits are not enforced: --no-cgroups"]);
    assert_eq!(output_of(&service, "--cpus 1 --host-memory-mib 1", "nproc"), "1\n");
}
