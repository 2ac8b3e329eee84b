//! Numbered nodes in racks and spines, for the benchmarks and the tests of large clusters.

use std::fmt::Write;

use tightknit_scheduler::cluster::NodeName;
use tightknit_topology::Domains;

pub const NODES_PER_RACK: usize = 25;
const RACKS_PER_SPINE: usize = 20;

/// Racks of 25 nodes, and spines of 20 racks.
pub fn domains(nodes: usize) -> Domains {
    let racks = nodes / NODES_PER_RACK;
    let mut text = String::new();
    for rack in 0..racks {
        let first = rack * NODES_PER_RACK;
        let last = first + NODES_PER_RACK - 1;
        writeln!(text, "SwitchName=r{rack} Nodes=n[{first:05}-{last:05}]").unwrap();
    }
    for first in (0..racks).step_by(RACKS_PER_SPINE) {
        let last = racks.min(first + RACKS_PER_SPINE) - 1;
        writeln!(text, "SwitchName=s{first} Switches=r[{first}-{last}]").unwrap();
    }
    Domains::parse(text.as_bytes()).unwrap().0
}

pub fn node_name(number: usize) -> NodeName {
    NodeName::new(&format!("n{number:05}")).unwrap()
}
