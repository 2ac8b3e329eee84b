//! The environment of a rank: the variables' names, and the values that take more than a number.

/// The indices of the container's GPUs by local index, such as `0,1`.
pub const GPUS: &str = "TIGHTKNIT_GPUS";
/// `1` if those GPUs are simulated.
pub const SIMULATED: &str = "TIGHTKNIT_SIMULATED";
/// The service, which hosts the clique's rendezvous: one URL, or its replicas' parted by commas.
pub const URL: &str = "TIGHTKNIT_URL";
/// The token to call it with. An allocation's ranks need none.
pub const TOKEN: &str = "TIGHTKNIT_TOKEN";
/// A file that holds that token.
pub const TOKEN_FILE: &str = "TIGHTKNIT_TOKEN_FILE";
/// The authority of the service's certificate.
pub const CA_FILE: &str = "TIGHTKNIT_CA_FILE";
/// The client's certificate, where the service wants one.
pub const CERT_FILE: &str = "TIGHTKNIT_CERT_FILE";
/// That certificate's key.
pub const KEY_FILE: &str = "TIGHTKNIT_KEY_FILE";
/// Where rank 0 hosts the rendezvous instead: `host:port` or `@name`.
pub const ROOT: &str = "TIGHTKNIT_ROOT";
/// The clique's name on the service.
pub const CLIQUE: &str = "TIGHTKNIT_CLIQUE";
/// The number of ranks in the clique.
pub const CLIQUE_SIZE: &str = "TIGHTKNIT_CLIQUE_SIZE";
/// What admits a rank to the clique.
pub const CLIQUE_SECRET: &str = "TIGHTKNIT_CLIQUE_SECRET";
/// The rank of each local index, such as `0,1`.
pub const RANKS: &str = "TIGHTKNIT_RANKS";
/// The weights of the links between this node's ranks, as [`Devices::link_weights`] writes them.
pub const LINK_WEIGHTS: &str = "TIGHTKNIT_LINK_WEIGHTS";
/// A process's index within its container. Whoever starts the process sets it.
pub const LOCAL_RANK: &str = "LOCAL_RANK";
/// torchrun's rank, which counts where [`RANKS`] is not set.
pub const RANK: &str = "RANK";
/// torchrun's size, which counts where [`CLIQUE_SIZE`] is not set.
pub const WORLD_SIZE: &str = "WORLD_SIZE";
/// `auto`, `shm`, `tcp` or `nccl`.
pub const TRANSPORT: &str = "TIGHTKNIT_TRANSPORT";
/// How long joining may take, and then any wait in which nothing moves.
pub const TIMEOUT_SECONDS: &str = "TIGHTKNIT_TIMEOUT_SECONDS";
/// The IP address at which the other ranks reach this one.
pub const ADDRESS: &str = "TIGHTKNIT_ADDRESS";
/// The CUDA ordinal of this rank's GPU, where that is not its local index.
pub const CUDA_DEVICE: &str = "TIGHTKNIT_CUDA_DEVICE";

/// Marks every process of one `tightknit run`.
pub const RUN_ID: &str = "TIGHTKNIT_RUN_ID";

/// The abstract Unix socket at which that run's launcher hears which rank a clique has lost, as a
/// datagram of its number. The rank that fails first is often not the first to exit.
#[doc(hidden)]
pub fn launcher_socket(run_id: &str) -> String {
    format!("tightknit/run/{run_id}")
}

/// The variables that list one item for each local index.
#[doc(hidden)]
pub const BY_LOCAL_INDEX: &[&str] = &[GPUS, RANKS, CUDA_VISIBLE_DEVICES, NVIDIA_VISIBLE_DEVICES];

const CUDA_VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const NVIDIA_VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";

/// A container's GPUs, as its variables tell of them.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Devices {
    /// Their indices, by local index.
    pub gpus: Vec<usize>,
    /// Their UUIDs in the same order, if all are known.
    pub uuids: Option<Vec<String>>,
    /// Whether they are simulated.
    pub simulated: bool,
    /// The same indices in the order of their ranks.
    pub ring: Vec<usize>,
    /// The rank of the first in that order.
    pub first_rank: usize,
}

impl Devices {
    /// The variables that give a container these GPUs and their ranks.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let indices = listed(self.gpus.iter());
        let mut variables = match &self.uuids {
            Some(uuids) => vec![
                (CUDA_VISIBLE_DEVICES, uuids.join(",")),
                (NVIDIA_VISIBLE_DEVICES, uuids.join(",")),
            ],
            // NVIDIA's container runtime would renumber the GPUs, so indices go to CUDA alone.
            None => vec![
                (CUDA_VISIBLE_DEVICES, indices.clone()),
                ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into()),
            ],
        };
        let places =
            self.gpus.iter().filter_map(|gpu| self.ring.iter().position(|other| other == gpu));
        variables.extend([
            (GPUS, indices),
            (RANKS, listed(places.map(|place| self.first_rank + place))),
        ]);
        variables.extend(self.simulated.then(|| (SIMULATED, "1".into())));
        variables
    }

    /// The value of [`LINK_WEIGHTS`]: the first rank, a colon, and for each later rank the `weight`
    /// of its GPU's link to that of each rank before it.
    pub fn link_weights(&self, weight: impl Fn(usize, usize) -> u64) -> String {
        let pairs =
            (0..self.ring.len()).flat_map(|later| (0..later).map(move |earlier| (earlier, later)));
        format!(
            "{}:{}",
            self.first_rank,
            listed(pairs.map(|(a, b)| weight(self.ring[a], self.ring[b])))
        )
    }
}

/// Reads from [`LINK_WEIGHTS`] each lower rank on the node of `rank`, with the weight of the link to it.
#[doc(hidden)]
pub fn weights_to_lower_ranks(value: &str, rank: usize) -> Option<Vec<(usize, u32)>> {
    let (first, weights) = value.split_once(':')?;
    let first: usize = first.parse().ok()?;
    let place = rank.checked_sub(first).filter(|&place| place < tightknit_topology::MAX_GPUS)?;
    let mut row = weights.split(',').skip(place * place.saturating_sub(1) / 2);
    (first..rank).map(|lower| Some((lower, row.next()?.parse().ok()?))).collect()
}

fn listed(items: impl Iterator<Item = impl ToString>) -> String {
    items.map(|item| item.to_string()).collect::<Vec<_>>().join(",")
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
