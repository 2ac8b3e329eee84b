//! The nodes of the mixed cluster, and the calls that their agents and operators make.

use serde_json::{Value, json};
use tightknit_client::Work;
use tightknit_topology::Topology;

use crate::harness::{Connection, gpu_uuid};

pub const GPUS_PER_NODE: usize = 8;
pub const CPUS_PER_NODE: usize = 128;
pub const HOST_MEMORY_MIB_PER_NODE: usize = 1 << 20;
const NODES_PER_RACK: usize = 25;
const RACKS_PER_SPINE: usize = 20;
/// The values of the label `pool`. Each rack has nodes of every pool.
pub const POOLS: [&str; 3] = ["research", "product", "spot"];
/// The fewest nodes that have a rack of each model.
pub const MIN_NODES: usize = NODES_PER_RACK * MODELS.len();

/// The status for a node that has left and not joined again.
const UNKNOWN_NODE: u16 = 404;

pub struct Model {
    pub name: &'static str,
    memory_mib: u32,
    links: Links,
}

enum Links {
    NvSwitch,
    CubeMesh,
    NvLinkPairs,
    PcieOnly,
}

/// The racks have these models in turn.
pub const MODELS: [Model; 4] = [
    Model { name: "H100", memory_mib: 81_559, links: Links::NvSwitch },
    Model { name: "V100", memory_mib: 32_768, links: Links::CubeMesh },
    Model { name: "A100", memory_mib: 40_960, links: Links::NvLinkPairs },
    Model { name: "L40S", memory_mib: 46_068, links: Links::PcieOnly },
];

impl Links {
    fn matrix(&self) -> Value {
        match self {
            Self::NvSwitch => two_sockets("NV18", "NV18", "NV18"),
            Self::CubeMesh => json!(Topology::simulated_mesh())["links"].take(),
            Self::NvLinkPairs => two_sockets("NV12", "NODE", "SYS"),
            Self::PcieOnly => two_sockets("PIX", "NODE", "SYS"),
        }
    }
}

/// The links of a node with two sockets, each of which has two pairs of GPUs.
fn two_sockets(in_pair: &str, in_socket: &str, across: &str) -> Value {
    let link = |a: usize, b: usize| match (a == b, a / 2 == b / 2, a / 4 == b / 4) {
        (true, ..) => "X",
        (_, true, _) => in_pair,
        (.., true) => in_socket,
        _ => across,
    };
    let row = |a| Value::from_iter((0..GPUS_PER_NODE).map(|b| link(a, b)));
    Value::from_iter((0..GPUS_PER_NODE).map(row))
}

/// The racks and spines of a cluster, in the form of Slurm's `topology.conf`.
pub fn domains(node_count: usize) -> String {
    let racks = Vec::from_iter(0..node_count.div_ceil(NODES_PER_RACK));
    let mut lines = Vec::new();
    for rack in &racks {
        let first = rack * NODES_PER_RACK;
        let last = first + NODES_PER_RACK - 1;
        lines.push(format!("SwitchName=r{rack} Nodes=n[{first}-{last}]"));
    }
    for (spine, racks) in racks.chunks(RACKS_PER_SPINE).enumerate() {
        let first = racks[0];
        let last = racks[racks.len() - 1];
        lines.push(format!("SwitchName=s{spine} Switches=r[{first}-{last}]"));
    }
    lines.join("\n")
}

/// A node, by its number.
#[derive(Clone, Copy)]
pub struct Node(pub usize);

impl Node {
    pub fn named(name: &str) -> Self {
        Self(name.trim_start_matches('n').parse().unwrap())
    }

    pub fn name(self) -> String {
        format!("n{}", self.0)
    }

    pub fn path(self) -> String {
        format!("/v1/nodes/{}", self.name())
    }

    fn topology(self) -> String {
        let model = &MODELS[self.0 / NODES_PER_RACK % MODELS.len()];
        let gpu = |index| {
            let uuid = gpu_uuid(self.0, index);
            json!({"index": index, "uuid": uuid, "model": model.name, "memory_mib": model.memory_mib})
        };
        let gpus = Value::from_iter((0..GPUS_PER_NODE).map(gpu));
        json!({"simulated": true, "gpus": gpus, "links": model.links.matrix()}).to_string()
    }

    /// Registers the node as an operator does, so that it takes jobs at once.
    pub async fn register(self, connection: &mut Connection) {
        connection.call(&format!("PUT {}", self.path()), &self.topology()).await;
    }

    /// Registers the node as its agent does.
    pub async fn enlist(self, connection: &mut Connection) {
        connection.call(&format!("PUT {}?await_report=true", self.path()), &self.topology()).await;
    }

    /// Gives the node its labels, its cores and its memory.
    pub async fn label(self, connection: &mut Connection) {
        let change = json!({
            "labels": {"pool": POOLS[self.0 % POOLS.len()], "host": self.name()},
            "cpus": CPUS_PER_NODE,
            "host_memory_mib": HOST_MEMORY_MIB_PER_NODE,
        });
        connection.call(&format!("PATCH {}", self.path()), &change.to_string()).await;
    }

    /// Asks for the node's work, and returns a report that has seen every ended job's GPUs idle.
    pub async fn next_report(self, connection: &mut Connection) -> Value {
        let route = format!("GET {}/work", self.path());
        let reply = connection.call_allowing(&[UNKNOWN_NODE], &route, "").await;
        let endings = if reply.status == UNKNOWN_NODE { 0 } else { reply.json::<Work>().endings };
        json!({"instance": "first", "endings": endings})
    }

    pub async fn send_report(self, connection: &mut Connection, report: &Value) {
        let route = format!("PUT {}/report", self.path());
        connection.call_allowing(&[UNKNOWN_NODE], &route, &report.to_string()).await;
    }

    pub async fn heartbeat(self, connection: &mut Connection) {
        let report = self.next_report(connection).await;
        self.send_report(connection, &report).await;
    }
}
