//! How a grant compares with what an empty cluster offers, and what limits its job.

use super::terms::noun;
use crate::Policy;
use crate::cluster::model::{Bottleneck, Level, LostOn, PlacementInfo};
use crate::cluster::words::counted;
use crate::versus_ideal::VersusIdeal;

impl PlacementInfo {
    /// The grant beside the ideal, for a request with this policy.
    pub fn versus_ideal(&self, policy: Policy) -> VersusIdeal {
        self.compare(self.cost.value, None, policy)
    }

    /// A runner-up beside the ideal. It has the grant's level, and is taken to have the grant's
    /// bottleneck unless it lost on that.
    pub(super) fn runner_up_versus_ideal(
        &self,
        cost: u64,
        lost_on: LostOn,
        policy: Policy,
    ) -> VersusIdeal {
        self.compare(cost, Some(lost_on), policy)
    }

    fn compare(&self, cost: u64, lost_on: Option<LostOn>, policy: Policy) -> VersusIdeal {
        let is_narrower = self.more_nics_in_ideal().is_some() || lost_on == Some(LostOn::Nics);
        let is_wider = self.level > self.ideal_level || lost_on == Some(LostOn::Nodes);
        match VersusIdeal::by_cost(cost, self.ideal_cost, policy) {
            costlier @ VersusIdeal::Costlier { .. } => costlier,
            _ if is_narrower => VersusIdeal::Narrower,
            _ if is_wider => VersusIdeal::Wider,
            by_cost => by_cost,
        }
    }

    /// The NICs at the ideal's bottleneck, if they are more than at the grant's.
    fn more_nics_in_ideal(&self) -> Option<usize> {
        let nics = self.bottleneck.as_ref()?.nics;
        self.ideal_nics.filter(|&ideal_nics| ideal_nics > nics)
    }

    /// What limits the job, in words: its bottleneck, and a level that is wider than the ideal's.
    pub fn limited_by(&self) -> Option<String> {
        let mut clauses = Vec::new();
        if let Some(bottleneck) = &self.bottleneck {
            clauses.push(describe_bottleneck(bottleneck, self.more_nics_in_ideal()));
        }
        if self.level > self.ideal_level {
            clauses.push(describe_wider_level(self.level, self.ideal_level));
        }
        (!clauses.is_empty()).then(|| clauses.join("; "))
    }
}

fn describe_bottleneck(bottleneck: &Bottleneck, more_nics_in_ideal: Option<usize>) -> String {
    let mut text = format!("{} reaches {}", bottleneck.node, counted(bottleneck.nics, "NIC"));
    if bottleneck.is_assumed {
        text += " (assuming one for each GPU)";
    }
    if let Some(ideal_nics) = more_nics_in_ideal {
        text += &format!(", against {ideal_nics} in an empty cluster");
    }
    text
}

fn describe_wider_level(level: Level, ideal_level: Level) -> String {
    match level {
        Level::Node => "its GPUs are not all connected over NVLink".into(),
        _ => format!("it spans the {}, not one {}", noun(level), noun(ideal_level)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cluster::model::NodeName;

    /// An ideal grant in a rack, as it was stored before bottlenecks were, with some `changes`.
    fn grant(changes: &Value) -> PlacementInfo {
        let mut record = json!({
            "cost": 100, "optimal": true, "lower_bound": 100, "level": "rack", "place": "r0",
            "ideal_cost": 100, "ideal_level": "rack", "runner_up": null, "choice": null,
            "unmet": [],
        });
        for (field, value) in changes.as_object().unwrap() {
            record[field] = value.clone();
        }
        serde_json::from_value(record).unwrap()
    }

    fn with_bottleneck(cost: u64, nics: usize, is_assumed: bool) -> PlacementInfo {
        let node = NodeName("n3".into());
        let bottleneck = Some(Bottleneck { node, nics, is_assumed });
        PlacementInfo { bottleneck, ideal_nics: Some(5), ..grant(&json!({"cost": cost})) }
    }

    #[test]
    fn a_grant_is_compared_with_the_ideal_and_names_its_limit() {
        let narrow = "n3 reaches 2 NICs, against 5 in an empty cluster";
        let wide = "it spans the spine, not one rack";
        for (placement, words, limit) in [
            (grant(&json!({})), "1.0 × ideal", None),
            (grant(&json!({"cost": 240})), "2.4 × ideal", None),
            (with_bottleneck(100, 5, false), "1.0 × ideal", Some("n3 reaches 5 NICs")),
            (with_bottleneck(240, 2, false), "2.4 × ideal", Some(narrow)),
            (with_bottleneck(100, 2, false), "narrower bottleneck than ideal", Some(narrow)),
            (with_bottleneck(64, 2, false), "narrower bottleneck than ideal", Some(narrow)),
            (
                with_bottleneck(100, 5, true),
                "1.0 × ideal",
                Some("n3 reaches 5 NICs (assuming one for each GPU)"),
            ),
            (grant(&json!({"cost": 120, "level": "spine"})), "1.2 × ideal", Some(wide)),
            (grant(&json!({"cost": 90, "level": "spine"})), "wider span than ideal", Some(wide)),
            (
                grant(&json!({"cost": 1000, "level": "node", "ideal_level": "nvlink"})),
                "10.0 × ideal",
                Some("its GPUs are not all connected over NVLink"),
            ),
        ] {
            assert_eq!(placement.versus_ideal(Policy::Pack).to_string(), words, "{placement:?}");
            assert_eq!(placement.limited_by().as_deref(), limit, "{placement:?}");
        }
    }

    #[test]
    fn a_cheaper_runner_up_does_not_read_as_ideal() {
        let ideal = with_bottleneck(100, 5, false);
        for (cost, lost_on, expected) in [
            (64, LostOn::Nics, VersusIdeal::Narrower),
            (64, LostOn::Nodes, VersusIdeal::Wider),
            (100, LostOn::Order, VersusIdeal::AsGood),
        ] {
            assert_eq!(ideal.runner_up_versus_ideal(cost, lost_on, Policy::Pack), expected);
        }
    }
}
