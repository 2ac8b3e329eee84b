//! Which nodes a pod's node selector, node affinity and tolerations allow.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    NodeSelectorRequirement, NodeSelectorTerm, PodAffinityTerm, PodSpec, Taint, Toleration,
};
use kube::core::{Selector, SelectorExt};

use super::kube_node::KubeNode;

/// What a pod says about its node, other than resources.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodeConstraints {
    node_selector: BTreeMap<String, String>,
    /// The required node affinity. If there are any terms, one of them must match.
    pub affinity_terms: Vec<NodeSelectorTerm>,
    tolerations: Vec<Toleration>,
    /// Whether the pod may not share a node with a pod that has the same labels.
    pub has_self_anti_affinity: bool,
    /// Whether the pod asks kube-scheduler to favour some nodes.
    pub has_preferences: bool,
}

impl NodeConstraints {
    pub fn of(spec: &PodSpec, pod_labels: &BTreeMap<String, String>) -> Self {
        let affinity = spec.affinity.clone().unwrap_or_default();
        let node_affinity = affinity.node_affinity.unwrap_or_default();
        let anti_affinity = affinity.pod_anti_affinity.unwrap_or_default();
        let has_preferences =
            node_affinity.preferred_during_scheduling_ignored_during_execution.is_some()
                || anti_affinity.preferred_during_scheduling_ignored_during_execution.is_some()
                || affinity.pod_affinity.is_some()
                || spec.topology_spread_constraints.is_some();
        let required_nodes =
            node_affinity.required_during_scheduling_ignored_during_execution.unwrap_or_default();
        let avoided_pods =
            anti_affinity.required_during_scheduling_ignored_during_execution.unwrap_or_default();
        Self {
            node_selector: spec.node_selector.clone().unwrap_or_default(),
            affinity_terms: required_nodes.node_selector_terms,
            tolerations: spec.tolerations.clone().unwrap_or_default(),
            has_self_anti_affinity: avoided_pods.into_iter().any(|term| selects(term, pod_labels)),
            has_preferences,
        }
    }

    pub fn allows(&self, node: &KubeNode) -> bool {
        self.matches_selector(node) && self.matches_affinity(node) && self.tolerates_taints(node)
    }

    fn matches_selector(&self, node: &KubeNode) -> bool {
        self.node_selector.iter().all(|(name, value)| node.labels.get(name) == Some(value))
    }

    fn matches_affinity(&self, node: &KubeNode) -> bool {
        self.affinity_terms.is_empty()
            || self.affinity_terms.iter().any(|term| matches_term(node, term))
    }

    fn tolerates_taints(&self, node: &KubeNode) -> bool {
        node.hard_taints
            .iter()
            .all(|taint| self.tolerations.iter().any(|toleration| tolerates(toleration, taint)))
    }
}

/// Whether the term selects a pod with these labels.
fn selects(term: PodAffinityTerm, pod_labels: &BTreeMap<String, String>) -> bool {
    let Some(selector) = term.label_selector else { return false };
    Selector::try_from(selector).is_ok_and(|selector| selector.matches(pod_labels))
}

fn matches_term(node: &KubeNode, term: &NodeSelectorTerm) -> bool {
    let label_rules = term.match_expressions.as_deref().unwrap_or_default();
    let field_rules = term.match_fields.as_deref().unwrap_or_default();
    // An empty term matches no node.
    if label_rules.is_empty() && field_rules.is_empty() {
        return false;
    }
    // The only field that a term can name is `metadata.name`.
    label_rules.iter().all(|rule| matches_rule(node.labels.get(&rule.key), rule))
        && field_rules.iter().all(|rule| matches_rule(Some(&node.name), rule))
}

/// `value` is the node's value for the rule's key.
fn matches_rule(value: Option<&String>, rule: &NodeSelectorRequirement) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    match rule.operator.as_str() {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => value.is_none_or(|value| !values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => compare_as_numbers(value, values.first()) == Some(Ordering::Greater),
        "Lt" => compare_as_numbers(value, values.first()) == Some(Ordering::Less),
        _ => false,
    }
}

fn compare_as_numbers(value: Option<&String>, bound: Option<&String>) -> Option<Ordering> {
    let value: i64 = value?.parse().ok()?;
    let bound: i64 = bound?.parse().ok()?;
    Some(value.cmp(&bound))
}

pub fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    // An empty effect or key stands for any.
    let effect = toleration.effect.as_deref().unwrap_or_default();
    let key = toleration.key.as_deref().unwrap_or_default();
    let value = toleration.value.as_deref().unwrap_or_default();
    let matches_effect = effect.is_empty() || effect == taint.effect;
    let matches_key = key.is_empty() || key == taint.key;
    let matches_value = toleration.operator.as_deref() == Some("Exists")
        || value == taint.value.as_deref().unwrap_or_default();
    matches_effect && matches_key && matches_value
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn allows(mut spec: Value, node_spec: Value) -> bool {
        spec["containers"] = json!([]);
        let metadata = json!({"name": "a", "labels": {"zone": "west", "rack": "7"}});
        let node = from_value(json!({"metadata": metadata, "spec": node_spec})).unwrap();
        let constraints = NodeConstraints::of(&from_value(spec).unwrap(), &BTreeMap::new());
        constraints.allows(&KubeNode::from_api(node))
    }

    fn rule(key: &str, operator: &str, value: &str) -> Value {
        json!({"key": key, "operator": operator, "values": [value]})
    }

    fn allows_with_terms(terms: Value) -> bool {
        let required =
            json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
        allows(json!({"affinity": {"nodeAffinity": required}}), json!({}))
    }

    #[test]
    fn one_term_must_hold_whole() {
        assert!(allows_with_terms(json!([
            {},
            {"matchExpressions": [rule("rack", "Gt", "6"), rule("none", "NotIn", "x")]},
        ])));
        assert!(!allows_with_terms(json!([{}])));
        assert!(!allows_with_terms(json!([{
            "matchExpressions": [rule("zone", "In", "west")],
            "matchFields": [rule("metadata.name", "In", "b")],
        }])));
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
