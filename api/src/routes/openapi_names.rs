//! The id and the tag of each operation, by which generated clients name methods and modules.
//!
//! Both follow from the method and the path. A route that no rule suits needs a line in
//! [`EXCEPTIONS`]; until it has one, its id starts with `unnamed_`, and a test fails.

/// The last words of paths that say what is done, as in `POST /v1/allocations/{id}/renew`.
const VERBS: [&str; 4] = ["cancel", "explain", "join", "renew"];

/// The method and the path of each operation that has a better id than the rules would give it.
const EXCEPTIONS: &[(&str, &str, &str)] = &[
    ("get", "/healthz", "get_health"),
    ("get", "/readyz", "get_readiness"),
    ("get", "/metrics", "get_metrics"),
    ("get", "/openapi.json", "get_openapi_document"),
    ("delete", "/v1/measurements/{id}", "cancel_measurement"),
    ("post", "/v1/playground", "try_placement"),
    ("put", "/v1/nodes/{name}", "register_node"),
    ("put", "/v1/nodes/{name}/report", "report_node"),
    ("put", "/v1/nodes/{name}/output/{id}", "offer_launch_output"),
    ("delete", "/v1/allocations/{id}", "release_allocation"),
    ("put", "/v1/allocations/{id}/launch", "start_launch"),
    ("delete", "/v1/allocations/{id}/launch", "stop_launch"),
    ("post", "/v1/allocations/{id}/output", "read_launch_output"),
    ("post", "/v1/jobs", "submit_job"),
    ("delete", "/v1/jobs/{id}", "cancel_job"),
    ("post", "/v1/jobs/{id}/output", "stream_job_output"),
    ("put", "/v1/nodes/{name}/logs/{stream}", "send_task_log"),
    ("put", "/v1/allocations/{id}/terminal", "type_on_terminal"),
    ("get", "/v1/nodes/{name}/terminals/{id}", "take_terminal_input"),
];

/// An id such as `list_nodes`, `get_node_topology` or `renew_allocation`. `method` is lower case.
pub(super) fn operation_id(method: &str, path: &str) -> String {
    let exception = EXCEPTIONS.iter().find(|known| known.0 == method && known.1 == path);
    if let Some(&(_, _, id)) = exception {
        return id.into();
    }
    derived_id(method, path).unwrap_or_else(|| {
        format!("unnamed_{method}{}", path.replace(|c: char| !c.is_alphanumeric(), "_"))
    })
}

fn derived_id(method: &str, path: &str) -> Option<String> {
    let segments: Vec<&str> = path.strip_prefix("/v1/")?.split('/').collect();
    let is_variable = |segment: &str| segment.starts_with('{');
    let verb = match method {
        "get" => Some("get"),
        "put" => Some("set"),
        "patch" => Some("update"),
        "delete" => Some("delete"),
        _ => None,
    };
    let id = match *segments.as_slice() {
        [all] => match (method, all.strip_suffix('s')) {
            ("get", Some(_)) => format!("list_{all}"),
            ("post", Some(one)) => format!("create_{one}"),
            _ => format!("{}_{all}", verb?),
        },
        [all, id] if is_variable(id) => format!("{}_{}", verb?, all.strip_suffix('s')?),
        [all, id, part] if is_variable(id) && !is_variable(part) => {
            let one = all.strip_suffix('s')?;
            if VERBS.contains(&part) {
                format!("{part}_{one}")
            } else {
                format!("{}_{one}_{part}", verb?)
            }
        }
        _ => return None,
    };
    Some(id.replace('-', "_"))
}

/// The first word of the path, unless that would make a group of one route.
pub(super) fn tag(path: &str) -> &str {
    let Some(rest) = path.strip_prefix("/v1/") else { return "service" };
    match rest.split('/').next().unwrap_or(rest) {
        "backup" | "caller" | "version" => "service",
        "findings" | "overview" | "playground" => "nodes",
        "gangs" => "allocations",
        "audit" | "usage" | "events" => "history",
        first => first,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_route_gets_a_readable_id_or_is_marked() {
        for (method, path, id) in [
            ("get", "/v1/things", "list_things"),
            ("post", "/v1/things", "create_thing"),
            ("patch", "/v1/things/{id}", "update_thing"),
            ("get", "/v1/things/{id}/error-logs", "get_thing_error_logs"),
            ("post", "/v1/things/{id}/cancel", "cancel_thing"),
            ("post", "/v1/things/{id}/input", "unnamed_post_v1_things__id__input"),
        ] {
            assert_eq!(operation_id(method, path), id);
        }
    }
}
