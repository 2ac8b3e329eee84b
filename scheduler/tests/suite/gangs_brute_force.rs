//! On small clusters, a placement's level, nodes, NICs and cost beside those of every placement there is.

use std::cmp::Reverse;

use crate::support::driver::*;
use crate::support::*;
use proptest::prelude::*;
use tightknit_scheduler::Require;
use tightknit_scheduler::cluster::{Level, NodeName};
use tightknit_topology::{LinkType, Topology};

/// A node with its NVLink domain, rack and spine, if it has them.
struct Node {
    topology: Topology,
    model: usize,
    domains: [Option<usize>; 3],
    free: Vec<usize>,
    /// The nearest NICs of each GPU, one bit for each.
    nearest_nics: Vec<u8>,
}

type Gpu = (usize, usize);

fn random_nodes(rng: &mut fastrand::Rng) -> Vec<Node> {
    let mut node = |_| {
        let links =
            random_links(rng.usize(1..=5), &["NV1", "NV2", "NV18", "PIX", "NODE", "SYS"], rng);
        let model = usize::from(rng.u8(..6) == 0);
        let rack = Some(rng.usize(..4)).filter(|_| rng.u8(..8) > 0);
        let domains = [
            rack.filter(|_| rng.u8(..3) == 0),
            rack,
            rack.filter(|&rack| rack < 3).map(|rack| rack / 2),
        ];
        let mut topology = of_model(&links, ["A", "B"][model]);
        let mut nearest_nics = Vec::from_iter((0..links.gpu_count()).map(|gpu| 1 << gpu));
        if rng.u8(..4) > 0 {
            let nics = rng.usize(1..=4);
            nearest_nics.fill_with(|| {
                if rng.bool() { 1 << rng.usize(..nics) } else { rng.u8(1..1 << nics) }
            });
            topology = with_nics(&topology, nics, |nic, gpu| nearest_nics[gpu] >> nic & 1 == 1);
        }
        Node { topology, model, domains, free: Vec::new(), nearest_nics }
    };
    (0..6).map(&mut node).collect()
}

fn domains_file(nodes: &[Node]) -> String {
    let entry = |level: usize, number: usize| {
        let members =
            nodes.iter().enumerate().filter(|(_, node)| node.domains[level] == Some(number));
        let names = Vec::from_iter(members.map(|(at, _)| format!("n{at}"))).join(",");
        let level = ["nvlink", "rack", "spine"][level];
        format!("- {{name: {level}{number}, level: {level}, nodes: [{names}]}}\n")
    };
    format!("domains:\n{}", (0..12).map(|at| entry(at / 4, at % 4)).collect::<String>())
}

fn shared_domain(nodes: &[Node], gpus: &[Gpu]) -> Option<usize> {
    let first = &nodes[gpus[0].0];
    (0..3).find(|&level| {
        first.domains[level].is_some()
            && gpus.iter().all(|gpu| nodes[gpu.0].domains[level] == first.domains[level])
    })
}

fn level_and_cost(nodes: &[Node], gpus: &[Gpu]) -> (Level, u64) {
    let weight = |(a, b): (Gpu, Gpu)| {
        if a.0 == b.0 {
            return cost(&nodes[a.0].topology, &[a.1, b.1]);
        }
        shared_domain(nodes, &[a, b]).map_or(333_334, |level| [2778, 200_000, 250_000][level])
    };
    let cost =
        (0..gpus.len()).flat_map(|a| (0..a).map(move |b| (gpus[a], gpus[b]))).map(weight).sum();
    let node = &nodes[gpus[0].0];
    let domain = shared_domain(nodes, gpus);
    let is_one_node = gpus.iter().all(|gpu| gpu.0 == gpus[0].0);
    let is_linked = is_one_node
        && nvlink_connects(&node.topology, &Vec::from_iter(gpus.iter().map(|gpu| gpu.1)));
    let level = match domain {
        _ if is_linked => Level::Nvlink,
        Some(0) => Level::Nvlink,
        _ if is_one_node => Level::Node,
        Some(1) => Level::Rack,
        Some(_) => Level::Spine,
        None => Level::Anywhere,
    };
    (level, cost)
}

/// The most of some GPUs that can each have another NIC, beside those `taken`.
fn nics_reached(node: &Node, gpus: &[usize], taken: u8) -> usize {
    let [gpu, others @ ..] = gpus else { return 0 };
    let open = (0..8).map(|nic| 1 << nic).filter(|nic| node.nearest_nics[*gpu] & !taken & nic != 0);
    let with_one = open.map(|nic| 1 + nics_reached(node, others, taken | nic));
    with_one.fold(nics_reached(node, others, taken), usize::max)
}

/// The number of nodes and the NICs of the worst one, at a level where they count.
fn breadth(nodes: &[Node], gpus: &[Gpu], level: Level) -> Option<(usize, Reverse<usize>)> {
    let mut nics = Vec::new();
    for (at, node) in nodes.iter().enumerate() {
        let own = Vec::from_iter(gpus.iter().filter(|gpu| gpu.0 == at).map(|gpu| gpu.1));
        nics.extend((!own.is_empty()).then(|| nics_reached(node, &own, 0)));
    }
    (level > Level::Node).then(|| (nics.len(), Reverse(nics.into_iter().min().unwrap())))
}

fn meets(topology: &Topology, set: &[usize], require: Option<Require>) -> bool {
    match require {
        Some(Require::Nvlink) => nvlink_connects(topology, set),
        Some(_) => {
            pairs(set).all(|(a, b)| topology.link(a, b).unwrap().kind() != LinkType::CrossSocket)
        }
        None => true,
    }
}

fn each_choice(
    sets: &[Vec<Gpu>],
    containers: usize,
    chosen: &[Gpu],
    visit: &mut impl FnMut(&[Gpu]),
) {
    if containers == 0 {
        return visit(chosen);
    }
    for (at, set) in
        sets.iter().enumerate().filter(|(_, set)| set.iter().all(|gpu| !chosen.contains(gpu)))
    {
        each_choice(&sets[at + 1..], containers - 1, &[chosen, set].concat(), visit);
    }
}

/// Places one gang on a random cluster, and compares that with every placement there is.
fn check_gang(
    seed: u64,
    gpus: usize,
    containers: usize,
    mix_models: bool,
) -> Result<(), TestCaseError> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut nodes = random_nodes(&mut rng);
    let mut driver = Driver::default();
    driver.domains(&domains_file(&nodes)).unwrap();
    for (at, node) in nodes.iter_mut().enumerate() {
        let name = format!("n{at}");
        driver.register(&name, node.topology.clone()).unwrap();
        let jobs =
            Vec::from_iter((0..node.topology.gpu_count()).map(|gpu| format!("{name}-{gpu}")));
        for job in &jobs {
            driver.ask(job, &format!(r#""node": "{name}""#));
        }
        for job in jobs.iter().filter(|_| rng.u8(..4) > 0) {
            driver.release(job);
        }
        node.free =
            driver.cluster.node(&NodeName::new(&name).unwrap()).unwrap().free.iter().collect();
    }
    let require = rng.choice([None, None, Some(Require::Nvlink), Some(Require::Socket)]).unwrap();
    let widest = rng.choice([None, None, None, Some(Level::Rack), Some(Level::Spine)]).unwrap();

    let sets_on = |(at, node): (usize, &Node)| {
        let allowed =
            subsets(&node.free, gpus).into_iter().filter(|set| meets(&node.topology, set, require));
        Vec::from_iter(allowed.map(|set| Vec::from_iter(set.into_iter().map(|gpu| (at, gpu)))))
    };
    let mut best = None;
    each_choice(
        &Vec::from_iter(nodes.iter().enumerate().flat_map(sets_on)),
        containers,
        &[],
        &mut |chosen| {
            let (level, cost) = level_and_cost(&nodes, chosen);
            // One container goes by cost alone.
            let rank = ((containers > 1).then_some(level), breadth(&nodes, chosen, level), cost);
            if (mix_models
                || chosen.iter().all(|gpu| nodes[gpu.0].model == nodes[chosen[0].0].model))
                && widest.is_none_or(|widest| level <= widest)
            {
                best = best.into_iter().chain([rank]).min();
            }
        },
    );

    let granted = driver.allocate(
        "gang",
        spec(gpus, |spec| {
            spec.containers = containers;
            spec.require = require;
            spec.mix_models = mix_models;
            spec.needs = conditions(|needs| needs.level = widest);
        }),
    );
    prop_assert_eq!(granted.is_ok(), best.is_some(), "{:?}", granted);
    if let Ok(granted) = granted {
        let mut chosen = Vec::new();
        for container in &granted.containers {
            let at: usize = container.node.to_string()[1..].parse().unwrap();
            prop_assert!(meets(
                &nodes[at].topology,
                &Vec::from_iter(container.gpus.iter()),
                require
            ));
            chosen.extend(container.gpus.iter().map(|gpu| (at, gpu)));
        }
        let (level, cost) = level_and_cost(&nodes, &chosen);
        let placement = granted.placement.unwrap();
        let breadth = breadth(&nodes, &chosen, level);
        prop_assert_eq!(Some(((containers > 1).then_some(level), breadth, cost)), best);
        let bottleneck = placement.bottleneck.as_ref().map(|bottleneck| Reverse(bottleneck.nics));
        prop_assert_eq!(bottleneck, breadth.map(|(_, nics)| nics));
        prop_assert_eq!((placement.cost.value, placement.cost.optimal), (cost, true));
        prop_assert!(containers == 1 || placement.level == level, "{:?} {}", placement, level);
    }
    Ok(())
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn level_nodes_nics_and_cost_equal_brute_force(
        seed: u64,
        gpus in 1usize..=3,
        containers in 1usize..=7,
        mix_models: bool,
    ) {
        check_gang(seed, gpus, containers, mix_models)?;
    }
}
