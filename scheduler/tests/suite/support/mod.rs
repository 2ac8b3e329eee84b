//! Machines for the solver's tests.

pub mod driver;
#[allow(dead_code, reason = "the benchmark uses the rest")]
pub mod job_driver;
pub mod mixed;
pub mod racks;

use proptest::test_runner::{Config, RngSeed};
use serde_json::json;
use tightknit_scheduler::GpuSet;
use tightknit_topology::{LinkType, Topology};

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(7450),
        failure_persistence: None,
        max_shrink_iters: 20,
        ..Config::default()
    }
}

pub fn set(list: &str) -> GpuSet {
    list.parse().unwrap()
}

pub fn machine(count: usize, link: impl Fn(usize, usize) -> &'static str) -> Topology {
    Topology::from_links(count, |a, b| link(a, b).parse().unwrap()).unwrap()
}

/// Each level is a group size and the link within such a group; the rest cross sockets.
pub fn tree(count: usize, levels: &[(usize, &'static str)]) -> Topology {
    machine(count, |a, b| {
        levels.iter().find(|(size, _)| a / size == b / size).map_or("SYS", |level| level.1)
    })
}

pub fn pairs_on_two_sockets() -> Topology {
    tree(8, &[(2, "NV4"), (4, "NODE")])
}

pub fn meshes(count: usize) -> Topology {
    let mesh = Topology::simulated_mesh();
    let link = |a: usize, b: usize| {
        if a / 8 == b / 8 { mesh.link(a % 8, b % 8).unwrap().kind() } else { LinkType::CrossSocket }
    };
    Topology::from_links(count * 8, link).unwrap()
}

pub fn random_links(count: usize, labels: &[&str], rng: &mut fastrand::Rng) -> Topology {
    Topology::from_links(count, |_, _| rng.choice(labels).unwrap().parse().unwrap()).unwrap()
}

/// The same machine with GPU `order[i]` as GPU `i`.
pub fn renumbered(topology: &Topology, order: &[usize]) -> Topology {
    Topology::from_links(order.len(), |a, b| topology.link(order[a], order[b]).unwrap().kind())
        .unwrap()
}

pub fn shuffled(count: usize, rng: &mut fastrand::Rng) -> Vec<usize> {
    let mut order: Vec<usize> = (0..count).collect();
    rng.shuffle(&mut order);
    order
}

pub fn with_numa_and_nic(topology: &Topology, numa: &[usize], to_nic: &[&str]) -> Topology {
    let mut document = serde_json::to_value(topology).unwrap();
    for (gpu, numa) in numa.iter().enumerate() {
        document["gpus"][gpu]["numa"] = json!(numa);
    }
    document["nics"] = json!([{"name": "NIC0"}]);
    document["nic_links"] = json!([to_nic]);
    serde_json::from_value(document).unwrap()
}

/// The same machine with some NICs. One that `is_near` a GPU shares its PCIe switch.
pub fn with_nics(
    topology: &Topology,
    count: usize,
    is_near: impl Fn(usize, usize) -> bool,
) -> Topology {
    let mut document = serde_json::to_value(topology).unwrap();
    let nic = |nic| json!({"name": format!("NIC{nic}"), "device": format!("mlx5_{nic}")});
    let path = |nic, gpu| if is_near(nic, gpu) { "PIX" } else { "SYS" };
    let paths = |nic| Vec::from_iter((0..topology.gpu_count()).map(|gpu| path(nic, gpu)));
    document["nics"] = (0..count).map(nic).collect();
    document["nic_links"] = (0..count).map(paths).collect();
    serde_json::from_value(document).unwrap()
}

pub fn with_random_weights(topology: &Topology, most: u32, rng: &mut fastrand::Rng) -> Topology {
    let mut document = serde_json::to_value(topology).unwrap();
    for (a, b, _) in topology.links() {
        let weight = rng.u32(0..=most);
        document["weights"][a][b] = json!(weight);
        document["weights"][b][a] = json!(weight);
    }
    serde_json::from_value(document).unwrap()
}

pub fn subsets(of: &[usize], size: usize) -> Vec<Vec<usize>> {
    let masks = (0u32..1 << of.len()).filter(|mask| mask.count_ones() as usize == size);
    masks
        .map(|mask| (0..of.len()).filter(|at| mask >> at & 1 == 1).map(|at| of[at]).collect())
        .collect()
}

pub fn pairs(gpus: &[usize]) -> impl Iterator<Item = (usize, usize)> {
    (0..gpus.len()).flat_map(move |i| (0..i).map(move |j| (gpus[j], gpus[i])))
}

pub fn cost(topology: &Topology, gpus: &[usize]) -> u64 {
    pairs(gpus).map(|(a, b)| u64::from(topology.link(a, b).unwrap().weight())).sum()
}

pub fn nvlink_connects(topology: &Topology, gpus: &[usize]) -> bool {
    let mut reached = vec![gpus[0]];
    let linked = |a, b| topology.link(a, b).is_some_and(|link| link.path().nvlinks() > 0);
    while let Some(&next) =
        gpus.iter().find(|gpu| !reached.contains(gpu) && reached.iter().any(|&r| linked(r, **gpu)))
    {
        reached.push(next);
    }
    reached.len() == gpus.len()
}

/// The same machine with one field of each GPU set.
pub fn with_gpu_field(
    topology: &Topology,
    field: &str,
    value: impl Fn(usize) -> serde_json::Value,
) -> Topology {
    let mut document = serde_json::to_value(topology).unwrap();
    for gpu in 0..topology.gpu_count() {
        document["gpus"][gpu][field] = value(gpu);
    }
    serde_json::from_value(document).unwrap()
}

pub fn of_model(topology: &Topology, model: &str) -> Topology {
    with_gpu_field(topology, "model", |_| json!(model))
}

/// The same machine with this much memory on each GPU.
pub fn with_memory(topology: &Topology, memory_mib: u32) -> Topology {
    with_gpu_field(topology, "memory_mib", |_| json!(memory_mib))
}

/// The same machine with its first two GPUs in MIG mode. Each has a `3g.40gb`, and two `1g.10gb`.
/// Their UUIDs run from `MIG-0-0` to `MIG-1-2`.
pub fn with_mig(topology: &Topology) -> Topology {
    let instances = |gpu: usize| {
        let sizes = [("3g.40gb", 40_960), ("1g.10gb", 10_240), ("1g.10gb", 10_240)];
        let of_gpu = sizes.iter().enumerate().filter(|_| gpu < 2);
        let instances = of_gpu.map(|(number, (profile, memory_mib))| {
            json!({"profile": profile, "uuid": format!("MIG-{gpu}-{number}"), "memory_mib": memory_mib})
        });
        instances.collect()
    };
    with_gpu_field(&with_memory(topology, 81_920), "mig_instances", instances)
}
