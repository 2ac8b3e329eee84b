//! How large a pod may be that arrives in a request.
//!
//! A webhook sees a pod before the API server has validated it, and an empty container or volume
//! takes kilobytes once it is parsed.

use tightknit_topology::shared::{FieldLimit, SizeLimits};

/// The largest request with a pod. A review holds an object as large as etcd can store, twice.
pub const MAX_POD_BYTES: usize = 7 << 20;

pub const POD_LIMITS: SizeLimits = SizeLimits {
    values: 200_000,
    fields: &[
        containers("*spec.containers"),
        containers("*spec.initContainers"),
        containers("*spec.ephemeralContainers"),
        containers("*status.containerStatuses"),
        containers("*status.initContainerStatuses"),
        containers("*status.ephemeralContainerStatuses"),
        FieldLimit { path: "*spec.volumes", max: 10_000, entries: "volumes", fix: FIX },
    ],
};

const FIX: &str = "split the pod";

const fn containers(path: &'static str) -> FieldLimit {
    FieldLimit { path, max: 2_000, entries: "containers", fix: FIX }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_is_held_to_the_limits_alone_and_in_a_review() {
        for (field, max) in [("containers", 2_000), ("initContainers", 2_000), ("volumes", 10_000)]
        {
            for count in [max, max + 1] {
                let pod = json!({"spec": {field: vec![json!({}); count]}});
                for document in [json!({"request": {"object": pod}}), pod] {
                    let outcome = POD_LIMITS.check_json(document.to_string().as_bytes());
                    assert_eq!(outcome.is_ok(), count == max, "{count} {field}: {outcome:?}");
                }
            }
        }
    }
}
