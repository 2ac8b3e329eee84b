//! What each rank of a job is started with: its environment, torchrun's included, and its processors.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, TcpListener};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use tightknit_client::{Container, env};
use tightknit_topology::Topology;

pub(super) struct Seat {
    pub gpu: usize,
    pub env: BTreeMap<String, String>,
    pub cpus: Option<CpuSet>,
}

/// The seats by rank, dealt into groups of `per_group`, each of which sees only its own GPUs.
///
/// Scripts for torchrun take `LOCAL_RANK` to count up with `RANK`, so the GPUs are listed in the
/// order of their ranks.
pub(super) fn seats(
    container: &Container,
    per_group: usize,
    run_id: &str,
    topology: Option<&Topology>,
) -> io::Result<Vec<Seat>> {
    let items = |name: &str| Some(container.env.get(name)?.split(',').collect::<Vec<_>>());
    let ranks = items(env::RANKS).unwrap_or_default();
    let mut order = Vec::from_iter(0..container.gpus.len());
    order.sort_by_key(|&local| ranks.get(local).and_then(|rank| rank.parse::<usize>().ok()));
    // Rank 0 opens it for PyTorch's store, so all that can be done is to find one that is free now.
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    let (size, groups) = (order.len(), order.len().div_ceil(per_group));

    let seat = |(rank, &local): (usize, &usize)| {
        let (group, mut env) = (rank / per_group, container.env.clone());
        for &name in env::BY_LOCAL_INDEX {
            let Some(items) = items(name) else { continue };
            let own = order
                .iter()
                .skip(group * per_group)
                .take(per_group)
                .filter_map(|&local| items.get(local).copied());
            env.insert(name.into(), own.collect::<Vec<_>>().join(","));
        }
        let numbers = [
            (env::RANK, rank),
            (env::WORLD_SIZE, size),
            (env::LOCAL_RANK, rank % per_group),
            ("LOCAL_WORLD_SIZE", per_group),
            ("GROUP_RANK", group),
            ("GROUP_WORLD_SIZE", groups),
            ("ROLE_RANK", rank),
            ("ROLE_WORLD_SIZE", size),
            ("MASTER_PORT", port.into()),
            ("TORCHELASTIC_RESTART_COUNT", 0),
            ("TORCHELASTIC_MAX_RESTARTS", 0),
        ];
        let texts = [
            ("MASTER_ADDR", "127.0.0.1"),
            ("ROLE_NAME", "default"),
            ("TORCHELASTIC_RUN_ID", run_id),
        ];
        // As under torchrun: output comes as it is printed, and ranks do not each start a thread a core.
        let defaults = [("PYTHONUNBUFFERED", true), ("OMP_NUM_THREADS", size > 1)];
        let defaults = defaults
            .into_iter()
            .filter(|&(name, applies)| applies && std::env::var_os(name).is_none());
        env.extend(numbers.map(|(name, number)| (name.into(), number.to_string())));
        env.extend(
            texts
                .into_iter()
                .chain(defaults.map(|(name, _)| (name, "1")))
                .map(|(name, text)| (name.into(), text.into())),
        );
        let gpu = container.gpus[local];
        Seat { gpu, env, cpus: topology.and_then(|topology| near_cpus(topology, gpu)) }
    };
    Ok(order.iter().enumerate().map(seat).collect())
}

/// The processors near a GPU that this process may use, if there are any.
fn near_cpus(topology: &Topology, gpu: usize) -> Option<CpuSet> {
    let (gpu, allowed) = (topology.gpu(gpu)?, sched_getaffinity(Pid::from_raw(0)).ok()?);
    let near =
        (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true) && gpu.is_near_cpu(cpu));
    near.fold(None, |cpus: Option<CpuSet>, cpu| {
        let mut cpus = cpus.unwrap_or_default();
        cpus.set(cpu).ok().map(|()| cpus)
    })
}
