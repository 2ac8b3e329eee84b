//! Which nodes a pod's selectors and tolerations allow.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    self as core, NodeSelectorRequirement, NodeSelectorTerm, PodAffinityTerm, Taint, Toleration,
};
use kube::core::{Selector, SelectorExt};

use super::resources::Resources;

/// A node as Kubernetes has it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Host {
    pub name: String,
    pub address: Option<String>,
    pub allocatable: Resources,
    labels: BTreeMap<String, String>,
    taints: Vec<Taint>,
}

impl Host {
    pub fn read(node: core::Node) -> Self {
        let (spec, status) = (node.spec.unwrap_or_default(), node.status.unwrap_or_default());
        let mut taints = spec.taints.unwrap_or_default();
        taints.retain(|taint| taint.effect != "PreferNoSchedule");
        if spec.unschedulable == Some(true) {
            let (key, effect) = ("node.kubernetes.io/unschedulable".into(), "NoSchedule".into());
            taints.push(Taint { key, effect, ..Taint::default() });
        }
        Self {
            name: node.metadata.name.unwrap_or_default(),
            address: status
                .addresses
                .into_iter()
                .flatten()
                .find(|it| it.type_ == "InternalIP")
                .map(|it| it.address),
            allocatable: Resources::of(status.allocatable.as_ref()),
            labels: node.metadata.labels.unwrap_or_default(),
            taints,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Selection {
    labels: BTreeMap<String, String>,
    /// One of these must hold, if there are any.
    pub terms: Vec<NodeSelectorTerm>,
    tolerations: Vec<Toleration>,
    /// Whether it may not share a node with a pod that has its labels.
    pub shuns_its_like: bool,
    /// Whether it asks kube-scheduler to favour some nodes.
    pub has_wishes: bool,
}

impl Selection {
    pub fn of(spec: &core::PodSpec, own_labels: &BTreeMap<String, String>) -> Self {
        let affinity = spec.affinity.clone().unwrap_or_default();
        let (node, anti) = (
            affinity.node_affinity.unwrap_or_default(),
            affinity.pod_anti_affinity.unwrap_or_default(),
        );
        let selects_itself = |term: PodAffinityTerm| {
            let selector =
                term.label_selector.and_then(|selector| Selector::try_from(selector).ok());
            selector.is_some_and(|selector| selector.matches(own_labels))
        };
        Self {
            labels: spec.node_selector.clone().unwrap_or_default(),
            terms: node
                .required_during_scheduling_ignored_during_execution
                .unwrap_or_default()
                .node_selector_terms,
            tolerations: spec.tolerations.clone().unwrap_or_default(),
            shuns_its_like: anti
                .required_during_scheduling_ignored_during_execution
                .into_iter()
                .flatten()
                .any(selects_itself),
            has_wishes: node.preferred_during_scheduling_ignored_during_execution.is_some()
                || anti.preferred_during_scheduling_ignored_during_execution.is_some()
                || affinity.pod_affinity.is_some()
                || spec.topology_spread_constraints.is_some(),
        }
    }

    pub fn allows(&self, host: &Host) -> bool {
        let holds = |term: &NodeSelectorTerm| {
            let labels = term
                .match_expressions
                .iter()
                .flatten()
                .map(|rule| meets(host.labels.get(&rule.key), rule));
            let fields =
                term.match_fields.iter().flatten().map(|rule| meets(Some(&host.name), rule));
            // An empty term holds for no node.
            labels.chain(fields).reduce(|a, b| a && b).unwrap_or(false)
        };
        self.labels.iter().all(|(name, value)| host.labels.get(name) == Some(value))
            && (self.terms.is_empty() || self.terms.iter().any(holds))
            && host
                .taints
                .iter()
                .all(|taint| self.tolerations.iter().any(|it| tolerates(it, taint)))
    }
}

fn meets(value: Option<&String>, rule: &NodeSelectorRequirement) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(values.first()));
    match rule.operator.as_str() {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => value.is_none_or(|value| !values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(own, bound)| own > bound),
        "Lt" => numbers.is_some_and(|(own, bound)| own < bound),
        _ => false,
    }
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let text = |field: &Option<String>| field.clone().unwrap_or_default();
    let covers = |field: &Option<String>, own: &str| ["", own].contains(&&*text(field));
    covers(&toleration.effect, &taint.effect)
        && covers(&toleration.key, &taint.key)
        && (text(&toleration.operator) == "Exists" || text(&toleration.value) == text(&taint.value))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn allows(mut spec: Value, node_spec: Value) -> bool {
        spec["containers"] = json!([]);
        let node = json!({"metadata": {"name": "a", "labels": {"zone": "west", "rack": "7"}}, "spec": node_spec});
        Selection::of(&from_value(spec).unwrap(), &BTreeMap::new())
            .allows(&Host::read(from_value(node).unwrap()))
    }

    #[test]
    fn one_term_must_hold_whole() {
        let rule = |key: &str, operator: &str, value: &str| json!({"key": key, "operator": operator, "values": [value]});
        let with = |terms| {
            let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
            allows(json!({"affinity": {"nodeAffinity": required}}), json!({}))
        };
        assert!(with(
            json!([{}, {"matchExpressions": [rule("rack", "Gt", "6"), rule("none", "NotIn", "x")]}])
        ));
        assert!(!with(json!([{}])));
        assert!(!with(
            json!([{"matchExpressions": [rule("zone", "In", "west")], "matchFields": [rule("metadata.name", "In", "b")]}])
        ));
        assert!(!allows(json!({"nodeSelector": {"zone": "east"}}), json!({})));
    }

    #[test]
    fn hard_taints_and_a_cordon_need_a_toleration() {
        let tainted =
            |effect: &str| json!({"taints": [{"key": "gpu", "value": "yes", "effect": effect}]});
        let tolerating = |toleration| json!({"tolerations": [toleration]});
        assert!(allows(json!({}), tainted("PreferNoSchedule")));
        assert!(!allows(json!({}), json!({"unschedulable": true})));
        assert!(allows(tolerating(json!({"key": "gpu", "value": "yes"})), tainted("NoExecute")));
        assert!(allows(tolerating(json!({"operator": "Exists"})), tainted("NoSchedule")));
        assert!(!allows(tolerating(json!({"key": "gpu", "value": "no"})), tainted("NoSchedule")));
        assert!(!allows(
            tolerating(json!({"operator": "Exists", "effect": "NoExecute"})),
            tainted("NoSchedule")
        ));
    }
}
