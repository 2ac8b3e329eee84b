//! The checks of what the driver says: lost and faulty GPUs, MIG mode, IMEX and processes.

use std::collections::BTreeMap;

use super::finding::{Check, Finding, Severity, named};
use crate::device::{Gpu, Withheld};
use crate::driver_fault::{DriverFault, recovery};
use crate::graph::Topology;
use crate::observation::Observation;
use crate::read::Reading;

const RESET: &str = "Drain the node, stop its agent and all else that watches the GPU, and run \
                     `nvidia-smi --gpu-reset -i INDEX`, or reboot.";

/// The GPUs of which no job can have any part.
pub(super) fn withheld(node: &Topology, reason: Withheld) -> Option<Finding> {
    let is_unused = |gpu: &Gpu| gpu.withheld == Some(reason) && gpu.mig_instances.is_empty();
    let is_withheld = |&index: &usize| node.gpu(index).is_some_and(is_unused);
    let gpus: Vec<usize> = (0..node.gpu_count()).filter(is_withheld).collect();
    if gpus.is_empty() {
        return None;
    }
    let fix = match reason {
        Withheld::Lost => {
            "Look for Xid 79 in `dmesg`, then power-cycle the node. If it recurs, reseat or \
             replace the card."
        }
        Withheld::Mig => {
            "Create instances with `nvidia-smi mig -cgi PROFILE -C`. To allocate a GPU whole, run \
             `nvidia-smi -i INDEX -mig 0`."
        }
        // The operator has asked for this.
        Withheld::TimeSliced => return None,
    };
    Some(Finding {
        check: Check::Withheld,
        severity: Severity::unless_as_built(reason == Withheld::Mig),
        summary: format!("{}: {reason}", named(&gpus)),
        evidence: format!("NVML shows {} of {} GPUs {reason}.", gpus.len(), node.gpu_count()),
        cost: "They are withheld from every job.".into(),
        fix: fix.into(),
        gpus,
    })
}

/// One finding for each kind of fault, with all the GPUs that have it.
pub(super) fn faults(reading: &Reading) -> Vec<Finding> {
    let mut gpus_by_fault = BTreeMap::<DriverFault, Vec<usize>>::new();
    for observation in &reading.observations {
        if let Observation::Fault { gpu, fault } = *observation {
            gpus_by_fault.entry(fault).or_default().push(gpu);
        }
    }
    gpus_by_fault.into_iter().map(|(fault, gpus)| fault_finding(fault, gpus)).collect()
}

fn fault_finding(fault: DriverFault, gpus: Vec<usize>) -> Finding {
    let check = check_of(fault);
    let section = match fault {
        DriverFault::RecoveryAction(_) => "GPU Recovery Action",
        DriverFault::RowRemapFailed | DriverFault::RowRemapPending => "Remapped Rows",
        DriverFault::PageRetirementPending => "Retired Pages",
        _ => "Fabric",
    };
    let harm = if check == Check::Fabric {
        "CUDA cannot start on them, or their NVLink traffic fails"
    } else {
        "Jobs on them can fail"
    };
    Finding {
        check,
        severity: Severity::Fault,
        summary: format!("{}: {fault}", named(&gpus)),
        evidence: format!("NVML says so; `nvidia-smi -q` shows it under \"{section}\"."),
        cost: format!("{harm}, so no job gets them until the driver reports them well."),
        fix: fix_of(fault).into(),
        gpus,
    }
}

fn check_of(fault: DriverFault) -> Check {
    match fault {
        DriverFault::RecoveryAction(_) => Check::RecoveryAction,
        DriverFault::RowRemapFailed
        | DriverFault::RowRemapPending
        | DriverFault::PageRetirementPending => Check::RemappedRows,
        DriverFault::FabricNotStarted
        | DriverFault::FabricInProgress
        | DriverFault::FabricFailed(_)
        | DriverFault::FabricUnhealthy => Check::Fabric,
    }
}

fn fix_of(fault: DriverFault) -> &'static str {
    match fault {
        DriverFault::RowRemapFailed => "A reset does not mend this. Have the card replaced.",
        DriverFault::RecoveryAction(recovery::NODE_REBOOT | recovery::SYSTEM_REBOOT) => {
            "Drain the node and reboot it."
        }
        DriverFault::RecoveryAction(recovery::DRAIN_P2P) => {
            "End the jobs that use P2P on this node, then see what the driver asks for next."
        }
        DriverFault::RecoveryAction(recovery::RECOVER_IMEX_DOMAIN) => {
            "Check the IMEX domain with `nvidia-imex-ctl -N`, and restart nvidia-imex."
        }
        DriverFault::RecoveryAction(_)
        | DriverFault::RowRemapPending
        | DriverFault::PageRetirementPending => RESET,
        DriverFault::FabricNotStarted | DriverFault::FabricInProgress => {
            "Start the Fabric Manager, whose version must be the driver's: \
             `systemctl start nvidia-fabricmanager`. In an NVLink rack, check the switch trays."
        }
        DriverFault::FabricFailed(_) | DriverFault::FabricUnhealthy => {
            "Look for the cause in the Fabric Manager's log, mend it, and reset the GPUs."
        }
    }
}

/// It is only advice, because NVIDIA's DRA driver makes a channel for each job that needs one.
pub(super) fn no_imex_channel(reading: &Reading) -> Option<Finding> {
    if !reading.observations.contains(&Observation::NoImexChannel) {
        return None;
    }
    let node = &reading.topology;
    let is_on_fabric = |&index: &usize| node.gpu(index).is_some_and(|gpu| gpu.fabric.is_some());
    Some(Finding {
        check: Check::NoImexChannel,
        severity: Severity::Advice,
        gpus: (0..node.gpu_count()).filter(is_on_fabric).collect(),
        summary: "NVLink spans nodes, but there is no IMEX channel".into(),
        evidence: "The GPUs are on a multi-node fabric, and /dev/nvidia-caps-imex-channels has no \
                   channel."
            .into(),
        cost: "NCCL refuses to start a job that spans nodes of this NVLink domain. Jobs within \
               the node are not affected."
            .into(),
        fix: "Run nvidia-imex, load the driver with NVreg_CreateImexChannel0=1, and give \
              containers the channel. NCCL_MNNVL_ENABLE=0 makes a job use the network instead."
            .into(),
    })
}

pub(super) fn processes_unlisted(reading: &Reading) -> Option<Finding> {
    let mut gpus = Vec::new();
    for observation in &reading.observations {
        if let Observation::ProcessesUnlisted { gpu } = *observation {
            gpus.push(gpu);
        }
    }
    if gpus.is_empty() {
        return None;
    }
    Some(Finding {
        check: Check::ProcessesUnlisted,
        severity: Severity::Advice,
        summary: format!("{}: processes cannot be listed", named(&gpus)),
        evidence: "NVML does not support the call.".into(),
        cost: "They count as idle unless Tightknit started a job on them, so a job can get a GPU \
               that another program uses."
            .into(),
        fix: "Update the driver, or start all work on this node through Tightknit.".into(),
        gpus,
    })
}
