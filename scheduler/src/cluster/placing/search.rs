//! The best place for an ask: the tightest level that holds it, and the lowest cost there.

use std::fmt;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::gang::{Gang, Score, Spread, cost_of};
use super::layout::Area;
use super::need::Family;
use super::{Ask, Basis, Inventory, Need, NodeId, SIMULATED, View};
use crate::cluster::{Conditions, Level, LostOn, RunnerUp};
use crate::solver::{Load, Packing};
use crate::{GpuSet, Policy};

const MAX_KEPT_IDEALS: usize = 4096;

/// One way to hold an ask: on one node, or within one area of a tier.
pub(crate) struct Route {
    pub need: Need,
    pub tier: Option<usize>,
}

/// Routes that are equally tight.
type Routes = SmallVec<[Route; 1]>;

/// One node's part of a placement.
pub(crate) struct Share {
    pub node: NodeId,
    pub load: Load,
    pub packing: Packing,
}

/// A placement.
pub(crate) struct Found {
    /// Neighbours come together.
    pub shares: SmallVec<[Share; 1]>,
    pub cost: u64,
    pub optimal: bool,
    pub lower_bound: u64,
    pub level: Level,
    pub place: Option<Arc<str>>,
    pub runner_up: Option<RunnerUp>,
    tier: Option<usize>,
}

/// What an empty cluster offers.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Ideal {
    pub level: Level,
    pub cost: u64,
    /// The tier and kind of GPUs for which the cost is a proven floor.
    floor_of: Option<(usize, bool)>,
}

/// Another rule for choosing among the free GPUs, for comparison.
pub(crate) trait Chooser: fmt::Debug + Send {
    /// The GPUs on each node for containers that are known to fit.
    fn choose(
        &self,
        inventory: &Inventory,
        need: &Need,
        basis: Basis,
        containers: usize,
    ) -> Vec<(NodeId, GpuSet)>;
}

impl Inventory {
    /// The ways to hold an ask, best first: real GPUs before simulated, then tighter before wider.
    pub fn routes(&self, ask: &Ask) -> SmallVec<[Routes; 1]> {
        if ask.containers == 1 {
            return smallvec![smallvec![Route { need: ask.least_on_a_node(), tier: None }]];
        }
        let (layout, widest) = (self.layout(), ask.level());
        let level_of = |tier: usize| layout.areas[layout.tiers[tier][0]].level;
        let allowed =
            |&tier: &usize| ask.node.is_none() && widest != Level::Node && level_of(tier) <= widest;
        let (fabrics, wider): (Vec<_>, Vec<_>) = (0..layout.tiers.len())
            .filter(allowed)
            .partition(|&tier| level_of(tier) == Level::Nvlink);
        let fits_a_node = ask.total_gpus() <= self.largest_node_gpus();
        let mut routes = SmallVec::new();
        for families in self.families_for(ask).chunk_by(|a, b| a.simulated == b.simulated) {
            let each = || families.iter().cloned().map(Some);
            let on_a_node = |linked| {
                each().filter(move |_| fits_a_node).map(move |family| Route {
                    need: ask.all_on_a_node(family, linked),
                    tier: None,
                })
            };
            let across = |&tier: &usize| {
                each()
                    .map(move |family| Route { need: ask.some_on_a_node(family), tier: Some(tier) })
            };
            routes.push(on_a_node(true).chain(fabrics.iter().flat_map(across)).collect());
            routes.extend((widest >= Level::Node).then(|| on_a_node(false).collect()));
            routes.extend(wider.iter().map(|tier| across(tier).collect()));
        }
        routes
    }

    pub(super) fn families_for(&self, ask: &Ask) -> Vec<Family> {
        let is_wanted = |family: &&Family| {
            let model = family.model.as_ref().and_then(Option::as_deref);
            ask.conditions.iter().all(|conditions| conditions.admits_model(model))
        };
        let mut families = Vec::from_iter(self.families.keys().filter(is_wanted).cloned());
        if ask.mix_models {
            families.iter_mut().for_each(|family| family.model = None);
            families.dedup();
        }
        families
    }

    /// The areas of a tier in which a view has room for some containers.
    pub fn roomy_areas<'a>(
        &'a self,
        view: &'a View,
        tier: usize,
        containers: usize,
    ) -> impl Iterator<Item = &'a Area> {
        let layout = self.layout();
        let areas = layout.tiers[tier].iter().take_while(move |_| view.room() >= containers);
        areas
            .map(|&area| &layout.areas[area])
            .filter(move |area| view.room_below(area.vertex) >= containers)
    }

    pub fn fits(&self, ask: &Ask, basis: Basis) -> bool {
        if ask.ideal.is_some() && ask.containers > 1 && basis != Basis::Soonest {
            return self.find(ask, basis).is_some();
        }
        // The widest routes are the likeliest.
        self.routes(ask).iter().rev().flatten().any(|Route { need, tier }| {
            let view = self.view(ask, need, basis);
            tier.map_or(view.room() > 0, |tier| {
                self.roomy_areas(&view, tier, ask.containers).next().is_some()
            })
        })
    }

    /// Adds to an ask each preference that still lets it fit, and names the others.
    pub fn with_preferences(
        &self,
        mut ask: Ask,
        prefers: Option<&Conditions>,
        basis: Basis,
    ) -> (Ask, Vec<String>) {
        let Some(Conditions { level, model, memory_mib, near_nic, launcher, labels }) =
            prefers.cloned()
        else {
            return (ask, Vec::new());
        };
        let none = Conditions::default;
        let preferences = [
            ("level", Conditions { level, ..none() }),
            ("model", Conditions { model, ..none() }),
            ("memory_mib", Conditions { memory_mib, ..none() }),
            ("near_nic", Conditions { near_nic, ..none() }),
            ("launcher", Conditions { launcher, ..none() }),
            ("labels", Conditions { labels, ..none() }),
        ];
        let mut unmet = Vec::new();
        for (name, preference) in preferences.into_iter().filter(|(_, each)| *each != none()) {
            ask.conditions.push(Arc::new(preference));
            if !self.fits(&ask, basis) {
                ask.conditions.pop();
                unmet.push(name.into());
            }
        }
        (ask, unmet)
    }

    pub fn ideal(&self, ask: &Ask) -> Option<Ideal> {
        if let Some(&ideal) = self.ideals.borrow().get(ask) {
            return ideal;
        }
        let ideal = self.find(ask, Basis::Empty).map(|found| {
            let is_floor = found.optimal && ask.policy == Policy::Pack;
            let simulated = self[found.shares[0].node].simulated;
            Ideal {
                level: found.level,
                cost: found.cost,
                floor_of: found.tier.filter(|_| is_floor).map(|tier| (tier, simulated)),
            }
        });
        // NodeFilter are large, and soon replaced.
        if ask.rooms.is_some() {
            return ideal;
        }
        let mut ideals = self.ideals.borrow_mut();
        if ideals.len() == MAX_KEPT_IDEALS {
            ideals.clear();
        }
        ideals.insert(ask.clone(), ideal);
        ideal
    }

    pub fn find(&self, ask: &Ask, basis: Basis) -> Option<Found> {
        self.routes(ask).iter().find_map(|routes| {
            let found = routes.iter().filter_map(|route| match route.tier {
                None => self.on_a_node(ask, &route.need, basis),
                Some(tier) => self.in_an_area(ask, &route.need, tier, basis),
            });
            found.reduce(|one, other| self.better(one, other, &routes[0].need))
        })
    }

    /// The placement that another rule makes of an ask that fits.
    pub fn find_by(&self, chooser: &dyn Chooser, ask: &Ask, basis: Basis) -> Option<Found> {
        let families = match ask.containers {
            1 => vec![None],
            _ => self.families_for(ask).into_iter().map(Some).collect(),
        };
        let mut needs = families.into_iter().map(|family| ask.some_on_a_node(family));
        let need = needs.find(|need| self.view(ask, need, basis).room() >= ask.containers)?;
        let sets = chooser.choose(self, &need, basis, ask.containers);
        self.priced(
            sets.into_iter()
                .map(|(node, gpus)| self.share(&need, node, gpus, gpus.len() / ask.gpus)),
        )
    }

    fn on_a_node(&self, ask: &Ask, need: &Need, basis: Basis) -> Option<Found> {
        let view = self.view(ask, need, basis);
        let (node, best) = view.best()?;
        let mut found =
            self.priced([self.share(need, node, need.choice(&self[node], basis), ask.containers)])?;
        found.runner_up = view.runner_up().map(|(other, is_tied)| RunnerUp {
            place: view.node_of(&other).map(|other| Arc::clone(&self[other].name.0)),
            cost: need.score(other.first & !SIMULATED),
            lost_on: match other.first ^ best.first {
                SIMULATED.. => LostOn::Simulated,
                1.. => LostOn::Cost,
                0 if is_tied => LostOn::Order,
                0 => LostOn::Room,
            },
        });
        Some(found)
    }

    fn in_an_area(&self, ask: &Ask, need: &Need, tier: usize, basis: Basis) -> Option<Found> {
        let view = self.view(ask, need, basis);
        let mut areas = Vec::from_iter(self.roomy_areas(&view, tier, ask.containers));
        areas.first()?;
        let mut floor = None;
        if basis != Basis::Empty {
            areas.sort_by_key(|area| area.free_gpus());
            let simulated = need.family.as_ref().is_some_and(|family| family.simulated);
            let ideal = (areas.len() > 2)
                .then(|| self.ideal(&Ask { ideal: None, ..ask.clone() }))
                .flatten();
            floor = ideal
                .filter(|ideal| ideal.floor_of == Some((tier, simulated)))
                .map(|ideal| ideal.cost);
        }
        let mut gang = Gang::new(self, &view, need, basis, ask.containers);
        let (mut tried, mut lower_bound) = (Vec::<(Spread, &Area)>::new(), u64::MAX);
        for area in areas {
            let spread = gang.spread_over(area);
            lower_bound = lower_bound.min(spread.lower_bound.max(floor.unwrap_or(0)));
            tried.push((spread, area));
            tried.sort_by_key(|(spread, _)| spread.score);
            tried.truncate(2);
            if tried.len() == 2 && Some(cost_of(tried[0].0.score)) == floor {
                break;
            }
        }
        let (best, area) = &tried[0];
        let need = &Need { policy: ask.policy, ..need.clone() };
        let share = |&(node, count): &(NodeId, usize)| {
            self.share(need, node, need.choice(&self[node], basis), count)
        };
        let mut found = self.priced(best.shares.iter().map(share))?;
        if ask.policy == Policy::Pack {
            (found.optimal, found.lower_bound) =
                (lower_bound >= found.cost, lower_bound.min(found.cost));
            if ask.ideal.is_some_and(|(_, ideal)| found.cost > ideal) {
                return None;
            }
        }
        found.tier = Some(tier);
        // One node of an NVLink domain, whose own matrix shows no NVLink between the GPUs.
        if area.level < found.level {
            (found.level, found.place) = (area.level, area.name.clone());
        }
        found.runner_up =
            tried.get(1).filter(|_| ask.policy == Policy::Pack).map(|(other, area)| RunnerUp {
                place: area.name.clone(),
                cost: cost_of(other.score),
                lost_on: lost_on(
                    (best.score, tried[0].1.free_gpus()),
                    (other.score, area.free_gpus()),
                ),
            });
        Some(found)
    }

    fn share(&self, need: &Need, node: NodeId, free: GpuSet, containers: usize) -> Option<Share> {
        let packing = need.pack(&self[node], free, containers).ok()?;
        Some(Share { node, load: need.load(free, containers), packing })
    }

    /// Adds up the cost of some shares, and finds what holds them.
    fn priced(&self, shares: impl IntoIterator<Item = Option<Share>>) -> Option<Found> {
        let mut shares: SmallVec<[Share; 1]> = shares.into_iter().collect::<Option<_>>()?;
        let (level, place, between) = match shares.as_slice() {
            [Share { node, packing, .. }] => {
                let level = if packing.linked && packing.gpus.len() > 1 {
                    Level::Nvlink
                } else {
                    Level::Node
                };
                (level, Some(Arc::clone(&self[*node].name.0)), 0)
            }
            _ => {
                let layout = self.layout();
                shares.sort_by_key(|share| layout.leaf(share.node));
                let (area, between) = layout.between(
                    shares.iter().map(|share| (share.node, share.packing.gpus.len() as u64)),
                );
                (area.level, area.name.clone(), between)
            }
        };
        let sum = |of: fn(&Packing) -> u64| {
            between + shares.iter().map(|share| of(&share.packing)).sum::<u64>()
        };
        let (cost, lower_bound) = (sum(|packing| packing.cost), sum(|packing| packing.lower_bound));
        let optimal = shares.iter().all(|share| share.packing.optimal);
        Some(Found {
            shares,
            cost,
            optimal,
            lower_bound,
            level,
            place,
            runner_up: None,
            tier: None,
        })
    }

    /// The better of two placements at one level, with the other as its runner-up if that is nearer.
    fn better(&self, one: Found, other: Found, need: &Need) -> Found {
        let rank = |found: &Found| {
            let free: usize = found.shares.iter().map(|share| self[share.node].free().len()).sum();
            (Score::from(need.score(found.cost)) << 64 | free as Score, found.shares.len() as u32)
        };
        let (mut best, second) =
            if rank(&other) < rank(&one) { (other, one) } else { (one, other) };
        if best.runner_up.as_ref().is_none_or(|own| need.score(second.cost) < need.score(own.cost))
        {
            let lost_on = lost_on(rank(&best), rank(&second));
            best.runner_up = Some(RunnerUp { place: second.place, cost: second.cost, lost_on });
        }
        if !second.optimal && second.lower_bound < best.cost && need.policy == Policy::Pack {
            (best.optimal, best.lower_bound) = (false, best.lower_bound.min(second.lower_bound));
        }
        best
    }
}

fn lost_on(winner: (Score, u32), loser: (Score, u32)) -> LostOn {
    match cost_of(winner.0) == cost_of(loser.0) {
        false => LostOn::Cost,
        true if winner == loser => LostOn::Order,
        true => LostOn::Room,
    }
}
