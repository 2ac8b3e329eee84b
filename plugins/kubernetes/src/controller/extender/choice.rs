//! Which nodes will do for a pod, and which is best.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tightknit_client::{self as wire, Conditions, Level, NodeState};
use tightknit_scheduler::shared::Forecast;
use tightknit_scheduler::{GpuSet, NoFit, Require, Solver};

use crate::controller::cluster::{Cluster, Entry, Pod};
use crate::controller::names;

/// Answers for one pod about any node.
pub struct Judge<'a> {
    cluster: &'a Cluster,
    pod: &'a Pod,
    rule: Rule<'a>,
    /// Most nodes are alike.
    forecasts: FxHashMap<(*const Solver, GpuSet), Result<Forecast, NoFit>>,
}

enum Rule<'a> {
    Anywhere(Option<Require>),
    Seat(&'a str),
    Nowhere(String),
}

/// Whether a pod outside a gang waits for a grant.
pub fn needs_grant(pod: &Pod, by_namespace: bool) -> bool {
    !pod.sizes.is_empty()
        && pod.note(names::GANG).is_none()
        && (by_namespace || pod.note(names::QUEUE).is_some())
}

impl<'a> Judge<'a> {
    pub fn new(cluster: &'a Cluster, pod: &'a Pod, queue_by_namespace: bool) -> Self {
        let rule = match cluster.seats.get(&pod.uid) {
            Some(node) => Rule::Seat(node),
            None if pod.sizes.is_empty() => Rule::Anywhere(None),
            None if pod.gang_is_annotation => {
                Rule::Nowhere(format!("{} is an annotation; make it a label", names::GANG))
            }
            None if needs_grant(pod, queue_by_namespace) => {
                Rule::Nowhere("the pod waits for its queue; its events say why".into())
            }
            None if pod.note(names::GANG).is_some() && pod.note(names::ALLOCATION).is_none() => {
                Rule::Nowhere(format!(
                    "the pod has the label {} but no grant; create it again, with the scheduling gate {}",
                    names::GANG,
                    names::GATE
                ))
            }
            // Its gang's grant is not yet in our view, and its node affinity says where it goes.
            None if pod.note(names::GANG).is_some() => Rule::Anywhere(None),
            None => links(pod).map_or_else(Rule::Nowhere, Rule::Anywhere),
        };
        Self { cluster, pod, rule, forecasts: FxHashMap::default() }
    }

    /// Why the pod may not go there. Counting GPUs is left to kube-scheduler, but for those of a grant.
    pub fn objection(&mut self, node: &str) -> Option<String> {
        let require = match &self.rule {
            Rule::Nowhere(reason) => return Some(reason.clone()),
            Rule::Seat(own) => {
                return (*own != node).then(|| "the pod is granted another node".into());
            }
            Rule::Anywhere(_)
                if self.pod.sizes.is_empty() || self.pod.note(names::GANG).is_some() =>
            {
                return None;
            }
            Rule::Anywhere(require) => *require,
        };
        let Some((entry, forecast)) = self.forecast(node) else {
            return require.map(|_| {
                format!("the node's GPU links are unknown, so {} cannot be met", names::REQUIRE)
            });
        };
        match forecast {
            _ if entry.node.state != NodeState::Open => {
                Some("the node is cordoned; see `tightknit nodes`".into())
            }
            Err(NoFit::TooFewFree { .. }) if !entry.node.allocations.is_empty() => {
                Some("the node's GPUs are granted to other pods".into())
            }
            Err(unmet) if require.is_some() => {
                let solver = &entry.solver;
                Some(match solver.forecast(&self.pod.sizes, solver.usable_gpus(), require) {
                    Ok(_) => unmet.to_string(),
                    Err(lasting) => format!("even on the empty node, {lasting}"),
                })
            }
            _ => None,
        }
    }

    /// The nodes with the cheapest set, the one that leaves the best room first. Real GPUs go before simulated ones.
    pub fn cheapest<'n>(&mut self, nodes: impl Iterator<Item = &'n str>) -> Vec<&'n str> {
        let (mut lowest, mut best) = ((true, u64::MAX), Vec::new());
        for node in nodes {
            let Some((entry, Ok(forecast))) = self.forecast(node) else { continue };
            let cost = (entry.node.simulated, forecast.cost);
            if cost < lowest {
                lowest = cost;
                best.clear();
            }
            if cost == lowest {
                best.push((forecast.room_rank, node));
            }
        }
        if let Some(first) = (0..best.len()).min_by_key(|&place| best[place]) {
            best.swap(0, first);
        }
        best.into_iter().map(|(_, node)| node).collect()
    }

    fn forecast(&mut self, node: &str) -> Option<(&'a Entry, Result<Forecast, NoFit>)> {
        let machine = self.cluster.machines.get(node)?;
        let entry = machine.entry.as_deref()?;
        let require = if let Rule::Anywhere(require) = self.rule { require } else { None };
        let known = self.forecasts.entry((Arc::as_ptr(&entry.solver), machine.free));
        Some((
            entry,
            *known.or_insert_with(|| entry.solver.forecast(&self.pod.sizes, machine.free, require)),
        ))
    }
}

/// One pod lies on one node, so of the levels only NVLink says anything.
fn links(pod: &Pod) -> Result<Option<Require>, String> {
    let mut rest = pod.conditions(names::REQUIRE)?.unwrap_or_default();
    let links = match (rest.links.take(), rest.level.take()) {
        (Some(wire::Require::Nvlink), _) | (_, Some(Level::Nvlink)) => Some(Require::Nvlink),
        (Some(wire::Require::Socket), _) => Some(Require::Socket),
        _ => None,
    };
    if rest == Conditions::default() {
        return Ok(links);
    }
    Err(format!(
        "{} takes only nvlink or socket here; use a nodeSelector, or give the pod a {}",
        names::REQUIRE,
        names::QUEUE
    ))
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use serde_json::json;

    use super::*;
    use crate::controller::cluster::tests::{cluster, pod};

    fn annotated(name: &str, value: &str) -> Pod {
        pod("new", 2, json!({"metadata": {"annotations": {name: value}}}))
    }

    #[test]
    fn a_burst_is_not_promised_one_set_twice() {
        let mut cluster = cluster(&[
            ("a", json!({"x": [0, 1, 2, 3]})),
            ("b", json!({"y": [0, 1, 6, 7]})),
            ("c", json!({})),
        ]);
        let chosen = ["p", "q", "r", "s"].map(|name| {
            let pod = Arc::new(pod(name, 4, json!({})));
            let node = Judge::new(&cluster, &pod, false).cheapest(["b", "c", "a"].into_iter())[0];
            cluster.promise(&pod, node, Instant::now());
            node
        });
        assert_eq!(chosen, ["a", "c", "c", "b"]);
    }

    #[test]
    fn each_objection_says_why() {
        let mut cluster = cluster(&[("a", json!({"x": [1, 2, 3, 4, 5, 6]})), ("b", json!({}))]);
        let why = |cluster: &Cluster, pod: &Pod, node| {
            Judge::new(cluster, pod, false).objection(node).unwrap_or_default()
        };
        let linked = annotated(names::REQUIRE, " NVLink,\n");
        assert_eq!(
            why(&cluster, &linked, "a"),
            "no 2 of the 2 free GPUs are connected over NVLink"
        );
        assert_eq!(why(&cluster, &linked, "b"), "");
        assert!(why(&cluster, &linked, "stranger").contains("unknown"));
        assert_eq!(why(&cluster, &pod("plain", 2, json!({})), "stranger"), "");
        assert!(
            why(&cluster, &annotated(names::REQUIRE, "nvlnk"), "b")
                .starts_with("tightknit/require \"nvlnk\": give nvlink")
        );
        assert!(
            why(&cluster, &annotated(names::REQUIRE, &"x".repeat(2000)), "b")
                .contains("longer than 1024 bytes")
        );
        assert!(why(&cluster, &annotated(names::GANG, "g"), "b").ends_with("make it a label"));
        let labelled = pod("new", 2, json!({"metadata": {"labels": {names::QUEUE: "research"}}}));
        assert!(why(&cluster, &labelled, "b").contains("waits for its queue"));
        let queued = annotated(names::QUEUE, "research");
        assert!(why(&cluster, &queued, "b").contains("waits for its queue"));
        cluster.set_seats([("new".into(), "b".into())].into_iter().collect());
        assert_eq!(
            [why(&cluster, &queued, "a"), why(&cluster, &queued, "b")],
            ["the pod is granted another node", ""]
        );
    }
}
