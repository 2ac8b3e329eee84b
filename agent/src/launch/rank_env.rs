//! What each rank is started with: its environment, torchrun's variables included, and its CPUs.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, TcpListener};

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use tightknit_client::{Container, Task, env};
use tightknit_topology::Topology;

/// A task's master port is in this range, below the ports that Linux hands out.
const FIRST_TASK_PORT: u16 = 20_000;
const TASK_PORTS: u64 = 10_000;

type Variables = BTreeMap<String, String>;

/// How to start one rank.
pub(crate) struct RankSpec {
    pub rank: usize,
    pub gpu: usize,
    pub env: Variables,
    /// The CPUs to pin the rank to, if any.
    pub cpus: Option<CpuSet>,
}

/// `MASTER_ADDR` and `MASTER_PORT`: where rank 0 opens PyTorch's store.
pub(crate) struct Master {
    address: String,
    port: String,
}

impl Master {
    /// For ranks that are all on this machine. Rank 0 opens the port itself, so all that can be
    /// done is to find one that is free at present.
    pub fn on_loopback() -> io::Result<Self> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        Ok(Self { address: Ipv4Addr::LOCALHOST.to_string(), port: port.to_string() })
    }

    /// For the ranks of a task. Unless the task's own variables say otherwise, every node works out
    /// the same port from the allocation's id.
    pub fn of_task(task: &Task) -> Self {
        let allocation = u64::from_str_radix(&task.allocation, 16).unwrap_or(0);
        let port = FIRST_TASK_PORT + (allocation % TASK_PORTS) as u16;
        let given = |name: &str| task.launch.env.get(name).cloned();
        Self {
            address: given("MASTER_ADDR").unwrap_or_else(|| task.first_address.clone()),
            port: given("MASTER_PORT").unwrap_or_else(|| port.to_string()),
        }
    }
}

/// How a run's ranks are laid out on its GPUs.
///
/// The ranks are dealt into groups, each of which sees only its own GPUs. A group is what the user
/// asked for as a container, and what torchrun calls a node.
pub(crate) struct RankLayout<'a> {
    pub gpus_per_group: usize,
    pub run_id: String,
    /// This machine's topology. Without it, the ranks are not pinned.
    pub topology: Option<&'a Topology>,
    pub master: Master,
    /// Whether the user has set the variable of this name.
    pub is_set: &'a dyn Fn(&str) -> bool,
}

impl RankLayout<'_> {
    /// The ranks of a granted container, in ascending order.
    ///
    /// Scripts for torchrun expect `LOCAL_RANK` to count up with `RANK`, so each group's GPUs are
    /// listed in the order of their ranks.
    pub fn ranks_of(&self, container: &Container) -> Vec<RankSpec> {
        let local_indices = local_indices_by_rank(container);
        let first_rank = local_indices.first().and_then(|&index| granted_rank(container, index));
        let first_rank = first_rank.unwrap_or(0);
        let clique_size = container.env.get(env::CLIQUE_SIZE).and_then(|size| size.parse().ok());
        let world_size = clique_size.unwrap_or(container.gpus.len());

        if container.gpus.is_empty() {
            let index = granted_rank(container, 0).unwrap_or(0);
            return vec![self.process_of(container, index, world_size)];
        }

        let mut ranks = Vec::new();
        for group in local_indices.chunks(self.gpus_per_group) {
            let group_env = group_env(container, group);
            for &local_index in group {
                let rank = first_rank + ranks.len();
                let gpu = container.gpus[local_index];
                let mut env = group_env.clone();
                self.add_torchrun_variables(&mut env, rank, world_size);
                add_torchrun_defaults(&mut env, world_size, self.is_set);
                let cpus = self.topology.and_then(|topology| cpus_near(topology, &[gpu]));
                ranks.push(RankSpec { rank, gpu, env, cpus });
            }
        }
        ranks
    }

    /// One process for each group of a granted container.
    pub fn groups_of(&self, container: &Container) -> Vec<RankSpec> {
        let local_indices = local_indices_by_rank(container);
        let groups = local_indices.chunks(self.gpus_per_group);
        let count = groups.len();
        let process_of_group = |(index, group): (usize, &[usize])| {
            let mut part = container.clone();
            part.gpus = group.iter().map(|&local_index| container.gpus[local_index]).collect();
            part.env = group_env(container, group);
            self.process_of(&part, index, count)
        };
        groups.enumerate().map(process_of_group).collect()
    }

    /// The one process of the container at `index` of `count`. It has the number of the container's
    /// first rank, and the variables that torchrun reads in place of its flags.
    pub fn process_of(&self, container: &Container, index: usize, count: usize) -> RankSpec {
        let mut env = container.env.clone();
        let gpus = container.gpus.len().max(1);
        let Master { address, port } = &self.master;
        let values = [
            ("NNODES", count.to_string()),
            ("NODE_RANK", index.to_string()),
            ("NPROC_PER_NODE", gpus.to_string()),
            ("MASTER_ADDR", address.clone()),
            ("MASTER_PORT", port.clone()),
        ];
        for (name, value) in values {
            let for_torchrun = format!("PET_{name}");
            if !(self.is_set)(&for_torchrun) {
                env.insert(for_torchrun, value.clone());
            }
            env.insert(name.into(), value);
        }
        add_torchrun_defaults(&mut env, 1, self.is_set);
        let cpus = self.topology.and_then(|topology| cpus_near(topology, &container.gpus));
        let gpu = container.gpus.first().copied().unwrap_or(0);
        RankSpec { rank: index * gpus, gpu, env, cpus }
    }

    fn add_torchrun_variables(&self, variables: &mut Variables, rank: usize, world_size: usize) {
        let numbers = [
            (env::RANK, rank),
            (env::WORLD_SIZE, world_size),
            (env::LOCAL_RANK, rank % self.gpus_per_group),
            ("LOCAL_WORLD_SIZE", self.gpus_per_group),
            ("GROUP_RANK", rank / self.gpus_per_group),
            ("GROUP_WORLD_SIZE", world_size.div_ceil(self.gpus_per_group)),
            ("ROLE_RANK", rank),
            ("ROLE_WORLD_SIZE", world_size),
            ("TORCHELASTIC_RESTART_COUNT", 0),
            ("TORCHELASTIC_MAX_RESTARTS", 0),
        ];
        for (name, number) in numbers {
            variables.insert(name.into(), number.to_string());
        }
        // The clique's name is the same on all nodes, and this machine's run id is not.
        let run_id = variables.get(env::CLIQUE).unwrap_or(&self.run_id).clone();
        variables.insert("TORCHELASTIC_RUN_ID".into(), run_id);
        variables.insert("MASTER_ADDR".into(), self.master.address.clone());
        variables.insert("MASTER_PORT".into(), self.master.port.clone());
        variables.insert("ROLE_NAME".into(), "default".into());
    }
}

/// The positions of a container's GPUs in its lists, in the order of their ranks.
fn local_indices_by_rank(container: &Container) -> Vec<usize> {
    let mut local_indices: Vec<usize> = (0..container.gpus.len()).collect();
    local_indices.sort_by_cached_key(|&local_index| granted_rank(container, local_index));
    local_indices
}

fn granted_rank(container: &Container, local_index: usize) -> Option<usize> {
    list_variable(container, env::RANKS)?.get(local_index)?.parse().ok()
}

/// The container's variables, with each list by local index cut down to the GPUs of one group.
fn group_env(container: &Container, local_indices: &[usize]) -> Variables {
    let mut variables = container.env.clone();
    for &name in env::BY_LOCAL_INDEX {
        let Some(items) = list_variable(container, name) else { continue };
        let group_items: Vec<&str> =
            local_indices.iter().filter_map(|&index| items.get(index).copied()).collect();
        variables.insert(name.into(), group_items.join(","));
    }
    variables
}

/// The items of one of the container's comma-separated variables.
fn list_variable<'a>(container: &'a Container, name: &str) -> Option<Vec<&'a str>> {
    Some(container.env.get(name)?.split(',').collect())
}

/// Sets to 1 what torchrun does, unless the user has set the variable.
fn add_torchrun_defaults(
    variables: &mut Variables,
    world_size: usize,
    is_set: &dyn Fn(&str) -> bool,
) {
    let mut set_default = |name: &str| {
        if !is_set(name) {
            variables.insert(name.into(), "1".into());
        }
    };
    // Output comes as it is printed.
    set_default("PYTHONUNBUFFERED");
    // PyTorch ends a rank whose NCCL has failed.
    set_default("TORCH_NCCL_ASYNC_ERROR_HANDLING");
    if world_size > 1 {
        // The ranks do not each start a thread for every core.
        set_default("OMP_NUM_THREADS");
    }
}

/// The CPUs near any of some GPUs that this process may use, if there are any.
fn cpus_near(topology: &Topology, gpus: &[usize]) -> Option<CpuSet> {
    let is_near =
        |cpu| gpus.iter().filter_map(|&gpu| topology.gpu(gpu)).any(|gpu| gpu.is_near_cpu(cpu));
    let allowed = sched_getaffinity(Pid::from_raw(0)).ok()?;
    let mut near = CpuSet::new();
    for cpu in 0..CpuSet::count() {
        if allowed.is_set(cpu) == Ok(true) && is_near(cpu) {
            near.set(cpu).ok()?;
        }
    }
    if near == CpuSet::new() { None } else { Some(near) }
}
