//! The environment variables with which a gang's pods find each other.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use tightknit_client::{Allocation, Container, env};

/// A gang takes two ports from here up, below the range of NodePorts: one for PyTorch's
/// rendezvous, and the next for the clique's. Gangs on one host's network need different ones.
const FIRST_PORT: u16 = 20_000;
const PORT_PAIRS: u32 = 4500;

/// The variables of the pod at `index`, for torchrun, `torch.distributed` and a clique.
///
/// The kubelet chooses the GPUs, so ranks follow the local indices. Rank 0 hosts the clique's
/// rendezvous, so the pods need no access to the service.
pub fn pod_variables(
    allocation: &Allocation,
    index: usize,
    container: &Container,
    leader_host: &str,
) -> BTreeMap<String, String> {
    let pod_count = allocation.containers.len();
    let gpus_per_pod = container.gpus.len();
    let world_size = pod_count * gpus_per_pod;
    let first_rank = index * gpus_per_pod;
    let ranks: Vec<String> =
        (first_rank..first_rank + gpus_per_pod).map(|rank| rank.to_string()).collect();
    let master_port = master_port(&allocation.id);
    let clique_secret = container.env.get(env::CLIQUE_SECRET).cloned().unwrap_or_default();

    let mut variables = vec![
        (env::ROOT, host_and_port(leader_host, master_port + 1)),
        (env::CLIQUE_SECRET, clique_secret),
        (env::CLIQUE_SIZE, world_size.to_string()),
        (env::RANKS, ranks.join(",")),
        (env::WORLD_SIZE, world_size.to_string()),
        ("MASTER_ADDR", leader_host.into()),
        ("MASTER_PORT", master_port.to_string()),
        ("PET_MASTER_ADDR", leader_host.into()),
        ("PET_MASTER_PORT", master_port.to_string()),
        ("PET_NNODES", pod_count.to_string()),
        ("PET_NODE_RANK", index.to_string()),
        ("PET_NPROC_PER_NODE", gpus_per_pod.to_string()),
    ];
    if gpus_per_pod == 1 {
        variables.push((env::RANK, index.to_string()));
        variables.push((env::LOCAL_RANK, "0".into()));
    }
    variables.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

/// The first of a gang's two ports, from a hash of its allocation's id. Two gangs can collide.
fn master_port(allocation_id: &str) -> u16 {
    let mut pair = 0;
    for byte in allocation_id.bytes() {
        pair = (pair * 31 + u32::from(byte)) % PORT_PAIRS;
    }
    FIRST_PORT + 2 * pair as u16
}

/// Puts an IPv6 address in brackets.
fn host_and_port(host: &str, port: u16) -> String {
    match host.parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, port).to_string(),
        Err(_) => format!("{host}:{port}"),
    }
}
