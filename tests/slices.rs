//! An agent with MIG instances and with fractions of GPUs, against the fake NVML.

mod support;

use std::fs;

use nix::sys::signal::Signal;
use nix::unistd::{Uid, User};
use serde_json::{Value, json};
use support::fakes::{Fakes, NVML};
use support::*;
use tightknit_client::{Attempt, AttemptEnd, MigInstance};

/// A service, and the agent of its node `a`.
struct Lab {
    agent: Process,
    service: Service,
    fakes: Fakes,
}

impl Lab {
    fn start(machine: &str) -> Self {
        let fakes = Fakes::build(&[NVML]).with_own_uuids();
        let mut service = Service::stopped();
        service.start("");
        let agent = start_agent(&fakes, &service, machine);
        Self { agent, service, fakes }
    }

    fn submit(&self, arguments: &str, script: &str) -> String {
        let mut command = self.service.caller(&format!("submit {arguments} -- /bin/sh -c"));
        run(command.arg(script), "").succeeded().trim().into()
    }

    /// Submits a job whose grandchild is the fake's process on its GPU, and waits until it is.
    fn submit_gpu_process(&self, arguments: &str) -> String {
        let busy = self.fakes.path("busy-0");
        let script = format!("(sleep 600 & echo $! >{}); echo on; sleep 600", busy.display());
        let id = self.submit(arguments, &script);
        self.await_output(&id, "on");
        id
    }

    fn await_output(&self, id: &str, text: &str) {
        eventually(|| self.service.cli(&format!("logs {id}"), "").stdout.contains(text));
    }

    fn attempt(&self, id: &str) -> Attempt {
        self.service.client().job(id).unwrap().attempts.remove(0)
    }

    fn instances(&self) -> Vec<MigInstance> {
        self.service.client().node("a").unwrap().mig_instances
    }

    fn events(&self) -> String {
        self.service.call("GET", "/v1/events?after=0", "").text
    }
}

fn start_agent(fakes: &Fakes, service: &Service, machine: &str) -> Process {
    let account = User::from_uid(Uid::effective()).unwrap().unwrap().name;
    let arguments = format!(
        "agent --node a --service http://{} --probe-seconds 1 --launch-as {account} --allow-root \
         --no-cgroups",
        service.address
    );
    let mut command = fakes.tightknit(&arguments, machine);
    let agent = Process::start(command.env("XDG_STATE_HOME", service.data.path()), "");
    eventually(|| agent.log().contains("registered"));
    eventually(|| service.client().node("a").unwrap().launcher);
    agent
}

#[test]
fn instances_are_found_with_their_profiles_memory_and_device_files() {
    let fakes = Fakes::build(&[NVML]);
    let table = fakes.path("proc/driver/nvidia-caps/mig-minors");
    fs::create_dir_all(table.parent().unwrap()).unwrap();
    // GPU 0 has the minor number 3.
    let lines = "config 1\ngpu0/gi2/access 21\ngpu3/gi2/access 426\ngpu3/gi2/ci0/access 427\n";
    fs::write(table, lines).unwrap();

    let node = run(&mut fakes.tightknit("topo --format json", "mig"), "").json();
    let expected = json!([
        {"profile": "3g.40gb", "uuid": "MIG-fake-100", "memory_mib": 40_448,
         "gpu_instance_minor": 426, "compute_instance_minor": 427},
        {"profile": "1g.10gb", "uuid": "MIG-fake-102", "memory_mib": 9984},
        {"profile": "1g.10gb", "uuid": "MIG-fake-103", "memory_mib": 9984},
    ]);
    assert_eq!(node["gpus"][0]["mig_instances"], expected);
    assert_eq!(run(&mut tightknit("topo - --format json"), &node.to_string()).json(), node);

    let table = run(&mut fakes.tightknit("topo", "mig"), "").succeeded();
    assert_has(&table, &["0 MIG-fake-100 3g.40gb 40448 MiB"]);
    let read_back = run(&mut tightknit("topo - --format json"), &table).json();
    assert_eq!(read_back["links"], node["links"]);
}

#[test]
fn each_instance_is_busy_and_faulty_on_its_own() {
    let lab = Lab::start("mig");
    let uuids = Vec::from_iter(lab.instances().into_iter().map(|instance| instance.uuid));
    let show_instance = "echo $CUDA_VISIBLE_DEVICES; sleep 600";
    lab.fakes.stage("busy-102", "");
    eventually(|| lab.instances()[1].busy);
    let small = lab.submit("--mig 1g.10gb", show_instance);
    lab.await_output(&small, &uuids[2]);
    let large = lab.submit("--mig 3g.40gb", show_instance);
    lab.await_output(&large, &uuids[0]);

    // The small job moves to the other instance of its profile, once that is idle.
    lab.fakes.stage("xid-0", "48:10");
    eventually(|| lab.attempt(&small).ended == Some(AttemptEnd::GpuFault));
    lab.fakes.unstage("busy-102");
    lab.await_output(&small, &uuids[1]);
    let faults = Vec::from_iter(lab.instances().into_iter().map(|instance| instance.fault));
    assert_eq!(faults, [None, None, Some("Xid 48".into())]);
    assert_eq!(lab.attempt(&large).ended, None);
    assert_has(&lab.events(), &[&format!("{}: Xid 48", uuids[2])]);

    // An Xid of the whole GPU ends the jobs of all its instances.
    lab.fakes.stage("xid-0", "79");
    eventually(|| lab.attempt(&large).ended == Some(AttemptEnd::GpuFault));
}

#[test]
fn an_instance_recovers_from_a_contained_error() {
    let fakes = Fakes::build(&[NVML]);
    let health = Process::start(&mut fakes.tightknit("health --probe-seconds 1", "mig"), "");
    let changes = || Vec::from_iter(health.output().lines().map(String::from));
    eventually(|| changes().len() == 4);
    fakes.stage("xid-0", "94:9");
    eventually(|| changes().len() == 6);
    assert_has(&changes()[4], &["MIG-fake-102", "suspect", "Xid 94"]);
    assert_has(&changes()[5], &["MIG-fake-102", "healthy"]);
}

#[test]
fn an_instance_that_is_destroyed_costs_only_its_own_job() {
    let lab = Lab::start("mig");
    let on_instance = lab.submit("--mig 3g.40gb", "echo on; sleep 600");
    let on_gpu = lab.submit("--gpus 1", "echo on; sleep 600");
    let neighbour = lab.submit("--mig 1g.10gb", "echo on; sleep 600");
    lab.await_output(&neighbour, "on");
    lab.await_output(&on_instance, "on");
    lab.await_output(&on_gpu, "on");

    // The first discovery after the loss fails to list any instance of the GPU.
    lab.fakes.stage("unnamed-102", "");
    lab.fakes.stage("gone-100", "");
    eventually(|| lab.instances().len() == 2);
    assert_has(&lab.attempt(&on_instance).reason.unwrap(), &["the MIG instance is gone"]);
    assert_eq!(lab.attempt(&on_gpu).ended, None);
    assert!(!lab.fakes.path("unnamed-102").exists());
    assert_eq!(lab.attempt(&neighbour).ended, None);
}

/// A service with a node `a` of one whole GPU and one MIG instance, which has no agent.
fn service_with_instance() -> Service {
    let instance = json!({"profile": "1g.10gb", "uuid": "MIG-a", "memory_mib": 9984});
    let mut service = Service::stopped();
    service.start("");
    service.cli("nodes add a -", &node_with(json!({"mig_instances": [instance]}))).succeeded();
    service
}

fn node_with(second_gpu: Value) -> String {
    json!({"gpus": [{}, second_gpu], "links": [["X", "NV2"], ["NV2", "X"]]}).to_string()
}

#[test]
fn the_loss_of_an_allocated_instance_is_refused_with_a_code_of_its_own() {
    let service = service_with_instance();
    service.cli("allocate --gpus 1 --mig 1g.10gb", "").succeeded();
    let refusal = service.call("PUT", "/v1/nodes/a", &node_with(json!({})));
    assert_eq!(refusal.body["code"], "instance_in_use");
}

#[test]
fn an_agent_of_the_first_release_is_given_only_launches_on_whole_gpus() {
    let service = service_with_instance();
    service.call("PUT", "/v1/nodes/a/report", r#"{"launch_address": "a", "cpus": 4}"#);
    let launch_on = |request: &str| {
        let allocation = service.call("POST", "/v1/allocations", request).body;
        let path = format!("/v1/allocations/{}/launch", allocation["id"].as_str().unwrap());
        service.call("PUT", &path, r#"{"command": ["true"]}"#)
    };
    for request in [r#"{"gpus": 1, "mig": "1g.10gb"}"#, r#"{"gpus": 0, "cpus": 1}"#] {
        assert_eq!(launch_on(request).body["code"], "agent_too_old", "{request}");
    }
    assert_eq!(launch_on(r#"{"gpus": 1, "cpus": 1}"#).status, 204);
}

#[test]
fn a_job_over_its_share_is_reported_and_is_stopped_only_where_its_queue_says_so() {
    let mut lab = Lab::start("single");
    let neighbour = lab.submit("--gpu-fraction 0.25", "echo on; sleep 600");
    lab.await_output(&neighbour, "on");
    lab.fakes.stage("used-0", "30000");
    let greedy = lab.submit_gpu_process("--gpu-fraction 0.25");
    eventually(|| lab.attempt(&greedy).overuse.is_some());

    let shown = lab.service.cli(&format!("jobs {greedy}"), "").succeeded();
    assert_has(&shown, &["running", "overuse: 30000 MiB of GPU 0 on a; its share is 20480 MiB"]);
    assert_eq!(lab.events().matches("job_overuse").count(), 1);
    let metrics = lab.service.call("GET", "/metrics", "").text;
    assert_has(&metrics, &[r#"tightknit_events_total{kind="job_overuse"} 1"#]);

    // The record outlasts the service, and a new agent goes on watching.
    lab.service.stop(Signal::SIGKILL);
    lab.service.start("");
    assert_eq!(lab.attempt(&greedy).overuse.unwrap().used_mib, 30_000);
    drop(lab.agent);
    lab.agent = start_agent(&lab.fakes, &lab.service, "single");
    lab.service.cli("queues load -", "queues: [{name: default, stop_overuse: true}]").succeeded();
    lab.fakes.stage("used-0", "40000");
    lab.service.cli(&format!("wait {greedy}"), "").failed(143, "more GPU memory than its share");
    assert_eq!(lab.attempt(&greedy).ended, Some(AttemptEnd::OutOfMemory));
    assert!(lab.attempt(&greedy).overuse.is_some());

    let neighbour = lab.attempt(&neighbour);
    assert_eq!((neighbour.ended, neighbour.overuse), (None, None));
}

#[test]
fn a_job_may_use_its_share_and_a_context_and_is_told_that_share_once() {
    let lab = Lab::start("single");
    lab.fakes.stage("used-0", "21504");
    let modest = lab.submit_gpu_process("--gpu-fraction 0.25");

    // The report with this job's exit is from a look at the GPU that has seen the other's process.
    let flags = "--gpu-fraction 0.5 --env XLA_CLIENT_MEM_FRACTION=0.9";
    let told = lab.submit(flags, "env | grep XLA_");
    lab.service.cli(&format!("wait {told}"), "").succeeded();
    let variables = lab.service.cli(&format!("logs {told}"), "").succeeded();
    assert_eq!(variables, "XLA_PYTHON_CLIENT_MEM_FRACTION=0.5\n");
    assert_eq!(lab.attempt(&modest).overuse, None);

    lab.fakes.stage("used-0", "21505");
    eventually(|| lab.attempt(&modest).overuse.is_some());
}
