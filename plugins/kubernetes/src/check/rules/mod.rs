//! The check's rules. Each compares the cluster with the values, and finds at most one problem.

mod control_plane;
mod gpu_operator;
mod installed;
mod nodes;
#[cfg(test)]
mod tests;

use super::Problem;
use super::cluster::Cluster;
use super::values::Values;
pub use nodes::gpu_nodes;

type Rule = fn(&Cluster, &Values) -> Option<Problem>;

pub fn problems(cluster: &Cluster, values: &Values) -> Vec<Problem> {
    let mut rules: Vec<Rule> = Vec::new();
    rules.extend(control_plane::FOR_EVERY_MODE);
    rules.extend(nodes::FOR_ANY_GPUS);
    if !values.simulated.enabled {
        rules.extend(gpu_operator::RULES);
        rules.extend(nodes::FOR_REAL_GPUS);
    }
    if !values.is_audit() {
        rules.extend(control_plane::FOR_SCHEDULING);
    }
    let mut problems: Vec<Problem> =
        rules.iter().filter_map(|rule| rule(cluster, values)).collect();
    problems.extend(installed::problems(cluster, values));
    problems
}
