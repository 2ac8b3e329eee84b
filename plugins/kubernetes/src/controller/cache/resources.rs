//! Amounts of resources that pods request and nodes have, counted as kube-scheduler counts them.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, PodSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::quantity::parse_thousandths;

/// One whole unit, in thousandths.
const ONE: u64 = 1000;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Resources {
    /// Thousandths of each resource, by its name.
    amounts: BTreeMap<String, u64>,
}

impl Resources {
    /// A quantity that cannot be parsed is left out.
    pub fn from_quantities(quantities: Option<&BTreeMap<String, Quantity>>) -> Self {
        let mut amounts = BTreeMap::new();
        for (name, Quantity(text)) in quantities.into_iter().flatten() {
            if let Some(amount) = parse_thousandths(text) {
                amounts.insert(name.clone(), amount);
            }
        }
        Self { amounts }
    }

    /// A container's requests. Where a request is left out, the limit stands for it.
    pub fn of_container(container: &Container) -> Self {
        let Some(resources) = &container.resources else {
            return Self::default();
        };
        let mut requests = Self::from_quantities(resources.limits.as_ref());
        requests.override_with(Self::from_quantities(resources.requests.as_ref()));
        requests
    }

    /// The most that a pod needs at any time. No amount is zero.
    pub fn of_pod(spec: &PodSpec) -> Self {
        // Init containers run one by one, each beside the sidecars that started before it.
        let mut sidecars = Self::default();
        let mut init_peak = Self::default();
        for container in spec.init_containers.iter().flatten() {
            let mut running = Self::of_container(container);
            running.add(&sidecars);
            init_peak.raise_to(&running);
            if is_sidecar(container) {
                sidecars = running;
            }
        }

        let mut total = sidecars;
        for container in &spec.containers {
            total.add(&Self::of_container(container));
        }
        total.raise_to(&init_peak);
        if let Some(pod_level) = &spec.resources {
            total.override_with(Self::from_quantities(pod_level.requests.as_ref()));
        }
        total.add(&Self::from_quantities(spec.overhead.as_ref()));
        total.amounts.insert("pods".into(), ONE);
        total.amounts.retain(|_, amount| *amount > 0);
        total
    }

    /// Each resource's name, with its amount in thousandths.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.amounts.iter().map(|(name, &amount)| (name.as_str(), amount))
    }

    pub fn thousandths(&self, name: &str) -> u64 {
        self.amounts.get(name).copied().unwrap_or(0)
    }

    /// The amount in whole units, rounded up.
    pub fn count(&self, name: &str) -> usize {
        self.thousandths(name).div_ceil(ONE).try_into().unwrap_or(usize::MAX)
    }

    /// Raises each amount to at least that of `other`.
    pub fn raise_to(&mut self, other: &Self) {
        for (name, amount) in other.iter() {
            let own = self.amounts.entry(name.into()).or_default();
            *own = amount.max(*own);
        }
    }

    fn add(&mut self, other: &Self) {
        for (name, amount) in other.iter() {
            let own = self.amounts.entry(name.into()).or_default();
            *own = own.saturating_add(amount);
        }
    }

    fn override_with(&mut self, other: Self) {
        self.amounts.extend(other.amounts);
    }
}

pub fn is_sidecar(init_container: &Container) -> bool {
    init_container.restart_policy.as_deref() == Some("Always")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn container(cpu: &str, policy: Option<&str>) -> Value {
        json!({"name": "c", "restartPolicy": policy, "resources": {"limits": {"cpu": cpu}}})
    }

    fn cpu(init_containers: [Value; 2]) -> u64 {
        let spec = json!({
            "initContainers": init_containers,
            "containers": [container("1", None), container("2", None)],
            "overhead": {"cpu": "100m"},
        });
        Resources::of_pod(&serde_json::from_value(spec).unwrap()).thousandths("cpu")
    }

    #[test]
    fn sidecars_add_to_what_runs_after_them() {
        assert_eq!(cpu([container("5", None), container("1", Some("Always"))]), 5100);
        assert_eq!(cpu([container("1", Some("Always")), container("5", None)]), 6100);
        assert_eq!(cpu([container("1", Some("Always")), container("1", None)]), 4100);
    }
}
