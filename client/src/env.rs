//! The environment of a rank: the variables' names, and the formats of their values.

/// The indices of the container's GPUs by local index, such as `0,1`.
pub const GPUS: &str = "TIGHTKNIT_GPUS";
/// The cores that the container has booked, such as `1.5`.
pub const CPUS: &str = "TIGHTKNIT_CPUS";
/// The host memory that the container has booked.
pub const HOST_MEMORY_MIB: &str = "TIGHTKNIT_HOST_MEMORY_MIB";
/// The part of its one GPU that the container has booked, such as `0.25`.
pub const GPU_FRACTION: &str = "TIGHTKNIT_GPU_FRACTION";
/// The memory of the container's fraction of a GPU, or of its MIG instance.
pub const GPU_MEMORY_MIB: &str = "TIGHTKNIT_GPU_MEMORY_MIB";
/// The same part as [`GPU_FRACTION`], under the name that every version of JAX reads.
#[doc(hidden)]
pub const JAX_MEMORY_FRACTION: &str = "XLA_PYTHON_CLIENT_MEM_FRACTION";
/// `1` if the container's GPUs are simulated.
pub const SIMULATED: &str = "TIGHTKNIT_SIMULATED";
/// The service, which hosts the clique's rendezvous: one URL, or its replicas', comma-separated.
pub const URL: &str = "TIGHTKNIT_URL";
/// The token to call the service with. An allocation's ranks need none.
pub const TOKEN: &str = "TIGHTKNIT_TOKEN";
/// A file that holds the token.
pub const TOKEN_FILE: &str = "TIGHTKNIT_TOKEN_FILE";
/// The authority of the service's certificate.
pub const CA_FILE: &str = "TIGHTKNIT_CA_FILE";
/// The client's certificate, if the service requires one.
pub const CERT_FILE: &str = "TIGHTKNIT_CERT_FILE";
/// The key of the client's certificate.
pub const KEY_FILE: &str = "TIGHTKNIT_KEY_FILE";
/// Where rank 0 hosts the rendezvous when no service does: `host:port` or `@name`.
pub const ROOT: &str = "TIGHTKNIT_ROOT";
/// The clique's name on the service.
pub const CLIQUE: &str = "TIGHTKNIT_CLIQUE";
/// The number of ranks in the clique.
pub const CLIQUE_SIZE: &str = "TIGHTKNIT_CLIQUE_SIZE";
/// The secret that admits a rank to the clique.
pub const CLIQUE_SECRET: &str = "TIGHTKNIT_CLIQUE_SECRET";
/// The rank of each local index, such as `0,1`.
pub const RANKS: &str = "TIGHTKNIT_RANKS";
/// The weights of the links between this node's ranks, as [`Devices::link_weights`] writes them.
pub const LINK_WEIGHTS: &str = "TIGHTKNIT_LINK_WEIGHTS";
/// A process's index within its container. Whoever starts the process sets it.
pub const LOCAL_RANK: &str = "LOCAL_RANK";
/// torchrun's rank, which is used if [`RANKS`] is not set.
pub const RANK: &str = "RANK";
/// torchrun's size, which is used if [`CLIQUE_SIZE`] is not set.
pub const WORLD_SIZE: &str = "WORLD_SIZE";
/// The transport of collectives: `auto`, `shm`, `tcp` or `nccl`.
pub const TRANSPORT: &str = "TIGHTKNIT_TRANSPORT";
/// The time limit for joining, and afterwards for any wait that makes no progress.
pub const TIMEOUT_SECONDS: &str = "TIGHTKNIT_TIMEOUT_SECONDS";
/// The IP address at which the other ranks reach this one.
pub const ADDRESS: &str = "TIGHTKNIT_ADDRESS";
/// The CUDA ordinal of this rank's GPU, if it differs from the local index.
pub const CUDA_DEVICE: &str = "TIGHTKNIT_CUDA_DEVICE";

/// The id of the job, such as `17` or `17_3`.
pub const JOB_ID: &str = "TIGHTKNIT_JOB_ID";
/// The name of the job.
pub const JOB_NAME: &str = "TIGHTKNIT_JOB_NAME";
/// The number of the job's attempt, from 0.
pub const ATTEMPT: &str = "TIGHTKNIT_ATTEMPT";
/// The job's index within its array.
pub const ARRAY_INDEX: &str = "TIGHTKNIT_ARRAY_INDEX";

/// Marks every process of one `tightknit run`.
pub const RUN_ID: &str = "TIGHTKNIT_RUN_ID";

/// The name of the abstract Unix socket on which a run's launcher learns which rank a clique has
/// lost. Each datagram is a rank's number. The launcher needs this because the rank that fails
/// first is often not the first to exit.
#[doc(hidden)]
pub fn launcher_socket(run_id: &str) -> String {
    format!("tightknit/run/{run_id}")
}

/// The variables that list one item for each local index.
#[doc(hidden)]
pub const BY_LOCAL_INDEX: &[&str] = &[GPUS, RANKS, CUDA_VISIBLE_DEVICES, NVIDIA_VISIBLE_DEVICES];

/// The most GPUs that a node can have. The topology crate, which is optional here, sets the limit.
const MAX_GPUS: usize = 128;
#[cfg(feature = "topology")]
const _: () = assert!(MAX_GPUS == tightknit_topology::MAX_GPUS);

const CUDA_VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const NVIDIA_VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";

/// A container's GPUs, as its environment describes them.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Devices {
    /// The GPUs' indices, by local index.
    pub gpus: Vec<usize>,
    /// The GPUs' UUIDs in the same order, if all are known.
    pub uuids: Option<Vec<String>>,
    /// Whether the GPUs are simulated.
    pub simulated: bool,
    /// The GPUs' indices in the order of their ranks.
    pub ring: Vec<usize>,
    /// The rank of the first GPU of `ring`.
    pub first_rank: usize,
}

impl Devices {
    /// The variables that give a container these GPUs and their ranks.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let indices = comma_separated(&self.gpus);
        let mut variables = Vec::new();
        if self.gpus.is_empty() {
            // An empty list hides every GPU from CUDA, and `void` from NVIDIA's container runtime.
            variables.push((CUDA_VISIBLE_DEVICES, String::new()));
            variables.push((NVIDIA_VISIBLE_DEVICES, "void".into()));
        } else if let Some(uuids) = &self.uuids {
            variables.push((CUDA_VISIBLE_DEVICES, uuids.join(",")));
            variables.push((NVIDIA_VISIBLE_DEVICES, uuids.join(",")));
        } else {
            // NVIDIA's container runtime would renumber the GPUs, so indices go to CUDA alone.
            variables.push((CUDA_VISIBLE_DEVICES, indices.clone()));
            variables.push(("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into()));
        }
        variables.push((GPUS, indices));
        let ranks = self.gpus.iter().filter_map(|&gpu| self.rank_of(gpu));
        // A container without a GPU has one rank.
        let only_rank = self.gpus.is_empty().then_some(self.first_rank);
        variables.push((RANKS, comma_separated(ranks.chain(only_rank))));
        if self.simulated {
            variables.push((SIMULATED, "1".into()));
        }
        variables
    }

    /// The value of [`LINK_WEIGHTS`]: the first rank, a colon, and for each later rank the `weight`
    /// of its GPU's link to the GPU of each rank before it.
    pub fn link_weights(&self, weight: impl Fn(usize, usize) -> u64) -> String {
        let mut weights = Vec::new();
        for (position, &later_gpu) in self.ring.iter().enumerate() {
            for &earlier_gpu in &self.ring[..position] {
                weights.push(weight(earlier_gpu, later_gpu));
            }
        }
        format!("{}:{}", self.first_rank, comma_separated(weights))
    }

    fn rank_of(&self, gpu: usize) -> Option<usize> {
        let position = self.ring.iter().position(|&other| other == gpu)?;
        Some(self.first_rank + position)
    }
}

/// Reads a value of [`LINK_WEIGHTS`]. Returns each lower rank in the container of `rank`, with the
/// weight of the link to that lower rank.
#[doc(hidden)]
pub fn weights_to_lower_ranks(value: &str, rank: usize) -> Option<Vec<(usize, u32)>> {
    let (first_rank, weights) = value.split_once(':')?;
    let first_rank: usize = first_rank.parse().ok()?;
    let position = rank.checked_sub(first_rank)?;
    if position >= MAX_GPUS {
        return None;
    }
    // The weights form a triangle: the rank at position `n` has a row of `n` weights.
    let row_start = position * position.saturating_sub(1) / 2;
    let mut row = weights.split(',').skip(row_start);
    let mut links = Vec::new();
    for lower_rank in first_rank..rank {
        let weight = row.next()?.parse().ok()?;
        links.push((lower_rank, weight));
    }
    Some(links)
}

fn comma_separated(items: impl IntoIterator<Item = impl ToString>) -> String {
    let texts: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    texts.join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rank_finds_its_own_links() {
        let devices = Devices {
            gpus: vec![1, 2, 5],
            ring: vec![1, 5, 2],
            first_rank: 8,
            ..Devices::default()
        };
        assert!(devices.variables().contains(&(RANKS, "8,10,9".into())));
        let value = devices.link_weights(|a, b| (10 * a + b) as u64);
        let rows = [8, 9, 10, 11, 7].map(|rank| weights_to_lower_ranks(&value, rank));
        assert_eq!(
            rows,
            [Some(vec![]), Some(vec![(8, 15)]), Some(vec![(8, 12), (9, 52)]), None, None]
        );
    }
}
