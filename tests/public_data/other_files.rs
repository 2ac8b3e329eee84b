//! Posted files that are no plain topology, and a trace whose jobs span nodes.

use tightknit_scheduler::simulation::{Fleet, Jobs, Machines};
use tightknit_topology::{Check, Error};

use super::{data, read};

fn refusal(name: &str) -> Error {
    let bytes = std::fs::read(data("topologies/other").join(name)).unwrap();
    tightknit_topology::parse(&bytes).unwrap_err()
}

#[test]
#[ignore = "needs the public data"]
fn the_output_of_other_tools_is_named() {
    assert_eq!(refusal("rccl-8p-90a.xml"), Error::AmdGpus);
    assert!(refusal("nccl-tests-allreduce.log").to_string().contains("output of nccl-tests"));
}

#[test]
#[ignore = "needs the public data"]
fn azures_nvlinks_to_their_own_gpu_get_a_warning() {
    let reading = read(&data("topologies/other/azure-ncv4.xml"));
    let [warning] = &reading.warnings[..] else { panic!("{:?}", reading.warnings) };
    assert!(warning.to_string().contains("GPU0, GPU1, GPU2, GPU3 have no usable target"));
    assert_eq!(reading.topology.nics()[0].device.as_deref(), Some("eth0"));
}

#[test]
#[ignore = "needs the public data"]
fn the_interfaces_of_containers_are_not_nics() {
    let reading = read(&data("topologies/other/virtual-interfaces.xml"));
    let nics = reading.topology.nics().iter();
    let devices: Vec<&str> = nics.filter_map(|nic| nic.device.as_deref()).collect();
    assert_eq!(devices, ["eno1np0", "eno2np1"]);
    let [advice] = &reading.diagnose(None)[..] else { panic!("one finding was expected") };
    assert_eq!(advice.check, Check::FarFromNics);
    assert_eq!(advice.gpus, [2, 3]);
}

#[test]
#[ignore = "needs the public data"]
fn every_job_of_phillys_trace_fits_nodes_of_eight() {
    let trace = std::fs::read(data("traces/philly-chronus.csv")).unwrap();
    let mut jobs = Jobs::parse(&trace).unwrap();
    let total = |jobs: &mut Jobs| jobs.specs_mut().map(|spec| spec.total_gpus()).sum::<usize>();
    let total_as_read = total(&mut jobs);
    assert!(jobs.specs_mut().any(|spec| spec.gpus > 8));

    jobs.fit_to(&Fleet::uniform("mesh", 32, &Machines::default()).unwrap());
    assert_eq!(jobs.count(), 30_940 - 205);
    assert!(jobs.specs_mut().all(|spec| spec.gpus <= 8));
    // The one job of 20 GPUs becomes three containers of 7.
    assert_eq!(total(&mut jobs), total_as_read + 1);
}
