//! In words: what is wrong with the GPUs and nodes that an allocation holds.

use crate::cluster::model::Allocation;
use crate::cluster::placement::Inventory;

/// One sentence for each silent agent, and each faulty GPU or MIG instance.
pub(crate) fn describe_faults(inventory: &Inventory, allocation: &Allocation) -> Vec<String> {
    let mut faults = Vec::new();
    for (name, gpus) in allocation.held_gpus() {
        let Some(node) = inventory.get(name) else { continue };
        if node.health.silent {
            faults.push(format!("the agent of node {name} is silent"));
        }
        for uuid in node.holder(allocation.sequence).into_iter().flat_map(|it| &it.mig_uuids) {
            if let Some(fault) = node.health.mig.faults.get(uuid) {
                faults.push(format!("MIG instance {uuid} of node {name} is faulty: {fault}"));
            }
        }
        for (&gpu, fault) in &node.health.faults {
            if gpus.contains(gpu) {
                faults.push(format!("GPU {gpu} of node {name} is faulty: {fault}"));
            }
        }
    }
    faults
}
