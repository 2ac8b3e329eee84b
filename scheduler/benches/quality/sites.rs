//! Three clusters of about a thousand GPUs, with their NICs and their fabrics.

use std::sync::Arc;

use serde_json::json;
use tightknit_scheduler::simulation::{Fleet, Machines};
use tightknit_topology::{Domains, Topology};

/// A cluster.
pub struct Site {
    pub name: &'static str,
    pub fleet: Fleet,
    pub domains: Arc<Domains>,
    pub pools: Vec<Pool>,
}

/// The nodes of one model.
#[derive(Clone, Copy)]
pub struct Pool {
    pub machine: Machine,
    racks: usize,
    nodes_per_rack: usize,
    racks_per_spine: usize,
    /// The level of a rack: `nvlink` or `rack`.
    rack_level: &'static str,
}

#[derive(Clone, Copy)]
pub struct Machine {
    pub model: &'static str,
    pub gpus: usize,
    /// How many neighbouring GPUs have the same nearest NIC.
    gpus_per_nic: usize,
    /// The link between two GPUs, as `nvidia-smi topo -m` names it.
    link: fn(usize, usize) -> String,
}

const H100: Machine =
    Machine { model: "H100", gpus: 8, gpus_per_nic: 1, link: |_, _| "NV18".into() };
const GB200: Machine =
    Machine { model: "GB200", gpus: 4, gpus_per_nic: 1, link: |_, _| "NV18".into() };
const A100: Machine =
    Machine { model: "A100", gpus: 8, gpus_per_nic: 2, link: |_, _| "NV12".into() };
const V100: Machine = Machine { model: "V100", gpus: 8, gpus_per_nic: 2, link: mesh_link };
const L40S: Machine = Machine { model: "L40S", gpus: 4, gpus_per_nic: 4, link: pcie_link };

impl Site {
    pub fn all() -> [Self; 3] {
        let pool = |machine, racks| Pool {
            machine,
            racks,
            nodes_per_rack: 16,
            racks_per_spine: 4,
            rack_level: "rack",
        };
        let nvl72 = Pool {
            machine: GB200,
            racks: 16,
            nodes_per_rack: 18,
            racks_per_spine: 8,
            rack_level: "nvlink",
        };
        [
            Self::new("NVSwitch", vec![pool(H100, 8)]),
            Self::new("NVL72", vec![nvl72]),
            Self::new("mixed", vec![pool(H100, 3), pool(A100, 3), pool(V100, 1), pool(L40S, 2)]),
        ]
    }

    fn new(name: &'static str, pools: Vec<Pool>) -> Self {
        let mut machines = Machines::default();
        let mut node_list = String::from("name,gpus,model\n");
        let mut domains = Vec::new();
        for pool in &pools {
            let Machine { model, gpus, .. } = pool.machine;
            machines.set(model, pool.machine.topology());
            let racks = numbered(&model.to_lowercase(), pool.racks);
            for rack in &racks {
                let nodes = numbered(rack, pool.nodes_per_rack);
                node_list.extend(nodes.iter().map(|node| format!("{node},{gpus},{model}\n")));
                domains.push(json!({"name": rack, "level": pool.rack_level, "nodes": nodes}));
            }
            for racks in racks.chunks(pool.racks_per_spine) {
                let spine = format!("spine-{}", racks[0]);
                domains.push(json!({"name": spine, "level": "spine", "domains": racks}));
            }
        }
        let fleet = Fleet::parse(node_list.as_bytes(), &machines).unwrap();
        let document = json!({"domains": domains}).to_string();
        let (domains, _warnings) = Domains::parse(document.as_bytes()).unwrap();
        Self { name, fleet, domains: Arc::new(domains), pools }
    }

    pub fn largest_node_gpus(&self) -> usize {
        self.pools.iter().map(|pool| pool.machine.gpus).max().unwrap()
    }
}

impl Pool {
    pub fn gpus(&self) -> usize {
        self.racks * self.nodes_per_rack * self.machine.gpus
    }
}

impl Machine {
    /// Reads the machine's matrix, as `nvidia-smi topo -m` would print it.
    fn topology(&self) -> Topology {
        let nics = self.gpus / self.gpus_per_nic;
        let gpu_names = (0..self.gpus).map(|gpu| format!("GPU{gpu}"));
        let names: Vec<String> =
            gpu_names.chain((0..nics).map(|nic| format!("NIC{nic}"))).collect();
        let mut matrix = format!("\t{}\n", names.join("\t"));
        for (row, name) in names.iter().enumerate() {
            let cells: Vec<String> =
                (0..names.len()).map(|column| self.cell(row, column)).collect();
            matrix += &format!("{name}\t{}\n", cells.join("\t"));
        }
        tightknit_topology::parse(matrix.as_bytes()).unwrap().topology
    }

    /// A cell of the matrix, in which the NICs follow the GPUs.
    fn cell(&self, row: usize, column: usize) -> String {
        let first = row.min(column);
        let second = row.max(column);
        if first == second {
            "X".into()
        } else if second < self.gpus {
            (self.link)(first, second)
        } else if first < self.gpus && first / self.gpus_per_nic == second - self.gpus {
            "PXB".into()
        } else {
            "SYS".into()
        }
    }
}

fn mesh_link(a: usize, b: usize) -> String {
    Topology::simulated_mesh().link(a, b).unwrap().kind().to_string()
}

fn pcie_link(a: usize, b: usize) -> String {
    if a / 2 == b / 2 { "PIX".into() } else { "PXB".into() }
}

fn numbered(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{prefix}-{number:02}")).collect()
}
