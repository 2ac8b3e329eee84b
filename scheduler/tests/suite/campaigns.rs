//! Finding slow nodes, on a model of a cluster whose true speeds are known.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tightknit_scheduler::measure::{
    Budget, Campaign, Entrant, Judgement, Kind, StoredFigures, Test, Verdict,
};

const FULL_SPEED: f64 = 100_000.0;

/// Speeds are shares of the full speed, and 1 where none is given.
#[derive(Default)]
struct Site {
    entrants: Vec<Entrant>,
    gpus: BTreeMap<usize, f64>,
    network: BTreeMap<usize, f64>,
    uplinks: BTreeMap<String, f64>,
    /// Every test of these nodes fails.
    broken: BTreeSet<usize>,
    /// Only the uplink tests of these nodes fail.
    broken_later: BTreeSet<usize>,
    stored: StoredFigures,
    /// The standard deviation of a result, as a share of it.
    noise: f64,
    seed: u64,
}

struct Outcome {
    judgement: Judgement,
    rounds: usize,
    tests: Vec<Test>,
}

fn kind() -> Kind {
    Kind { is_simulated: false, gpus: 8, models: "H100".into() }
}

impl Site {
    /// With a `rack_size` of 0, no racks are known.
    fn new(nodes: usize, rack_size: usize) -> Self {
        let entrant = |node: usize| Entrant {
            kind: kind(),
            rack: node.checked_div(rack_size).map(|rack| format!("rack{rack}").into()),
            ..Entrant::default()
        };
        Self { entrants: (0..nodes).map(entrant).collect(), ..Self::default() }
    }

    /// Only node 0 is judged. The others are its partners, and were last measured at full speed.
    fn with_partners(nodes: usize, rack_size: usize) -> Self {
        let mut site = Self::new(nodes, rack_size);
        for partner in &mut site.entrants[1..] {
            partner.is_only_partner = true;
            partner.stored_network = Some(FULL_SPEED as u32);
        }
        site.stored.network = vec![FULL_SPEED as u32; 5];
        site.stored.uplinks = vec![FULL_SPEED as u32; 5];
        site
    }

    fn fails(&self, test: Test) -> bool {
        let has_any = |nodes: &BTreeSet<usize>| test.nodes().iter().any(|it| nodes.contains(it));
        has_any(&self.broken) || (matches!(test, Test::Uplink(..)) && has_any(&self.broken_later))
    }

    fn true_speed(&self, test: Test) -> f64 {
        let nodes = test.nodes();
        let &[a, b] = nodes.as_slice() else { return *self.gpus.get(&nodes[0]).unwrap_or(&1.0) };
        let mut limits = vec![self.network.get(&a), self.network.get(&b)];
        let racks = [a, b].map(|node| self.entrants[node].rack.as_deref().unwrap_or_default());
        if racks[0] != racks[1] {
            limits.extend(racks.map(|rack| self.uplinks.get(rack)));
        }
        limits.into_iter().flatten().copied().fold(1.0, f64::min)
    }

    fn measure(&self) -> Outcome {
        let mut random = fastrand::Rng::with_seed(self.seed);
        let mut campaign = Campaign::new(&self.entrants, [(kind(), self.stored.clone())].into());
        let mut tests = Vec::new();
        loop {
            let round = campaign.next_round();
            if round.is_empty() {
                return Outcome { judgement: campaign.judge(), rounds: campaign.rounds(), tests };
            }
            let mut in_round = BTreeSet::new();
            for &test in &round {
                assert!(test.nodes().into_iter().all(|node| in_round.insert(node)), "{test:?}");
                // The sum of twelve uniform numbers is close to normal, with a variance of 1.
                let normal = (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
                let speed = FULL_SPEED * self.true_speed(test) * (1.0 + self.noise * normal);
                campaign
                    .record(test, if self.fails(test) { Err("hung") } else { Ok(speed as u32) });
            }
            tests.extend(round);
        }
    }
}

impl Outcome {
    fn nodes(&self, verdict: Verdict) -> Vec<usize> {
        let nodes = self.judgement.nodes.iter();
        let with_verdict =
            nodes.filter(|it| [it.gpus.verdict, it.network.verdict].contains(&verdict));
        with_verdict.map(|it| it.node).collect()
    }

    fn network_verdicts(&self) -> Vec<Verdict> {
        self.judgement.nodes.iter().map(|node| node.network.verdict).collect()
    }

    fn racks(&self, verdict: Verdict) -> Vec<&str> {
        let uplinks = self.judgement.uplinks.iter();
        uplinks.filter(|it| it.figure.verdict == verdict).map(|it| &*it.rack).collect()
    }
}

#[test]
fn any_one_slow_node_is_found_at_any_size() {
    for (nodes, rack_size) in [(3, 0), (4, 0), (7, 0), (7, 1), (7, 2), (9, 3), (32, 0), (32, 8)] {
        for slow in 0..nodes {
            let mut site = Site::new(nodes, rack_size);
            site.network.insert(slow, 0.5);
            let outcome = site.measure();
            assert_eq!(outcome.nodes(Verdict::Slow), [slow], "{nodes} in racks of {rack_size}");
            assert!(outcome.racks(Verdict::Slow).is_empty());
        }
    }
}

#[test]
fn any_two_slow_nodes_among_seven_are_found() {
    for first in 0..7 {
        for second in first + 1..7 {
            let mut site = Site::new(7, 0);
            site.network.extend([(first, 0.3), (second, 0.3)]);
            assert_eq!(site.measure().nodes(Verdict::Slow), [first, second]);
        }
    }
}

#[test]
fn a_slow_uplink_is_not_blamed_on_its_nodes() {
    for (nodes, rack_size) in [(6, 2), (9, 3), (16, 4), (64, 8)] {
        let mut site = Site::new(nodes, rack_size);
        site.uplinks.insert("rack1".into(), 0.4);
        let outcome = site.measure();
        assert_eq!(outcome.racks(Verdict::Slow), ["rack1"]);
        assert!(outcome.nodes(Verdict::Slow).is_empty());
    }
}

#[test]
fn a_network_that_is_slower_between_all_racks_blames_nobody() {
    // The last rack has one node, which can only be tested across racks.
    let mut site = Site::new(17, 4);
    site.uplinks.extend((0..5).map(|rack| (format!("rack{rack}"), 0.2)));
    let outcome = site.measure();
    assert!(outcome.nodes(Verdict::Slow).is_empty() && outcome.racks(Verdict::Slow).is_empty());
}

#[test]
fn slow_nodes_that_pass_for_the_norm_get_no_uplink_blamed() {
    let mut site = Site::new(11, 1);
    site.network.extend([0, 2, 4, 5].map(|node| (node, 0.3)));
    assert!(site.measure().racks(Verdict::Slow).is_empty());
}

#[test]
fn two_nodes_and_two_racks_are_too_few_to_judge() {
    let mut site = Site::new(2, 0);
    site.network.insert(0, 0.1);
    assert_eq!(site.measure().nodes(Verdict::TooFew), [0, 1]);

    let mut site = Site::new(8, 4);
    site.uplinks.insert("rack0".into(), 0.1);
    let outcome = site.measure();
    assert_eq!(outcome.racks(Verdict::TooFew), ["rack0", "rack1"]);
    assert!(outcome.judgement.uplinks[0].is_slower_than_within);
}

#[test]
fn one_node_is_judged_by_stored_figures_with_partners_that_are_not() {
    for (nodes, rack_size) in [(3, 0), (6, 2), (3, 1)] {
        for (speed, verdict) in [(0.5, Verdict::Slow), (1.0, Verdict::Fine)] {
            let mut site = Site::with_partners(nodes, rack_size);
            site.network.insert(0, speed);
            assert_eq!(site.measure().network_verdicts(), [verdict], "racks of {rack_size}");
        }
    }
}

#[test]
fn a_partner_that_has_gone_bad_gets_no_node_blamed() {
    let mut site = Site::with_partners(2, 0);
    site.network.insert(1, 0.3);
    let outcome = site.measure();
    assert_eq!((outcome.network_verdicts(), outcome.rounds), (vec![Verdict::Unconfirmed], 3));

    // The node's only rack mate is slow or dead, and another rack clears the node.
    let mut site = Site::with_partners(6, 2);
    site.network.insert(1, 0.3);
    assert_eq!(site.measure().network_verdicts(), [Verdict::Fine]);
    site.broken.insert(1);
    assert_eq!(site.measure().network_verdicts(), [Verdict::Fine]);
}

#[test]
fn a_node_whose_rack_mates_are_busy_is_not_blamed_for_its_uplink() {
    let mut site = Site::with_partners(9, 1);
    site.entrants[0].has_absent_rack_mates = true;
    site.uplinks.insert("rack0".into(), 0.3);
    let outcome = site.measure();
    assert_eq!(outcome.network_verdicts(), [Verdict::Unconfirmed]);
    assert_eq!(outcome.tests.iter().filter(|test| matches!(test, Test::Pair(..))).count(), 2);
}

#[test]
fn a_failed_uplink_test_is_repeated_once_with_other_nodes() {
    let mut site = Site::new(8, 4);
    for (broken, verdict) in [(0, Verdict::TooFew), (1, Verdict::Failed)] {
        site.broken_later.insert(broken);
        let mut outcome = site.measure();
        assert_eq!(outcome.racks(verdict), ["rack0", "rack1"]);
        outcome.tests.retain(|test| matches!(test, Test::Uplink(..)));
        assert_eq!(outcome.tests, [Test::Uplink(0, 4), Test::Uplink(1, 5)]);
    }
}

#[test]
fn nodes_are_compared_only_with_their_own_kind() {
    let mut site = Site::new(12, 0);
    for node in 8..12 {
        site.entrants[node].kind.models = "V100".into();
        site.network.insert(node, 0.2);
        site.gpus.insert(node, 0.2);
    }
    site.gpus.insert(9, 0.1);
    assert_eq!(site.measure().nodes(Verdict::Slow), [9]);
}

#[test]
fn a_node_that_hangs_costs_only_its_pair_a_repeat() {
    let mut site = Site::new(16, 0);
    site.broken.insert(4);
    let outcome = site.measure();
    assert_eq!(outcome.nodes(Verdict::Failed), [4]);
    assert!(outcome.nodes(Verdict::Slow).is_empty());
    let pairs = outcome.tests.iter().filter(|test| matches!(test, Test::Pair(..)));
    assert_eq!(pairs.count(), 8 + 2);
}

/// Prints the figures of the manual with `--nocapture`.
#[test]
fn four_rounds_find_the_slow_hundredth_of_12_500_nodes() {
    for seed in 0..5 {
        let mut site = Site { noise: 0.05, seed, ..Site::new(12_500, 25) };
        let mut random = fastrand::Rng::with_seed(seed + 100);
        let slow = BTreeSet::from_iter(random.choose_multiple(0..12_500, 125));
        for &node in &slow {
            let links = if random.bool() { &mut site.network } else { &mut site.gpus };
            links.insert(node, 0.25 + 0.4 * random.f64());
        }
        let outcome = site.measure();
        let blamed = BTreeSet::from_iter(outcome.nodes(Verdict::Slow));
        let found = blamed.intersection(&slow).count();
        let false_alarms = blamed.len() - found + outcome.racks(Verdict::Slow).len();
        let (rounds, tests) = (outcome.rounds, outcome.tests.len());
        println!("{rounds} rounds, {tests} tests: {found} of 125, {false_alarms} false alarms");
        assert!(rounds <= 4 && found >= 124 && false_alarms <= 12);
    }
}

#[test]
fn measuring_by_itself_keeps_to_its_share() {
    let mut budget = Budget::new(0.01, Duration::ZERO);
    let campaign_cost = Duration::from_secs(500);
    let mut spent = Duration::ZERO;
    for second in (0..100_000).step_by(10) {
        budget.accrue(100, Duration::from_secs(second));
        if budget.affordable_gpus().is_some() {
            budget.spend(campaign_cost);
            spent += campaign_cost;
        }
    }
    assert!(spent.abs_diff(Duration::from_secs(100_000)) <= campaign_cost, "{spent:?}");
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(20),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_good_node_is_never_blamed(
        nodes in 1..40usize,
        rack_size in 0..9usize,
        slow in prop::collection::btree_set(0..40usize, 0..12),
        broken in prop::collection::btree_set(0..40usize, 0..4),
        seed in any::<u64>(),
    ) {
        let mut site = Site { noise: 0.02, seed, broken, ..Site::new(nodes, rack_size) };
        site.network.extend(slow.iter().map(|&node| (node, 0.3)));
        let outcome = site.measure();
        prop_assert!(outcome.nodes(Verdict::Slow).iter().all(|node| slow.contains(node)));
        prop_assert!(outcome.racks(Verdict::Slow).is_empty());
    }
}
