//! Decides which nodes a pod may go to, and which of them have the cheapest GPU set.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tightknit_client::{self as wire, Conditions, Level, NodeState};
use tightknit_scheduler::shared::Forecast;
use tightknit_scheduler::{GpuSet, NoFit, Require, Solver};

use crate::controller::cache::{Cache, Pod, ServiceNode};
use crate::controller::names;

/// Checks nodes for one pod.
pub struct Filter<'a> {
    cache: &'a Cache,
    pod: &'a Pod,
    rule: Rule<'a>,
    /// The forecasts made so far. Most nodes are alike, so few are needed.
    forecasts: FxHashMap<ForecastKey, Result<Forecast, NoFit>>,
}

/// Where a pod may go.
enum Rule<'a> {
    /// To any node.
    AnyNode,
    /// To any open node whose ungranted GPUs suffice, with these links if any are required.
    WhereGpusFit(Option<Require>),
    /// Only to the node that the service has granted.
    GrantedNode(&'a str),
    /// To no node, for this reason.
    NoNode(String),
}

/// Nodes with the same solver and the same free GPUs have the same forecast.
#[derive(PartialEq, Eq, Hash)]
struct ForecastKey {
    solver: *const Solver,
    free_gpus: GpuSet,
}

/// Orders nodes, best first: those with real GPUs before simulated ones, and then by cost.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct NodeCost {
    is_simulated: bool,
    set_cost: u64,
}

impl<'a> Filter<'a> {
    pub fn new(cache: &'a Cache, pod: &'a Pod, queue_by_namespace: bool) -> Self {
        let rule = Rule::for_pod(cache, pod, queue_by_namespace);
        Self { cache, pod, rule, forecasts: FxHashMap::default() }
    }

    /// Why the pod may not go to the node, if it may not.
    pub fn rejection(&mut self, node: &str) -> Option<String> {
        match self.rule {
            Rule::AnyNode => None,
            Rule::WhereGpusFit(require) => self.rejection_by_gpus(node, require),
            Rule::GrantedNode(granted) if granted == node => None,
            Rule::GrantedNode(_) => Some("the pod is granted another node".into()),
            Rule::NoNode(ref reason) => Some(reason.clone()),
        }
    }

    /// Whether the node could take the pod once other pods have left it.
    pub fn allows_after_evictions(&mut self, name: &str) -> bool {
        let Rule::WhereGpusFit(require) = self.rule else {
            return self.rejection(name).is_none();
        };
        let Some(node) = self.cache.service_node(name) else { return require.is_none() };
        let all_gpus = node.solver.usable_gpus();
        node.view.state == NodeState::Open
            && node.solver.forecast(&self.pod.gpus_per_container, all_gpus, require).is_ok()
    }

    /// Counting GPUs is left to kube-scheduler, except for granted ones, which it cannot see.
    fn rejection_by_gpus(&mut self, name: &str, require: Option<Require>) -> Option<String> {
        let Some((node, forecast)) = self.forecast(name) else {
            return require.map(|_| {
                format!("the node's GPU links are unknown, so {} cannot be met", names::REQUIRE)
            });
        };
        if node.view.state != NodeState::Open {
            return Some("the node is cordoned; see `tightknit nodes`".into());
        }
        match forecast {
            Err(NoFit::TooFewFree { .. }) if !node.view.allocations.is_empty() => {
                Some("the node's GPUs are granted to other pods".into())
            }
            Err(no_fit) if require.is_some() => {
                let all_gpus = node.solver.usable_gpus();
                match node.solver.forecast(&self.pod.gpus_per_container, all_gpus, require) {
                    Ok(_) => Some(no_fit.to_string()),
                    Err(never_fits) => Some(format!("even on the empty node, {never_fits}")),
                }
            }
            _ => None,
        }
    }

    /// The nodes that tie for the cheapest set. The first is the one that is left least fragmented.
    pub fn cheapest_nodes<'n>(&mut self, nodes: impl Iterator<Item = &'n str>) -> Vec<&'n str> {
        let mut lowest = NodeCost { is_simulated: true, set_cost: u64::MAX };
        // The least fragmentation breaks the tie, and then the name.
        let mut tied = Vec::new();
        for name in nodes {
            let Some((node, Ok(forecast))) = self.forecast(name) else { continue };
            let cost = NodeCost { is_simulated: node.view.simulated, set_cost: forecast.cost };
            if cost < lowest {
                lowest = cost;
                tied.clear();
            }
            if cost == lowest {
                tied.push((forecast.fragmentation, name));
            }
        }
        if let Some(best) = (0..tied.len()).min_by_key(|&index| tied[index]) {
            tied.swap(0, best);
        }
        tied.into_iter().map(|(_, name)| name).collect()
    }

    /// The GPUs that the node's device plugin would give the pod. `None` if the service does not
    /// know the node.
    fn forecast(&mut self, name: &str) -> Option<(&'a ServiceNode, Result<Forecast, NoFit>)> {
        let info = self.cache.nodes.get(name)?;
        let node = info.service.as_deref()?;
        let require = match self.rule {
            Rule::WhereGpusFit(require) => require,
            _ => None,
        };
        let key = ForecastKey { solver: Arc::as_ptr(&node.solver), free_gpus: info.free_gpus };
        let forecast = self.forecasts.entry(key).or_insert_with(|| {
            node.solver.forecast(&self.pod.gpus_per_container, info.free_gpus, require)
        });
        Some((node, *forecast))
    }
}

impl<'a> Rule<'a> {
    fn for_pod(cache: &'a Cache, pod: &Pod, queue_by_namespace: bool) -> Self {
        if let Some(node) = cache.granted_nodes.get(&pod.uid) {
            return Self::GrantedNode(node);
        }
        if !pod.has_gpus() {
            return Self::AnyNode;
        }
        if pod.gang_is_annotation {
            return Self::NoNode(format!("{} is an annotation; make it a label", names::GANG));
        }
        if pod.is_queued_alone(queue_by_namespace) {
            return Self::NoNode("the pod waits for its queue; its events say why".into());
        }
        if pod.is_pinned() {
            // The gang's grant is not in the cache yet, but the pod's node affinity has the node.
            return Self::AnyNode;
        }
        if pod.is_in_gang() {
            return Self::NoNode(format!(
                "the pod has the label {} but no grant; create it again, with the scheduling \
                 gate {}",
                names::GANG,
                names::GATE
            ));
        }
        match required_links(pod) {
            Ok(require) => Self::WhereGpusFit(require),
            Err(reason) => Self::NoNode(reason),
        }
    }
}

/// Reads `tightknit/require` of a pod outside gangs and queues. One pod lies on one node, so it
/// meets every level but NVLink by itself.
pub fn required_links(pod: &Pod) -> Result<Option<Require>, String> {
    let mut conditions = pod.conditions(names::REQUIRE)?.unwrap_or_default();
    let links = conditions.links.take();
    let level = conditions.level.take();
    let has_other_conditions = conditions != Conditions::default();
    if has_other_conditions {
        return Err(format!(
            "{} takes only nvlink or socket here; use a nodeSelector, or give the pod a {}",
            names::REQUIRE,
            names::QUEUE
        ));
    }
    if links == Some(wire::Require::Nvlink) || level == Some(Level::Nvlink) {
        Ok(Some(Require::Nvlink))
    } else if links == Some(wire::Require::Socket) {
        Ok(Some(Require::Socket))
    } else {
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use serde_json::json;

    use super::*;
    use crate::controller::cache::tests::{cache, pod};

    fn annotated(name: &str, value: &str) -> Pod {
        pod("new", 2, json!({"metadata": {"annotations": {name: value}}}))
    }

    #[test]
    fn a_burst_is_not_sent_to_one_set_twice() {
        let mut cache = cache(&[
            ("a", json!({"x": [0, 1, 2, 3]})),
            ("b", json!({"y": [0, 1, 6, 7]})),
            ("c", json!({})),
        ]);
        let chosen = ["p", "q", "r", "s"].map(|name| {
            let pod = Arc::new(pod(name, 4, json!({})));
            let node =
                Filter::new(&cache, &pod, false).cheapest_nodes(["b", "c", "a"].into_iter())[0];
            cache.assume_pod(&pod, node, Instant::now());
            node
        });
        assert_eq!(chosen, ["a", "c", "c", "b"]);
    }

    #[test]
    fn each_rejection_says_why() {
        let mut cache = cache(&[("a", json!({"x": [1, 2, 3, 4, 5, 6]})), ("b", json!({}))]);
        let why = |cache: &Cache, pod: &Pod, node| {
            Filter::new(cache, pod, false).rejection(node).unwrap_or_default()
        };
        let linked = annotated(names::REQUIRE, " NVLink,\n");
        assert_eq!(why(&cache, &linked, "a"), "no 2 of the 2 free GPUs are connected over NVLink");
        assert_eq!(why(&cache, &linked, "b"), "");
        assert!(why(&cache, &linked, "stranger").contains("unknown"));
        assert_eq!(why(&cache, &pod("plain", 2, json!({})), "stranger"), "");
        assert!(
            why(&cache, &annotated(names::REQUIRE, "nvlnk"), "b")
                .starts_with("tightknit/require \"nvlnk\": give nvlink")
        );
        assert!(
            why(&cache, &annotated(names::REQUIRE, &"x".repeat(2000)), "b")
                .contains("longer than 1024 bytes")
        );
        assert!(why(&cache, &annotated(names::GANG, "g"), "b").ends_with("make it a label"));
        let labelled = pod("new", 2, json!({"metadata": {"labels": {names::QUEUE: "research"}}}));
        assert!(why(&cache, &labelled, "b").contains("waits for its queue"));
        let queued = annotated(names::QUEUE, "research");
        assert!(why(&cache, &queued, "b").contains("waits for its queue"));
        cache.set_granted_nodes([("new".into(), "b".into())].into_iter().collect());
        assert_eq!(
            [why(&cache, &queued, "a"), why(&cache, &queued, "b")],
            ["the pod is granted another node", ""]
        );
    }
}
