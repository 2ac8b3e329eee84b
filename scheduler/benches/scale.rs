//! Times the scheduler's core on one thread, with no store or network. `docs/benchmarks.md` has the method.

use std::fmt::Write;
use std::process;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tightknit_scheduler::cluster::{
    AllocationId, AllocationSpec, Cluster, Command, Event, NodeName, Queues, State,
};
use tightknit_topology::{Domains, Topology};

const WAITING: usize = 10_000;
const TEAMS: usize = 8;
const ROUNDS: usize = 9;
const CYCLES_PER_ROUND: usize = 30_000;
const NODES_PER_RACK: usize = 25;
const RACKS_PER_SPINE: usize = 20;
/// One size for each 5 % of the jobs.
const SIZES: [usize; 20] = [1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 4, 4, 4, 4, 8, 8];
const FOOTPRINT_FLAG: &str = "--footprint-of";

struct Site {
    cluster: Cluster,
    rng: Rng,
    submitted: usize,
    running: Vec<AllocationId>,
    grants: usize,
    /// Larger requests would be refused, and so not be placements.
    largest_free: usize,
    now: Duration,
}

fn main() {
    if let Some(nodes) = std::env::args().skip_while(|argument| argument != FOOTPRINT_FLAG).nth(1) {
        return print_footprint(nodes.parse().unwrap());
    }
    let (mut sites, mut scattered) =
        ([125, 12_500].map(Site::busy), [125, 12_500].map(Site::scattered));
    println!(
        "| Cycle | 125 nodes | 12,500 nodes | Ratio | Placements a second, 12,500 nodes |\n|---|---|---|---|---|"
    );
    time_cycle(
        "Allocate and release; the line waits for its share",
        &mut sites,
        Site::allocate_and_release,
    );
    time_cycle(
        "Allocate and release; the line waits for whole nodes",
        &mut scattered,
        Site::allocate_and_release,
    );
    time_cycle("Release, serve the line, rejoin it", &mut sites, Site::turn_over);

    println!(
        "\n| 1,024 GPUs as | Free GPUs | Level | Cost / lower bound | First of its kind | Later |\n|---|---|---|---|---|---|"
    );
    let ([_, mut large], [_, mut scattered]) = (sites, scattered);
    [8, 4, 1].into_iter().for_each(|gpus| time_gang(&mut large, gpus, "as left by the jobs"));

    [2, 1].into_iter().for_each(|gpus| time_gang(&mut scattered, gpus, "scattered"));

    println!(
        "\n| Nodes | Start-up | Memory after it | Memory with 100,000 ended allocations too |\n|---|---|---|---|"
    );
    for nodes in ["125", "1250", "12500"] {
        let mut child = process::Command::new(std::env::current_exe().unwrap());
        assert!(child.args([FOOTPRINT_FLAG, nodes]).status().unwrap().success());
    }
}

/// The sites take turns, so that a change in the machine's load strikes both.
fn time_cycle(name: &str, sites: &mut [Site; 2], cycle: fn(&mut Site)) {
    let time = |site: &mut Site| {
        let most_free =
            site.cluster.nodes_from(None).map(|node| (node.free - node.reserved).len()).max();
        site.largest_free = most_free.unwrap();
        let (start, grants) = (Instant::now(), site.grants);
        (0..CYCLES_PER_ROUND).for_each(|_| cycle(site));
        start.elapsed().as_secs_f64() / (site.grants - grants) as f64
    };
    let rounds = Vec::from_iter((0..ROUNDS).map(|_| sites.each_mut().map(time)));
    let [small, large] = [0, 1].map(|site| median(rounds.iter().map(|round| round[site])));
    let ratio = median(rounds.iter().map(|[small, large]| large / small));
    println!(
        "| {name} | {:.1} µs | {:.1} µs | {ratio:.2} | {:.0} |",
        1e6 * small,
        1e6 * large,
        1.0 / large
    );
    sites.iter().for_each(Site::assert_is_busy);
}

fn time_gang(site: &mut Site, gpus: usize, free: &str) {
    let mut grounds = None;
    let mut place = |is_first: bool| {
        if is_first {
            // This drops all that is known about each kind of request.
            site.cluster.apply(Event::Domains(site.cluster.domains().cloned()));
            site.allocate_and_release();
        }
        let start = Instant::now();
        let id = site.submit("spare", gpus, 1024 / gpus, false).unwrap();
        let seconds = start.elapsed().as_secs_f64();
        grounds = site.cluster.allocation(&id).unwrap().grounds.clone();
        site.running.pop();
        site.send(Command::Release(id));
        seconds
    };
    let [first, later] = [true, false].map(|is_first| median((0..ROUNDS).map(|_| place(is_first))));
    let grounds = grounds.unwrap();
    let (level, gap) = (grounds.level, grounds.cost as f64 / grounds.lower_bound as f64);
    println!(
        "| {} × {gpus} | {free} | {level} | {gap:.4} | {:.1} ms | {:.1} ms |",
        1024 / gpus,
        1e3 * first,
        1e3 * later
    );
}

/// Start-up is from the stored events to the first placement. Memory is all of this process's.
fn print_footprint(nodes: usize) {
    let mut site = Site::busy(nodes);
    let after_start = resident_megabytes();
    (0..110_000).for_each(|_| site.turn_over());
    let with_ended = resident_megabytes();
    let start_up = |_| {
        let allocations = site.cluster.live_from(0).cloned().map(Event::Allocation);
        let events = Vec::from_iter(settings(nodes).chain(allocations));
        let (start, mut restarted) = (Instant::now(), Site::empty());
        events.into_iter().for_each(|event| restarted.cluster.apply(event));
        restarted.cluster.check().unwrap();
        (restarted.submitted, restarted.now) = (site.submitted, site.now);
        restarted.send(Command::Resume);
        restarted.allocate_and_release();
        start.elapsed().as_secs_f64()
    };
    println!(
        "| {nodes} | {:.0} ms | {after_start:.0} MB | {with_ended:.0} MB |",
        1e3 * median((0..5).map(start_up))
    );
}

fn resident_megabytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0 / 1e6
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The teams may hold 90 % between them, so their jobs wait while a tenth is free for `spare`.
fn settings(nodes: usize) -> impl Iterator<Item = Event> {
    let teams =
        Vec::from_iter((0..TEAMS).map(|team| format!("{{name: team{team}, guaranteed: 12.5%}}")))
            .join(", ");
    let queues = format!(
        "preemption: false\nqueues: [{{name: spare, guaranteed: 10%}}, {{name: teams, guaranteed: 90%, maximum: 90%, queues: [{teams}]}}]"
    );
    let (racks, mut switches) = (nodes / NODES_PER_RACK, String::new());
    for rack in 0..racks {
        let first = rack * NODES_PER_RACK;
        writeln!(
            switches,
            "SwitchName=r{rack} Nodes=n[{first:05}-{:05}]",
            first + NODES_PER_RACK - 1
        )
        .unwrap();
    }
    for first in (0..racks).step_by(RACKS_PER_SPINE) {
        writeln!(
            switches,
            "SwitchName=s{first} Switches=r[{first}-{}]",
            racks.min(first + RACKS_PER_SPINE) - 1
        )
        .unwrap();
    }
    let mut mesh = serde_json::to_value(Topology::simulated_mesh()).unwrap();
    let node = move |node: usize| {
        for gpu in 0..8 {
            mesh["gpus"][gpu]["uuid"] = format!("GPU-{node:08x}-0000-0000-0000-{gpu:012x}").into();
        }
        let topology = serde_json::from_value(mesh.clone()).unwrap();
        Event::Node(NodeName::new(&format!("n{node:05}")).unwrap(), Arc::new(topology))
    };
    let queues = Event::Queues(Arc::new(Queues::parse(queues.as_bytes()).unwrap()));
    let domains = Event::Domains(Some(Arc::new(Domains::parse(switches.as_bytes()).unwrap().0)));
    [queues, domains].into_iter().chain((0..nodes).map(node))
}

impl Site {
    fn empty() -> Self {
        Self {
            cluster: Cluster::default(),
            rng: Rng::with_seed(1),
            submitted: 0,
            running: Vec::new(),
            grants: 0,
            largest_free: 1,
            now: Duration::ZERO,
        }
    }

    /// 90 % full with 10,000 waiting, after as many jobs have come and gone as it holds.
    fn busy(nodes: usize) -> Self {
        let mut site = Self::empty();
        settings(nodes).for_each(|event| site.cluster.apply(event));
        site.fill_the_line();
        (0..site.running.len()).for_each(|_| site.turn_over());
        site.assert_is_busy();
        site
    }

    /// Full of one-GPU jobs, a random tenth of which have ended. Those waiting want 8 GPUs.
    fn scattered(nodes: usize) -> Self {
        let mut site = Self::empty();
        settings(nodes).for_each(|event| site.cluster.apply(event));
        (0..8 * nodes).for_each(|_| drop(site.submit("spare", 1, 1, false)));
        (0..8 * nodes / 10).for_each(|_| site.release_any());
        (0..WAITING).for_each(|job| drop(site.submit(&format!("team{}", job % TEAMS), 8, 1, true)));
        site
    }

    fn assert_is_busy(&self) {
        let teams = self.cluster.queues().find(|queue| &*queue.name == "teams").unwrap();
        let held = teams.held + self.cluster.queues().next().unwrap().held;
        assert!(
            teams.waiting == WAITING && 100 * held >= 89 * self.cluster.usable_gpus(),
            "{teams:?}"
        );
        self.cluster.check().unwrap();
    }

    fn allocate_and_release(&mut self) {
        let gpus = SIZES[self.rng.usize(..SIZES.len())].min(self.largest_free);
        let id = self.submit("spare", gpus, 1, false).unwrap();
        self.running.pop();
        self.send(Command::Release(id));
    }

    fn turn_over(&mut self) {
        self.release_any();
        self.fill_the_line();
    }

    fn release_any(&mut self) {
        let id = self.running.swap_remove(self.rng.usize(..self.running.len()));
        self.send(Command::Release(id));
    }

    fn fill_the_line(&mut self) {
        while self.cluster.queues().nth(1).unwrap().waiting < WAITING {
            let (team, gpus) = (self.rng.usize(..TEAMS), SIZES[self.rng.usize(..SIZES.len())]);
            self.submit(&format!("team{team}"), gpus, 1, true).unwrap();
        }
    }

    fn submit(
        &mut self,
        queue: &str,
        gpus: usize,
        containers: usize,
        wait: bool,
    ) -> Option<AllocationId> {
        self.submitted += 1;
        let (id, mut demand) =
            (AllocationId::from(format!("{:016x}", self.submitted)), AllocationSpec::new(gpus));
        (demand.queue, demand.containers, demand.wait) = (Some(queue.into()), containers, wait);
        self.send(Command::Allocate(id.clone(), demand)).then_some(id)
    }

    fn send(&mut self, command: Command) -> bool {
        self.now += Duration::from_millis(1);
        let observe = |_: &Cluster, event: &Event| {
            if let Event::Allocation(allocation) = event
                && allocation.state == State::Granted
            {
                self.grants += 1;
                self.running.push(allocation.id.clone());
            }
        };
        self.cluster.handle(command, self.now, observe).is_ok()
    }
}
