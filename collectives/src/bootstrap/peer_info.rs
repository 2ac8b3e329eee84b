//! What a rank tells the others about itself, and what follows from that of all ranks together.

use std::collections::{BTreeSet, HashMap};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use super::listener::ListenAddress;
use crate::host::SpinPolicy;
use crate::options::JoinOptions;
use crate::tree::Trees;

/// Ranks of different releases send this to each other, so its serde names and shapes are fixed.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    #[serde(rename = "door")]
    pub(super) listener: ListenAddress,
    /// The kernel's boot id, which is the same in all containers of a host.
    host: String,
    /// The processors that the rank may run on, as inclusive ranges `(first, last)`.
    cpus: Vec<(usize, usize)>,
    /// How many processors' worth of time the rank's container has, if that is less than `cpus`.
    cpu_quota: Option<usize>,
    /// `(rank, weight)` for the link to each lower rank on the same node.
    link_weights: Vec<(usize, u32)>,
}

impl PeerInfo {
    pub(super) fn of_this_rank(options: &JoinOptions, listener: ListenAddress) -> Self {
        let cpus = allowed_cpus();
        let runs = cpus.chunk_by(|cpu, next| cpu + 1 == *next);
        let cpu_quota = match std::thread::available_parallelism() {
            Ok(parallelism) if parallelism.get() < cpus.len() => Some(parallelism.get()),
            _ => None,
        };
        Self {
            listener,
            host: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            cpus: runs.map(|run| (run[0], run[run.len() - 1])).collect(),
            cpu_quota,
            link_weights: options.link_weights.clone(),
        }
    }

    fn cpus(&self) -> impl Iterator<Item = usize> {
        self.cpus.iter().flat_map(|&(first, last)| first..=last.min(CpuSet::count()))
    }
}

fn allowed_cpus() -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect()
}

/// How `rank` should wait. It yields if the ranks that compete for its processors, itself included,
/// outnumber the processors that they have.
pub(crate) fn spin_policy(rank: usize, peers: &[PeerInfo]) -> SpinPolicy {
    let own = &peers[rank];
    let own_cpus: BTreeSet<usize> = own.cpus().collect();
    let mut competitors = 0;
    let mut their_cpus = BTreeSet::new();
    for peer in peers {
        if peer.host == own.host && peer.cpus().any(|cpu| own_cpus.contains(&cpu)) {
            competitors += 1;
            their_cpus.extend(peer.cpus());
        }
    }
    let processors = own.cpu_quota.unwrap_or(their_cpus.len());
    if competitors > processors { SpinPolicy::Yield } else { SpinPolicy::Spin }
}

/// The clique's link graph, as `rank` sees it.
pub(crate) fn trees(rank: usize, peers: &[PeerInfo]) -> Trees {
    let mut weights = HashMap::new();
    for (higher, peer) in peers.iter().enumerate() {
        for &(lower, weight) in &peer.link_weights {
            weights.insert((lower, higher), weight);
        }
    }
    let hosts = peers.iter().map(|peer| peer.host.clone()).collect();
    Trees::new(rank, hosts, weights)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(host: &str, cpus: (usize, usize), cpu_quota: Option<usize>) -> PeerInfo {
        PeerInfo {
            listener: ListenAddress::default(),
            host: host.into(),
            cpus: vec![cpus],
            cpu_quota,
            link_weights: Vec::new(),
        }
    }

    #[test]
    fn ranks_spin_only_where_each_has_a_processor() {
        let cases = [
            (vec![peer("a", (0, 1), None); 2], SpinPolicy::Spin),
            (vec![peer("a", (0, 1), None); 3], SpinPolicy::Yield),
            (vec![peer("a", (0, 63), Some(2)); 3], SpinPolicy::Yield),
            (
                vec![peer("a", (0, 0), None), peer("a", (1, 1), None), peer("b", (0, 0), None)],
                SpinPolicy::Spin,
            ),
            (
                vec![peer("a", (0, 0), None), peer("a", (0, 0), None), peer("a", (1, 9), None)],
                SpinPolicy::Yield,
            ),
        ];
        for (index, (peers, expected)) in cases.into_iter().enumerate() {
            assert_eq!(spin_policy(0, &peers), expected, "case {index}");
        }
    }

    #[test]
    fn peer_info_keeps_its_released_form() {
        let released = b"\x85\xA4door\x82\xA5local\xC0\xA3tcp\xC0\xA4host\xA1a\
                         \xA4cpus\x91\x92\x00\x01\xA9cpu_quota\xC0\xAClink_weights\x90";
        assert_eq!(rmp_serde::to_vec_named(&peer("a", (0, 1), None)).unwrap(), released);
    }
}
