//! What each rank of a job is started with: its environment, torchrun's included, and its processors.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, TcpListener};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use tightknit_client::{Container, Task, env};
use tightknit_topology::Topology;

pub(super) struct Seat {
    pub rank: usize,
    pub gpu: usize,
    pub env: BTreeMap<String, String>,
    pub cpus: Option<CpuSet>,
}

/// Where rank 0 opens PyTorch's store.
pub(super) struct Master {
    address: String,
    port: u16,
}

impl Master {
    /// Rank 0 opens the port itself, so all that can be done is to find one that is free now.
    pub fn local() -> io::Result<Self> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        Ok(Self { address: Ipv4Addr::LOCALHOST.to_string(), port })
    }

    /// Every node works out the same port from the allocation's id, below those that Linux hands out.
    pub fn of(task: &Task) -> Self {
        let number = u64::from_str_radix(&task.allocation, 16).unwrap_or(0);
        Self { address: task.first_address.clone(), port: 20_000 + (number % 10_000) as u16 }
    }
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
    master: &Master,
) -> Vec<Seat> {
    let items = |name: &str| Some(container.env.get(name)?.split(',').collect::<Vec<_>>());
    let ranks = items(env::RANKS).unwrap_or_default();
    let mut order = Vec::from_iter(0..container.gpus.len());
    order.sort_by_key(|&local| ranks.get(local).and_then(|rank| rank.parse::<usize>().ok()));
    let first_rank = ranks.iter().filter_map(|rank| rank.parse().ok()).min().unwrap_or(0);
    let size = container
        .env
        .get(env::CLIQUE_SIZE)
        .and_then(|size| size.parse().ok())
        .unwrap_or(order.len());
    let groups = usize::div_ceil(size, per_group);

    let seat = |(place, &local): (usize, &usize)| {
        let (rank, mut env) = (first_rank + place, container.env.clone());
        for &name in env::BY_LOCAL_INDEX {
            let Some(items) = items(name) else { continue };
            let own = order
                .iter()
                .skip(place / per_group * per_group)
                .take(per_group)
                .filter_map(|&local| items.get(local).copied());
            env.insert(name.into(), own.collect::<Vec<_>>().join(","));
        }
        let numbers = [
            (env::RANK, rank),
            (env::WORLD_SIZE, size),
            (env::LOCAL_RANK, rank % per_group),
            ("LOCAL_WORLD_SIZE", per_group),
            ("GROUP_RANK", rank / per_group),
            ("GROUP_WORLD_SIZE", groups),
            ("ROLE_RANK", rank),
            ("ROLE_WORLD_SIZE", size),
            ("MASTER_PORT", master.port.into()),
            ("TORCHELASTIC_RESTART_COUNT", 0),
            ("TORCHELASTIC_MAX_RESTARTS", 0),
        ];
        let texts = [
            ("MASTER_ADDR", master.address.as_str()),
            ("ROLE_NAME", "default"),
            ("TORCHELASTIC_RUN_ID", container.env.get(env::CLIQUE).map_or(run_id, String::as_str)),
        ];
        // As under torchrun: output comes as it is printed, ranks do not each start a thread a core,
        // and PyTorch ends a rank whose NCCL has failed.
        let defaults = [
            ("PYTHONUNBUFFERED", true),
            ("OMP_NUM_THREADS", size > 1),
            ("TORCH_NCCL_ASYNC_ERROR_HANDLING", true),
        ];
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
        Seat { rank, gpu, env, cpus: topology.and_then(|topology| near_cpus(topology, gpu)) }
    };
    order.iter().enumerate().map(seat).collect()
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
