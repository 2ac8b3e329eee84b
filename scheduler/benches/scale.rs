//! Times the scheduler's core on one thread, with no store or network. `docs/benchmarks.md` has the
//! method.

#[path = "../tests/suite/support/racks.rs"]
mod racks;

use std::process;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tightknit_scheduler::cluster::{
    AllocationId, AllocationSpec, Cluster, Command, Event, Queues, State,
};
use tightknit_topology::Topology;

const SMALL_NODES: usize = 125;
const LARGE_NODES: usize = 12_500;
const GPUS_PER_NODE: usize = 8;
const PENDING: usize = 10_000;
const TEAMS: usize = 8;
const GANG_GPUS: usize = 1024;
const ROUNDS: usize = 9;
const CYCLES_PER_ROUND: usize = 30_000;
/// One size for each 5 % of the jobs.
const SIZES: [usize; 20] = [1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 4, 4, 4, 4, 8, 8];
/// With this flag and a number of nodes, the program prints one row of its last table.
const FOOTPRINT_FLAG: &str = "--footprint-of";

/// A cluster, and the load on it.
struct Site {
    cluster: Cluster,
    rng: Rng,
    submitted: usize,
    running: Vec<AllocationId>,
    grants: usize,
    /// The most free GPUs of one node. Larger requests would be refused, and not be placements.
    largest_free: usize,
    now: Duration,
}

/// The same load at two sizes of cluster.
struct Sites {
    small: Site,
    large: Site,
}

impl Sites {
    fn new(site: fn(usize) -> Site) -> Self {
        Self { small: site(SMALL_NODES), large: site(LARGE_NODES) }
    }
}

fn main() {
    if let Some(nodes) = std::env::args().skip_while(|argument| argument != FOOTPRINT_FLAG).nth(1) {
        print_footprint(nodes.parse().unwrap());
        return;
    }
    let mut busy = Sites::new(Site::busy);
    let mut scattered = Sites::new(Site::scattered);

    println!("| Cycle | 125 nodes | 12,500 nodes | Ratio | Placements a second, 12,500 nodes |");
    println!("|---|---|---|---|---|");
    let name = "Allocate and release; the line waits for its share";
    time_cycle(name, &mut busy, Site::allocate_and_release);
    let name = "Allocate and release; the line waits for whole nodes";
    time_cycle(name, &mut scattered, Site::allocate_and_release);
    time_cycle("Release, serve the line, rejoin it", &mut busy, Site::turn_over);

    println!();
    println!(
        "| 1,024 GPUs as | Free GPUs | Level | Cost / lower bound | First of its kind | Later |"
    );
    println!("|---|---|---|---|---|---|");
    for gpus in [8, 4, 1] {
        time_gang(&mut busy.large, gpus, "as left by the jobs");
    }
    for gpus in [2, 1] {
        time_gang(&mut scattered.large, gpus, "scattered");
    }

    println!();
    println!("| Nodes | Start-up | Memory after it | Memory with 100,000 ended allocations too |");
    println!("|---|---|---|---|");
    // Each row has a process of its own, so that its memory is its own.
    for nodes in ["125", "1250", "12500"] {
        let mut child = process::Command::new(std::env::current_exe().unwrap());
        assert!(child.args([FOOTPRINT_FLAG, nodes]).status().unwrap().success());
    }
}

/// The two sites take turns, so that a change in the machine's load strikes both.
fn time_cycle(name: &str, sites: &mut Sites, cycle: fn(&mut Site)) {
    let mut small_times = Vec::new();
    let mut large_times = Vec::new();
    let mut ratios = Vec::new();
    for _ in 0..ROUNDS {
        let small = seconds_per_grant(&mut sites.small, cycle);
        let large = seconds_per_grant(&mut sites.large, cycle);
        small_times.push(small);
        large_times.push(large);
        ratios.push(large / small);
    }
    let small_us = 1e6 * median(small_times);
    let large_us = 1e6 * median(large_times);
    let ratio = median(ratios);
    let per_second = 1e6 / large_us;
    println!("| {name} | {small_us:.1} µs | {large_us:.1} µs | {ratio:.2} | {per_second:.0} |");
    sites.small.assert_is_busy();
    sites.large.assert_is_busy();
}

fn seconds_per_grant(site: &mut Site, cycle: fn(&mut Site)) -> f64 {
    let unreserved = site.cluster.nodes_from(None).map(|node| (node.free - node.reserved).len());
    site.largest_free = unreserved.max().unwrap();
    let grants_before = site.grants;
    let start = Instant::now();
    for _ in 0..CYCLES_PER_ROUND {
        cycle(site);
    }
    start.elapsed().as_secs_f64() / (site.grants - grants_before) as f64
}

/// Times a gang of containers with this many `gpus`. `free` says how the site's free GPUs lie.
fn time_gang(site: &mut Site, gpus: usize, free: &str) {
    let containers = GANG_GPUS / gpus;
    let mut placement = None;
    let mut time_once = |site: &mut Site| {
        let start = Instant::now();
        let id = site.submit(spec("spare", gpus, containers)).unwrap();
        let seconds = start.elapsed().as_secs_f64();
        placement = site.cluster.allocation(&id).unwrap().placement.clone();
        site.release_latest(id);
        seconds
    };

    let mut first_times = Vec::new();
    for _ in 0..ROUNDS {
        // Setting the domains drops all that is cached about each kind of request.
        site.cluster.apply(Event::Domains(site.cluster.domains().cloned()));
        site.allocate_and_release();
        first_times.push(time_once(site));
    }
    let mut later_times = Vec::new();
    for _ in 0..ROUNDS {
        later_times.push(time_once(site));
    }

    let placement = placement.unwrap();
    let level = placement.level;
    let gap = placement.cost.value as f64 / placement.cost.lower_bound as f64;
    let first_ms = 1e3 * median(first_times);
    let later_ms = 1e3 * median(later_times);
    println!(
        "| {containers} × {gpus} | {free} | {level} | {gap:.4} \
         | {first_ms:.1} ms | {later_ms:.1} ms |"
    );
}

/// Memory is all of this process's.
fn print_footprint(nodes: usize) {
    let mut site = Site::busy(nodes);
    let after_start = resident_megabytes();
    for _ in 0..110_000 {
        site.turn_over();
    }
    let with_ended = resident_megabytes();
    let start_up_ms = 1e3 * median((0..5).map(|_| start_up_seconds(&site, nodes)).collect());
    println!("| {nodes} | {start_up_ms:.0} ms | {after_start:.0} MB | {with_ended:.0} MB |");
}

/// The time from a site's stored events to the first placement after a restart.
fn start_up_seconds(site: &Site, nodes: usize) -> f64 {
    let allocations = site.cluster.live_from(0).cloned().map(Event::Allocation);
    let stored: Vec<Event> = settings(nodes).chain(allocations).collect();
    let start = Instant::now();
    let mut restarted = Site::from_events(stored);
    restarted.cluster.check().unwrap();
    restarted.submitted = site.submitted;
    restarted.now = site.now;
    restarted.send(Command::Resume);
    restarted.allocate_and_release();
    start.elapsed().as_secs_f64()
}

fn resident_megabytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0 / 1e6
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The events that set up an empty cluster.
fn settings(nodes: usize) -> impl Iterator<Item = Event> {
    let queues = Event::Queues(Arc::new(queues()));
    let domains = Event::Domains(Some(Arc::new(racks::domains(nodes))));
    [queues, domains].into_iter().chain((0..nodes).map(node))
}

/// The teams may hold 90 % between them, so their jobs wait while a tenth is free for `spare`.
fn queues() -> Queues {
    let teams = (0..TEAMS).map(|team| format!("{{name: team{team}, guaranteed: 12.5%}}"));
    let teams = teams.collect::<Vec<_>>().join(", ");
    let yaml = format!(
        "preemption: false\n\
         queues: [{{name: spare, guaranteed: 10%}}, \
         {{name: teams, guaranteed: 90%, maximum: 90%, queues: [{teams}]}}]"
    );
    Queues::parse(yaml.as_bytes()).unwrap()
}

/// Registers a mesh whose GPUs have UUIDs of their own.
fn node(number: usize) -> Event {
    let mut mesh = serde_json::to_value(Topology::simulated_mesh()).unwrap();
    for gpu in 0..GPUS_PER_NODE {
        mesh["gpus"][gpu]["uuid"] = format!("GPU-{number:08x}-0000-0000-0000-{gpu:012x}").into();
    }
    let name = racks::node_name(number);
    Event::Node(name, Arc::new(serde_json::from_value(mesh).unwrap()))
}

fn spec(queue: &str, gpus: usize, containers: usize) -> AllocationSpec {
    AllocationSpec { queue: Some(queue.into()), containers, ..AllocationSpec::new(gpus) }
}

fn waiting_spec(team: usize, gpus: usize) -> AllocationSpec {
    AllocationSpec { wait: true, ..spec(&format!("team{team}"), gpus, 1) }
}

impl Site {
    fn from_events(events: impl IntoIterator<Item = Event>) -> Self {
        let mut cluster = Cluster::default();
        for event in events {
            cluster.apply(event);
        }
        Self {
            cluster,
            rng: Rng::with_seed(1),
            submitted: 0,
            running: Vec::new(),
            grants: 0,
            largest_free: 1,
            now: Duration::ZERO,
        }
    }

    /// A site that is 90 % full with 10,000 pending, after as many jobs have ended as it holds.
    fn busy(nodes: usize) -> Self {
        let mut site = Self::from_events(settings(nodes));
        site.fill_pending_queue();
        for _ in 0..site.running.len() {
            site.turn_over();
        }
        site.assert_is_busy();
        site
    }

    /// A site full of one-GPU jobs, a random tenth of which have ended. The pending want 8 GPUs.
    fn scattered(nodes: usize) -> Self {
        let mut site = Self::from_events(settings(nodes));
        let gpus = GPUS_PER_NODE * nodes;
        for _ in 0..gpus {
            site.submit(spec("spare", 1, 1));
        }
        for _ in 0..gpus / 10 {
            site.release_any();
        }
        for job in 0..PENDING {
            site.submit(waiting_spec(job % TEAMS, GPUS_PER_NODE));
        }
        site
    }

    fn assert_is_busy(&self) {
        let spare = self.cluster.queues().next().unwrap();
        let teams = self.cluster.queues().find(|queue| &*queue.name == "teams").unwrap();
        assert_eq!(teams.waiting, PENDING, "{teams:?}");
        assert!(100 * (teams.held + spare.held) >= 89 * self.cluster.usable_gpus(), "{teams:?}");
        self.cluster.check().unwrap();
    }

    fn any_size(&mut self) -> usize {
        SIZES[self.rng.usize(..SIZES.len())]
    }

    fn allocate_and_release(&mut self) {
        let gpus = self.any_size().min(self.largest_free);
        let id = self.submit(spec("spare", gpus, 1)).unwrap();
        self.release_latest(id);
    }

    fn turn_over(&mut self) {
        self.release_any();
        self.fill_pending_queue();
    }

    /// Releases the allocation that has just been granted.
    fn release_latest(&mut self, id: AllocationId) {
        self.running.pop();
        self.send(Command::Release(id));
    }

    fn release_any(&mut self) {
        let id = self.running.swap_remove(self.rng.usize(..self.running.len()));
        self.send(Command::Release(id));
    }

    fn fill_pending_queue(&mut self) {
        // The second queue is `teams`.
        while self.cluster.queues().nth(1).unwrap().waiting < PENDING {
            let team = self.rng.usize(..TEAMS);
            let gpus = self.any_size();
            self.submit(waiting_spec(team, gpus)).unwrap();
        }
    }

    /// `None` if the request is refused.
    fn submit(&mut self, spec: AllocationSpec) -> Option<AllocationId> {
        self.submitted += 1;
        let id = AllocationId::from(format!("{:016x}", self.submitted));
        let is_taken = self.send(Command::Allocate(id.clone(), spec));
        is_taken.then_some(id)
    }

    /// Returns false if the command is refused.
    fn send(&mut self, command: Command) -> bool {
        self.now += Duration::from_millis(1);
        let count_grant = |_: &Cluster, event: &Event| {
            if let Event::Allocation(allocation) = event
                && allocation.state == State::Granted
            {
                self.grants += 1;
                self.running.push(allocation.id.clone());
            }
        };
        self.cluster.handle(command, self.now, count_grant).is_ok()
    }
}
