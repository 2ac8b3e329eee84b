//! What pods request and nodes have, counted as kube-scheduler counts it.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, PodSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

/// Thousandths of each resource, by name.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Resources(pub BTreeMap<String, u64>);

impl Resources {
    pub fn of(quantities: Option<&BTreeMap<String, Quantity>>) -> Self {
        let amounts = quantities.into_iter().flatten();
        Self(
            amounts
                .filter_map(|(name, amount)| Some((name.clone(), thousandths(&amount.0)?)))
                .collect(),
        )
    }

    /// A request that is left out is the limit.
    pub fn of_container(container: &Container) -> Self {
        let given = container.resources.as_ref();
        let mut all = Self::of(given.and_then(|given| given.limits.as_ref()));
        all.0.extend(Self::of(given.and_then(|given| given.requests.as_ref())).0);
        all
    }

    /// The most that it needs at any time: sidecars stay, and other init containers run one by one.
    pub fn of_pod(spec: &PodSpec) -> Self {
        let (mut running, mut peak) = (Self::default(), Self::default());
        for container in spec.init_containers.iter().flatten() {
            let mut with_it = Self::of_container(container);
            with_it.add(&running);
            peak.raise_to(&with_it);
            if is_sidecar(container) {
                running = with_it;
            }
        }
        spec.containers.iter().for_each(|container| running.add(&Self::of_container(container)));
        running.raise_to(&peak);
        running.0.extend(Self::of(spec.resources.as_ref().and_then(|own| own.requests.as_ref())).0);
        running.add(&Self::of(spec.overhead.as_ref()));
        running.0.insert("pods".into(), 1000);
        running.0.retain(|_, amount| *amount > 0);
        running
    }

    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub fn count(&self, name: &str) -> usize {
        self.get(name).div_ceil(1000).try_into().unwrap_or(usize::MAX)
    }

    pub fn raise_to(&mut self, other: &Self) {
        self.combine(other, u64::max);
    }

    fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }

    fn combine(&mut self, other: &Self, rule: fn(u64, u64) -> u64) {
        for (name, &amount) in &other.0 {
            self.0.insert(name.clone(), rule(self.get(name), amount));
        }
    }
}

pub fn is_sidecar(init_container: &Container) -> bool {
    init_container.restart_policy.as_deref() == Some("Always")
}

/// Reads a quantity such as `500m`, `1.5Gi` or `1e3`, rounding up.
fn thousandths(text: &str) -> Option<u64> {
    let text = text.trim_start_matches('+');
    let (number, suffix) =
        text.split_at(text.find(|c: char| c != '.' && !c.is_ascii_digit()).unwrap_or(text.len()));
    let place = |suffixes: &[&str]| {
        suffixes.iter().position(|known| *known == suffix).map(|place| place as i32)
    };
    let (twos, tens) = match place(&["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        Some(place) => (10 * place, 0),
        None => match place(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
            Some(place) => (0, 3 * (place - 3)),
            None => (0, suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?.into()),
        },
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = format!("{whole}{fraction}").parse::<u128>().ok()?.saturating_mul(1 << twos);
    let tens = tens + 3 - i32::try_from(fraction.len()).ok()?;
    let scale = 10u128.saturating_pow(tens.unsigned_abs());
    let amount = if tens < 0 { digits.div_ceil(scale) } else { digits.saturating_mul(scale) };
    Some(amount.try_into().unwrap_or(u64::MAX))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    #[test]
    fn quantities_are_read_exactly() {
        let read = ["2", "500m", "1.5Gi", "1e3", "12k", "100n", "8Ei", "1x", ""].map(thousandths);
        let expected = [2000, 500, 1_610_612_736_000, 1_000_000, 12_000_000, 1, u64::MAX].map(Some);
        assert_eq!((&read[..7], &read[7..]), (&expected[..], &[None, None][..]));
    }

    #[test]
    fn sidecars_add_to_what_runs_after_them() {
        let container = |cpu: &str, policy: Option<&str>| json!({"name": "c", "restartPolicy": policy, "resources": {"limits": {"cpu": cpu}}});
        let cpu = |init| {
            let spec = json!({"initContainers": init, "containers": [container("1", None), container("2", None)], "overhead": {"cpu": "100m"}});
            Resources::of_pod(&serde_json::from_value(spec).unwrap()).get("cpu")
        };
        assert_eq!(cpu([container("5", None), container("1", Some("Always"))]), 5100);
        assert_eq!(cpu([container("1", Some("Always")), container("5", None)]), 6100);
        assert_eq!(cpu([container("1", Some("Always")), container("1", None)]), 4100);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn spellings_of_one_amount_agree(amount in 0..1u64 << 40, junk in "[-+0-9.eEKMimn]{0,50}") {
            prop_assert_eq!(thousandths(&format!("{amount}m")), Some(amount));
            prop_assert_eq!(thousandths(&format!("{amount}e-3")), Some(amount));
            prop_assert_eq!(thousandths(&format!("{}.{:03}", amount / 1000, amount % 1000)), Some(amount));
            prop_assert_eq!(thousandths(&format!("{junk}x")), None);
        }
    }
}
