//! What a demand asks of the cluster, and of each node.

use std::sync::Arc;
use std::time::Duration;

use crate::cluster::allocation::millis;
use crate::cluster::node::{Model, Node};
use crate::cluster::{
    AllocationSpec, Conditions, Level, NodeCapacity, NodeFilter, NodeName, Owner,
};
use crate::solver::{Load, Packing};
use crate::{GpuSet, NoFit, Policy, Request, Require};

/// All of a demand that decides where it fits.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Ask {
    pub gpus: usize,
    pub containers: usize,
    pub policy: Policy,
    pub links: Option<Require>,
    pub conditions: Vec<Arc<Conditions>>,
    pub mix_models: bool,
    pub node: Option<NodeName>,
    /// For pods: the only nodes that will do.
    pub rooms: Option<Arc<NodeFilter>>,
    /// While it holds out: the level that will do, and the cost.
    pub ideal: Option<(Level, u64)>,
}

impl Ask {
    /// What the demand cannot do without.
    pub fn of(demand: &AllocationSpec) -> Self {
        Self {
            gpus: demand.gpus,
            containers: demand.containers,
            policy: demand.policy,
            links: demand.require,
            conditions: Vec::from_iter(demand.needs.clone()),
            mix_models: demand.mix_models,
            node: demand.node.clone(),
            rooms: demand.pods.as_ref().map(|pods| Arc::clone(&pods.rooms)),
            ideal: None,
        }
    }

    pub fn total_gpus(&self) -> usize {
        self.gpus * self.containers
    }

    /// The widest level that will do.
    pub fn level(&self) -> Level {
        let needed = self.conditions.iter().filter_map(|conditions| conditions.level);
        let ideal = self.ideal.filter(|_| self.containers > 1).map(|(level, _)| level);
        needed.chain(ideal).min().unwrap_or(Level::Anywhere)
    }

    /// The question whether a node holds all the containers.
    pub fn all_on_a_node(&self, family: Option<Family>, linked: bool) -> Need {
        let ideal_cost = self.ideal.map(|(_, cost)| cost);
        Need {
            policy: self.policy,
            together: Some((self.containers, linked)),
            ideal_cost,
            ..self.some_on_a_node(family)
        }
    }

    /// The question how many of them it holds.
    pub fn some_on_a_node(&self, family: Option<Family>) -> Need {
        let (gpus, links, conditions) = (self.gpus, self.links, self.conditions.clone());
        Need {
            gpus,
            policy: Policy::Pack,
            links,
            conditions,
            family,
            rooms: self.rooms.clone(),
            together: None,
            ideal_cost: None,
        }
    }

    /// The question that a node must answer for the ask to have any use for it.
    pub fn least_on_a_node(&self) -> Need {
        match self.containers {
            1 => self.all_on_a_node(None, self.level() == Level::Nvlink),
            _ => self.some_on_a_node(None),
        }
    }
}

/// GPUs that one gang may have together. Real ones sort first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Family {
    pub simulated: bool,
    /// `None` is any model.
    pub model: Option<Model>,
}

impl Family {
    pub(super) fn of(simulated: bool, model: Model) -> Self {
        Self { simulated, model: Some(model) }
    }
}

/// Which GPUs count as free.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Basis {
    /// Those that nobody holds or has a claim on.
    Open,
    /// Those and the reserved ones.
    ReservedToo,
    /// All on open nodes, ranked by how soon they are free.
    Soonest,
    /// All, on cordoned nodes too.
    Empty,
}

/// One question to a node.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Need {
    pub gpus: usize,
    pub policy: Policy,
    pub links: Option<Require>,
    pub conditions: Vec<Arc<Conditions>>,
    pub family: Option<Family>,
    pub rooms: Option<Arc<NodeFilter>>,
    /// Whether it holds this many containers, linked by NVLink or not. `None` asks how many it holds.
    pub together: Option<(usize, bool)>,
    pub ideal_cost: Option<u64>,
}

/// A node's answer. Lower ranks are better.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Offer {
    pub containers: usize,
    pub rank: (u64, u32),
}

/// Why a node offers nothing, in the order in which messages list the reasons.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lack {
    FreeGpus,
    UsableGpus,
    NvlinkSet,
    SocketSet,
    Steps,
    IdealSet,
    UnreservedGpus,
    FaultyGpus,
    BusyGpus,
    HeldBackGpus,
    Admission,
    Agent,
    Confirmation,
    Launcher,
    Labels,
    Model,
    Memory,
    Nic,
    Family,
    Requests,
    Selectors,
    Kubelet,
    NodeManager,
    Service,
}

/// The bit of a rank that puts simulated nodes last.
pub(crate) const SIMULATED: u64 = 1 << 63;

impl Need {
    pub fn offer(&self, node: &Node, basis: Basis) -> Result<Offer, Lack> {
        let room = self.room_for_pods(node)?;
        let offer = self.offer_of_gpus(node, basis)?;
        let is_now = matches!(basis, Basis::Open | Basis::ReservedToo);
        let most = usize::from(if is_now { room.now } else { room.ever });
        let capped = Offer { containers: offer.containers.min(most), ..offer };
        if most < self.least_containers() { Err(Lack::Requests) } else { Ok(capped) }
    }

    fn least_containers(&self) -> usize {
        self.together.map_or(1, |(containers, _)| containers)
    }

    /// One owner for each GPU: pods land only on a kubelet's nodes, and all else only on the service's.
    fn room_for_pods(&self, node: &Node) -> Result<NodeCapacity, Lack> {
        match (&self.rooms, node.owner) {
            (None, Owner::Service) => Ok(NodeCapacity::ANY),
            (None, Owner::Kubelet) => Err(Lack::Kubelet),
            (_, Owner::NodeManager) => Err(Lack::NodeManager),
            (Some(_), Owner::Service) => Err(Lack::Service),
            (Some(rooms), Owner::Kubelet) => match rooms.get(&node.name) {
                None => Err(Lack::Selectors),
                Some(room) if usize::from(room.ever) < self.least_containers() => {
                    Err(Lack::Requests)
                }
                Some(&room) => Ok(room),
            },
        }
    }

    fn offer_of_gpus(&self, node: &Node, basis: Basis) -> Result<Offer, Lack> {
        if basis != Basis::Empty {
            node.admits()?;
        }
        let suitable = self.suitable(node)?;
        match basis {
            Basis::Empty => self.offer_among(node, suitable, node.solver.usable_gpus()),
            Basis::Soonest => self.soonest(node, suitable - node.out_of_pool).map_err(|lack| {
                self.blame(node, suitable - node.out_of_pool, suitable).unwrap_or(lack)
            }),
            Basis::Open | Basis::ReservedToo => {
                let free = free_among(node, suitable, basis);
                self.offer_among(node, free, node.free()).map_err(|lack| {
                    self.blame(node, free, suitable - node.held - node.occupied).unwrap_or(lack)
                })
            }
        }
    }

    /// What keeps a node from offering, if it would with all of `unheld` and does not with `free`.
    fn blame(&self, node: &Node, free: GpuSet, unheld: GpuSet) -> Option<Lack> {
        if free == unheld {
            return None;
        }
        let in_pool = unheld - node.out_of_pool;
        let causes = [
            (in_pool - node.held_back, Lack::UnreservedGpus),
            (in_pool, Lack::HeldBackGpus),
            (in_pool | unheld & node.health.busy, Lack::BusyGpus),
            (unheld, Lack::FaultyGpus),
        ];
        causes
            .into_iter()
            .find(|&(gpus, _)| gpus != free && self.room(node, gpus).is_ok())
            .map(|(_, lack)| lack)
    }

    /// The GPUs that it may choose from.
    pub fn choice(&self, node: &Node, basis: Basis) -> GpuSet {
        free_among(node, self.suitable(node).unwrap_or_default(), basis)
    }

    /// The GPUs that meet the conditions, free or not.
    pub fn suitable(&self, node: &Node) -> Result<GpuSet, Lack> {
        self.room_for_pods(node)?;
        let mut gpus = node.solver.gpus();
        let mut narrow = |to: GpuSet, lack| {
            let enough = self.gpus.min(gpus.len());
            gpus = gpus & to;
            if gpus.len() < enough { Err(lack) } else { Ok(()) }
        };
        let of_models = |admits: &dyn Fn(&Model) -> bool| {
            let models = node.models.iter().filter(|(model, _)| admits(model));
            models.fold(GpuSet::EMPTY, |all, &(_, gpus)| all | gpus)
        };
        for conditions in &self.conditions {
            let labels = &node.settings.labels;
            if conditions.labels.iter().any(|(name, value)| labels.get(name) != Some(value)) {
                return Err(Lack::Labels);
            }
            if conditions.launcher
                && node.health.agent.as_ref().is_none_or(|agent| agent.launch_address.is_none())
            {
                return Err(Lack::Launcher);
            }
            narrow(of_models(&|model| conditions.admits_model(model.as_deref())), Lack::Model)?;
            if let Some(least) = conditions.memory_mib {
                let memory = |gpu| node.topology.gpu(gpu).and_then(|gpu| gpu.memory_mib);
                narrow(node.solver.gpus().filter(|gpu| memory(gpu) >= Some(least)), Lack::Memory)?;
            }
            if conditions.near_nic {
                narrow(node.near_nic, Lack::Nic)?;
            }
        }
        if let Some(Family { simulated, model: wanted }) = &self.family {
            let admits = |model: &Model| {
                *simulated == node.simulated && wanted.as_ref().is_none_or(|wanted| wanted == model)
            };
            narrow(of_models(&admits), Lack::Family)?;
        }
        Ok(gpus)
    }

    pub fn load(&self, free: GpuSet, containers: usize) -> Load {
        let each =
            Request { policy: self.policy, require: self.links, ..Request::new(self.gpus, free) };
        Load { each, containers, linked: self.together.is_some_and(|(_, linked)| linked) }
    }

    /// Where some containers go among the `free` GPUs of a node.
    pub fn pack(&self, node: &Node, free: GpuSet, containers: usize) -> Result<Packing, Lack> {
        if free.len() < self.gpus * containers {
            return Err(Lack::FreeGpus);
        }
        let packing =
            node.solver.pack(&self.load(free, containers)).map_err(|reason| match reason {
                NoFit::TooFewFree { .. } => Lack::FreeGpus,
                NoFit::Withheld { .. } => Lack::UsableGpus,
                NoFit::NoNvlinkSet { .. } => Lack::NvlinkSet,
                NoFit::NoSocketSet { .. } => Lack::SocketSet,
                NoFit::Undecided | NoFit::CheapestMisses { .. } => Lack::Steps,
            })?;
        match self.ideal_cost {
            Some(ideal) if self.score(packing.cost) > self.score(ideal) => Err(Lack::IdealSet),
            _ => Ok(packing),
        }
    }

    /// A cost as a number that is lower the better it suits the policy. It is its own inverse.
    pub fn score(&self, cost: u64) -> u64 {
        if self.policy == Policy::Spread { (SIMULATED - 1) - cost } else { cost }
    }

    /// How many containers the `free` GPUs of a node hold: all or nothing, if they are to be together.
    pub fn room(&self, node: &Node, free: GpuSet) -> Result<usize, Lack> {
        if let Some((containers, _)) = self.together {
            return self.pack(node, free, containers).map(|_| containers);
        }
        let most = ((free & node.solver.usable_gpus()).len() / self.gpus)
            .min(self.room_for_pods(node)?.ever.into());
        if most > 0 && (self.links.is_none() || self.gpus == 1) {
            return Ok(most);
        }
        self.pack(node, free, 1)?;
        Ok(1 + (2..=most).take_while(|&count| self.pack(node, free, count).is_ok()).count())
    }

    fn offer_among(&self, node: &Node, free: GpuSet, unheld: GpuSet) -> Result<Offer, Lack> {
        let Some((containers, _)) = self.together else {
            return Ok(Offer { containers: self.room(node, free)?, rank: (0, 0) });
        };
        let packing = self.pack(node, free, containers)?;
        let room = node.solver.room_rank(packing.gpus, packing.damage, unheld);
        let first = self.score(packing.cost) | if node.simulated { SIMULATED } else { 0 };
        Ok(Offer { containers, rank: (first, room) })
    }

    /// Ranks a node by when its holders must have left, then by how many GPUs they must give up.
    fn soonest(&self, node: &Node, suitable: GpuSet) -> Result<Offer, Lack> {
        let containers = self.room(node, suitable)?;
        let ready = self.ready_time(node, suitable, containers).map_or(SIMULATED - 1, millis);
        let wanted = containers * self.gpus;
        let missing = wanted.saturating_sub((free_among(node, suitable, Basis::ReservedToo)).len());
        let has_silent = node.holders.iter().any(|holder| holder.is_silent);
        let room =
            usize::from(has_silent) << 24 | ((missing << 8) / wanted) << 8 | node.holders.len();
        let first = ready.min(SIMULATED - 1) | if node.simulated { SIMULATED } else { 0 };
        Ok(Offer { containers, rank: (first, room as u32) })
    }

    /// When a node will have room for some containers at the latest, if its holders' limits tell.
    pub fn ready_time(&self, node: &Node, suitable: GpuSet, containers: usize) -> Option<Duration> {
        let mut free = node.solver.gpus() - node.taken();
        let fits =
            |free: GpuSet| self.pack(node, (free & suitable) - node.promised, containers).is_ok();
        let mut ready = Duration::ZERO;
        while !fits(free) {
            let staying = node.holders.iter().filter(|holder| !holder.gpus.intersects(free));
            let (end, holder) = staying
                .filter_map(|holder| Some((holder.end?, holder)))
                .min_by_key(|&(end, _)| end)?;
            (ready, free) = (end, free | holder.gpus);
        }
        Some(ready)
    }
}

fn free_among(node: &Node, suitable: GpuSet, basis: Basis) -> GpuSet {
    match basis {
        Basis::Open => free_among(node, suitable, Basis::ReservedToo) - node.reserved,
        Basis::ReservedToo => suitable - node.taken() - node.out_of_pool - node.promised,
        Basis::Soonest => suitable - node.out_of_pool,
        Basis::Empty => suitable,
    }
}
