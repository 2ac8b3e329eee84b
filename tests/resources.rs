//! Cores, host memory and parts of a GPU, through the real service and command.

mod support;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use support::*;

const SLICEABLE: &str = "\
gpus:
- {index: 0, uuid: GPU-0, model: H100, memory_mib: 80000}
- index: 1
  uuid: GPU-1
  model: H100
  memory_mib: 80000
  mig_instances: [{profile: 1g.10gb, uuid: MIG-1, memory_mib: 10000}]
links: [[X, NV18], [NV18, X]]
";

fn with_sliceable_node() -> Service {
    let mut service = Service::stopped();
    service.start("");
    service.cli("nodes add h -", SLICEABLE).succeeded();
    service.cli("nodes set h --cpus 8 --host-memory-mib 4096", "").succeeded();
    service
}

fn container(service: &Service, flags: &str) -> Value {
    service.cli(&format!("allocate {flags} --format json"), "").json()["containers"][0].clone()
}

#[test]
fn a_container_is_told_its_share_and_keeps_it_through_a_restart() {
    let mut service = with_sliceable_node();
    let fraction = container(&service, "--gpus 1 --gpu-memory-mib 20000 --cpus 1.5");
    for (name, value) in [
        ("CUDA_VISIBLE_DEVICES", "GPU-0"),
        ("TIGHTKNIT_CPUS", "1.5"),
        ("TIGHTKNIT_GPU_FRACTION", "0.25"),
        ("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.25"),
        ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "25"),
        ("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "0=20000M"),
    ] {
        assert_eq!(fraction["env"][name], value, "{name}");
    }
    let instance = container(&service, "--gpus 1 --mig 1g.10gb");
    assert_eq!(instance["env"]["CUDA_VISIBLE_DEVICES"], "MIG-1");
    let without_gpu = container(&service, "--gpus 0 --cpus 2 --host-memory-mib 1024");
    assert_eq!(without_gpu["gpus"], json!([]));
    assert_eq!(without_gpu["env"]["CUDA_VISIBLE_DEVICES"], "");

    service.stop(Signal::SIGKILL);
    service.start("");
    let nodes = service.cli("nodes", "").succeeded();
    assert_has(&nodes, &["4.5/8", "3072/4096", "0.25 of GPU 0", "0 of 1 MIG 1g.10gb free"]);
    assert_has(&service.cli("list", "").succeeded(), &["20000 MiB", "h:0 (0.25)", "h:1 (MIG-1)"]);
    assert_has(&service.cli("queues", "").succeeded(), &["CORES", "3.5"]);
    for flags in ["--gpus 1", "--gpus 1 --gpu-fraction 0.8", "--gpus 1 --mig 1g.10gb"] {
        service.cli(&format!("allocate {flags}"), "").failed(1, "");
    }
    service.cli("allocate --gpus 0 --cpus 5", "").failed(1, "cores");
    assert_eq!(container(&service, "--gpus 1 --gpu-fraction 0.75")["gpus"], json!([0]));
}

#[test]
fn a_queue_gives_its_defaults_to_a_request_that_names_none() {
    let service = with_sliceable_node();
    let queues = "queues: [{name: default, cpus_per_gpu: 4, host_memory_mib_per_gpu: 2048}]";
    service.cli("queues load -", queues).succeeded();
    let half = container(&service, "--gpus 1 --gpu-fraction 0.5");
    assert_eq!([&half["cpus"], &half["host_memory_mib"]], [2, 1024]);
    service.cli("nodes set h --cpus 1", "").failed(2, "have booked 2 cores");
}

#[test]
fn what_cannot_be_booked_is_refused_with_its_cause() {
    let service = Service::with_node();
    for (flags, code, cause) in [
        ("--gpus 1 --gpu-fraction 0", 2, "over 0 and under 1"),
        ("--gpus 1 --gpu-fraction 1.5", 2, "over 0 and under 1"),
        ("--gpus 1 --gpu-fraction NaN", 2, "give a number"),
        ("--gpus 2 --gpu-fraction 0.5", 2, "`gpus`"),
        ("--gpus 1 --cpus -1", 2, "negative"),
        ("--gpus 1 --gpu-memory-mib 1000 --wait", 1, "memory"),
        ("--gpus 1 --mig 9g.1gb --wait", 1, "9g.1gb"),
        ("--gpus 1 --cpus 1 --wait", 1, "no known `cpus`"),
    ] {
        service.cli(&format!("allocate {flags}"), "").failed(code, cause);
    }
    service.cli("run --gpu-fraction 0.5 -- true", "").failed(2, "add --remote");
}

#[test]
fn jobs_with_a_fraction_or_no_gpu_run_and_free_what_they_booked() {
    let mut service = Service::stopped();
    service.start("");
    let _agent = service.launching_agent("a", "");
    service.cli("nodes set a --cpus 4", "").succeeded();
    for (flags, variable, value) in [
        ("--gpus 1 --gpu-fraction 0.5", "TIGHTKNIT_GPU_FRACTION", "0.5"),
        ("--gpus 0 --cpus 1.5", "TIGHTKNIT_CPUS", "1.5"),
    ] {
        let output = service.cli(&format!("run --remote {flags} -- printenv {variable}"), "");
        assert_has(&output.succeeded(), &[value]);
    }
    eventually(|| {
        let node = service.client().node("a").unwrap();
        node.free.len() == node.gpu_count && node.free_cpus == node.cpus
    });
}
