//! A mixed cluster under a mixed load, for the benchmark and for the tests of how work grows.
//!
//! The nodes are of four models, in racks and spines, with labels and agents. Eight queues limit
//! their users, and preemption is on. The waiting requests are of many kinds, and some are pinned.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::json;
use tightknit_scheduler::Require;
use tightknit_scheduler::cluster::{
    AllocationId, AllocationSpec, Cluster, Command, Conditions, Event, Level, NodeAdmission,
    NodeName, NodeSettings, Queues, Report, State,
};
use tightknit_scheduler::resources::{Amounts, Slice};
use tightknit_topology::{LinkType, Topology};

use super::racks::{NODES_PER_RACK, domains, node_name};

const MODELS: [(&str, u32); 4] =
    [("H100", 81_559), ("A100", 40_960), ("H200", 143_771), ("L40S", 46_068)];
const TEAMS: usize = 8;
const STORAGE_TIERS: usize = 3;
const NODE_AMOUNTS: Amounts = Amounts { millicpus: 128_000, host_memory_mib: 1 << 20 };
/// The containers and their GPUs, once for each 5 % of the kinds.
#[rustfmt::skip]
const SHAPES: [(usize, usize); 20] = [
    (1, 1), (1, 1), (1, 1), (1, 1), (1, 2), (1, 2), (1, 2), (1, 3), (1, 4), (1, 4), (1, 4), (1, 6),
    (1, 8), (1, 8), (1, 8), (2, 1), (2, 4), (4, 2), (2, 8), (3, 8),
];

/// How large a site is.
#[derive(Clone, Copy)]
pub struct Size {
    pub nodes: usize,
    pub kinds: usize,
    pub users: usize,
    pub pending: usize,
    /// Whether each request has amounts of its own, and a third of them ask for a slice.
    pub has_parts: bool,
}

/// The commands whose costs are told apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Submit,
    Release,
    /// A report that frees the GPUs of a released job, and the grants that follow.
    IdleReport,
    UnchangedReport,
    /// A report that a GPU has failed, or works again.
    FaultReport,
    Label,
    /// A registration, and the first report with the grants that follow.
    Join,
    Leave,
    /// Timers, and a portion of a search for victims.
    Tick,
}

impl Operation {
    pub const ALL: [Self; 9] = [
        Self::Submit,
        Self::Release,
        Self::IdleReport,
        Self::UnchangedReport,
        Self::FaultReport,
        Self::Label,
        Self::Join,
        Self::Leave,
        Self::Tick,
    ];
}

/// What one operation took.
#[derive(Clone, Copy)]
pub struct Sample {
    pub operation: Operation,
    pub time: Duration,
    pub steps: u64,
}

pub struct MixedSite {
    pub cluster: Cluster,
    pub now: Duration,
    pub samples: Vec<Sample>,
    size: Size,
    rng: Rng,
    kinds: Vec<AllocationSpec>,
    submitted: usize,
    /// Some of these may have been released.
    granted: Vec<AllocationId>,
    under_notice: Vec<AllocationId>,
    /// The node whose agent reports next.
    next_reporter: usize,
}

impl MixedSite {
    /// A full site with its requests waiting, after a while of jobs coming and going.
    pub fn new(size: Size) -> Self {
        let mut rng = Rng::with_seed(1);
        let mut site = Self {
            cluster: Cluster::default(),
            now: Duration::ZERO,
            samples: Vec::new(),
            size,
            kinds: kinds(size.kinds, &mut rng),
            rng,
            submitted: 0,
            granted: Vec::new(),
            under_notice: Vec::new(),
            next_reporter: 0,
        };
        site.cluster.apply(Event::Queues(Arc::new(queues(size))));
        site.cluster.apply(Event::Domains(Some(Arc::new(domains(size.nodes)))));
        for number in 0..size.nodes {
            site.join(number);
        }
        site.fill_pending_queue();
        for _ in 0..size.nodes {
            site.run_round();
        }
        site.samples.clear();
        site
    }

    /// One job ends, and others take its place. Now and then a node fails or is replaced.
    pub fn run_round(&mut self) {
        let ending = self
            .under_notice
            .pop()
            .unwrap_or_else(|| self.granted.swap_remove(self.rng.usize(..self.granted.len())));
        self.release(ending);
        self.fill_pending_queue();

        // Each agent reports every 10 s.
        self.now += Duration::from_secs(10) / self.size.nodes as u32;
        self.next_reporter = (self.next_reporter + 1) % self.size.nodes;
        self.report(Operation::UnchangedReport, node_name(self.next_reporter), None);

        let number = self.rng.usize(..self.size.nodes);
        match self.rng.usize(..30) {
            0 => {
                self.report(Operation::FaultReport, node_name(number), Some(3));
                self.report(Operation::FaultReport, node_name(number), None);
            }
            1 => {
                let settings = settings(self.rng.usize(..));
                self.send(Operation::Label, Command::Configure(node_name(number), settings));
            }
            2 => self.replace(number),
            _ => {}
        }
        if self.cluster.poll_deadline().is_some_and(|due| due <= self.now) {
            self.send(Operation::Tick, Command::Tick);
        }
    }

    /// Lets every agent fall silent, and gives the time that their first reports take together.
    pub fn silence_and_return(&mut self) -> Duration {
        self.now += Duration::from_secs(600);
        self.send(Operation::Tick, Command::Tick);
        assert!(self.cluster.nodes_from(None).all(|node| node.health.silent));
        let start = Instant::now();
        for number in 0..self.size.nodes {
            self.report(Operation::FaultReport, node_name(number), None);
        }
        start.elapsed()
    }

    /// The share of the GPUs that allocations hold.
    pub fn utilisation(&self) -> f64 {
        let held: usize = self.cluster.queues().map(|queue| queue.held_milligpus).sum();
        held as f64 / 1000.0 / self.cluster.usable_gpus() as f64
    }

    fn fill_pending_queue(&mut self) {
        while self.cluster.queues().map(|queue| queue.waiting).sum::<usize>() < self.size.pending {
            let user = self.rng.usize(..self.size.users);
            let mut spec = match self.rng.usize(..200) {
                0 => {
                    let node = Some(node_name(self.rng.usize(..self.size.nodes)));
                    AllocationSpec { node, ..AllocationSpec::new(8) }
                }
                _ => self.kinds[self.rng.usize(..self.kinds.len())].clone(),
            };
            if self.size.has_parts {
                add_parts(&mut spec, &mut self.rng);
            }
            spec.wait = true;
            spec.user = Some(format!("user{user}").into());
            spec.queue = Some(format!("team{}", user % TEAMS).into());
            spec.priority = i32::from(self.rng.usize(..50) == 0);
            spec.max_run_seconds = (self.rng.usize(..4) == 0).then_some(86_400);
            self.submitted += 1;
            let id = AllocationId::from(format!("{:016x}", self.submitted));
            self.send(Operation::Submit, Command::Allocate(id, spec));
        }
    }

    fn release(&mut self, id: AllocationId) {
        let Some(allocation) = self.cluster.allocation(&id) else { return };
        let nodes = BTreeSet::from_iter(allocation.containers.iter().map(|each| each.node.clone()));
        if !nodes.is_empty() {
            self.send(Operation::Release, Command::Release(id));
        }
        for node in nodes {
            self.report(Operation::IdleReport, node, None);
        }
    }

    /// Empties a node, removes it, and lets it join again.
    fn replace(&mut self, number: usize) {
        let name = node_name(number);
        let cordoned = NodeSettings { admission: NodeAdmission::Cordoned, ..settings(number) };
        self.send(Operation::Label, Command::Configure(name.clone(), cordoned));
        let holders = self.cluster.node(&name).unwrap().holders;
        for id in Vec::from_iter(holders.into_iter().map(|(id, _)| id.clone())) {
            self.release(id);
        }
        self.send(Operation::Leave, Command::Remove(name));
        self.join(number);
    }

    fn join(&mut self, number: usize) {
        let name = node_name(number);
        let first = self.samples.len();
        self.send(Operation::Join, Command::RegisterByAgent(name.clone(), Arc::new(node(number))));
        self.send(Operation::Join, Command::Configure(name.clone(), settings(number)));
        self.report(Operation::Join, name, None);
        let parts = self.samples.split_off(first);
        let time = parts.iter().map(|part| part.time).sum();
        let steps = parts.iter().map(|part| part.steps).sum();
        self.samples.push(Sample { operation: Operation::Join, time, steps });
    }

    fn report(&mut self, operation: Operation, node: NodeName, faulty_gpu: Option<usize>) {
        let release_epoch = self.cluster.node(&node).unwrap().health.release_epoch;
        let faults = faulty_gpu.map(|gpu| (gpu, "Xid 79".into())).into_iter().collect();
        let amounts = if self.size.has_parts { NODE_AMOUNTS } else { Amounts::NONE };
        let report = Report { release_epoch, faults, amounts, ..Report::default() };
        self.send(operation, Command::Report(node, report));
    }

    fn send(&mut self, operation: Operation, command: Command) {
        let observe = |cluster: &Cluster, event: &Event| {
            let Event::Allocation(new) = event else { return };
            let old_state = cluster.allocation(&new.id).map_or(State::Queued, |old| old.state);
            if new.state == State::Granted && old_state == State::Queued {
                self.granted.push(new.id.clone());
            } else if new.state == State::Granted && new.notice.is_some() {
                self.under_notice.push(new.id.clone());
            }
        };
        let steps_before = self.cluster.steps();
        let start = Instant::now();
        self.cluster.handle(command, self.now, observe).unwrap();
        let time = start.elapsed();
        self.samples.push(Sample { operation, time, steps: self.cluster.steps() - steps_before });
    }
}

/// Distinct requests: a shape, and maybe a model, a least memory, a label, links and a level.
fn kinds(count: usize, rng: &mut Rng) -> Vec<AllocationSpec> {
    let mut kinds = Vec::new();
    while kinds.len() < count {
        let (containers, gpus) = SHAPES[rng.usize(..SHAPES.len())];
        let mut needs = Conditions::default();
        if rng.bool() {
            needs.model = Some(MODELS[rng.usize(..MODELS.len())].0.into());
        }
        if rng.bool() {
            needs.memory_mib = Some(8000 * rng.u32(1..=5));
        }
        if rng.usize(..4) == 0 {
            needs.labels = settings(rng.usize(..)).labels;
        }
        if containers > 1 && rng.usize(..4) == 0 {
            needs.level = Some(Level::Rack);
        }
        let require = (gpus <= 4 && rng.usize(..5) == 0).then_some(Require::Socket);
        let needs = Some(Arc::new(needs));
        let kind = AllocationSpec { containers, require, needs, ..AllocationSpec::new(gpus) };
        if !kinds.contains(&kind) {
            kinds.push(kind);
        }
    }
    kinds
}

/// Makes a third of the requests one slice, and gives each up to its GPUs' part of a node's cores
/// and memory. A slice may get more than its part.
fn add_parts(spec: &mut AllocationSpec, rng: &mut Rng) {
    let mut most_milligpus = 1000 * spec.gpus as u64;
    if rng.usize(..3) == 0 {
        let slice = match rng.bool() {
            true => Slice::Thousandths(rng.u16(50..=750)),
            false => Slice::MemoryMib(rng.u32(2000..=30_000)),
        };
        *spec = AllocationSpec {
            slice: Some(slice),
            needs: spec.needs.take(),
            ..AllocationSpec::new(1)
        };
        most_milligpus = 600;
    }
    let mut draw = |of_node: u64| of_node * rng.u64(most_milligpus / 8..=most_milligpus) / 8000;
    spec.amounts.millicpus = draw(NODE_AMOUNTS.millicpus);
    spec.amounts.host_memory_mib = draw(NODE_AMOUNTS.host_memory_mib);
}

/// A user may hold about one and a half times an equal part, and always the largest request.
fn queues(size: Size) -> Queues {
    let user_limit = (12 * size.nodes / size.users).max(24);
    let mut yaml = String::from("grace_seconds: 120\nqueues:\n");
    for team in 0..TEAMS {
        writeln!(yaml, "- {{name: team{team}, guaranteed: 12%, user_limit: {user_limit}}}")
            .unwrap();
    }
    Queues::parse(yaml.as_bytes()).unwrap()
}

fn settings(number: usize) -> NodeSettings {
    let labels = [("storage".into(), format!("tier{}", number % STORAGE_TIERS))].into();
    NodeSettings { labels, ..NodeSettings::default() }
}

/// Each rack has one model. The A100s are NVLink pairs, the L40S have only PCIe, and the others
/// have NVSwitch.
fn node(number: usize) -> Topology {
    let (model, memory_mib) = MODELS[number / NODES_PER_RACK % MODELS.len()];
    let link = |a: usize, b: usize| -> LinkType {
        let label = match model {
            "H100" | "H200" => "NV18",
            "A100" if a / 2 == b / 2 => "NV12",
            _ if a / 4 == b / 4 => "NODE",
            _ => "SYS",
        };
        label.parse().unwrap()
    };
    let mut document = serde_json::to_value(Topology::from_links(8, link).unwrap()).unwrap();
    for gpu in 0..8 {
        let device = &mut document["gpus"][gpu];
        device["uuid"] = json!(format!("GPU-{number:08x}-0000-0000-0000-{gpu:012x}"));
        device["model"] = json!(format!("NVIDIA {model}"));
        device["memory_mib"] = json!(memory_mib);
        device["numa"] = json!(gpu / 4);
    }
    serde_json::from_value(document).unwrap()
}
