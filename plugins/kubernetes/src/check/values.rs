//! The chart's values that the check reads, with their defaults, and Helm's ways to override them.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Toleration;
use serde::Deserialize;
use serde_json::{Value, json};
use tightknit_topology::shared::excerpt;

use super::reader::one_line;
use crate::error::Error;

const MAX_KEY_PARTS: usize = 8;
/// The kubelet's port, which is the webhooks' too unless they are on the host's network.
pub const KUBELET_PORT: u16 = 10250;
/// The webhooks' port on the host's network.
const HOST_WEBHOOK_PORT: u16 = 7452;

/// Each field has its meaning in the chart's `values.yaml`. One that is null there is empty here.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Values {
    pub mode: String,
    pub image: Image,
    pub resource: String,
    pub simulated: Switch,
    pub credentials: Credentials,
    pub node: Node,
    pub service: Service,
    pub controller: Controller,
    pub scheduler: Switch,
    pub host_network: bool,
    pub ipv6: bool,
    pub priority_quota: bool,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Image {
    pub repository: String,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Switch {
    pub enabled: bool,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Credentials {
    pub certificates: String,
    pub tokens: String,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Node {
    pub default_role: String,
    pub runtime_class_name: String,
    /// `true`, `false` or `"auto"`.
    pub gpu_operator: Value,
    pub toolkit_dir: String,
    pub kubelet_dir: String,
    pub cdi: String,
    pub imex_channels: Vec<u16>,
    pub privileged: bool,
    pub driver_dir: String,
    pub priority_class_name: String,
    pub node_selector: BTreeMap<String, String>,
    pub tolerations: Vec<Toleration>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Service {
    pub etcd: Etcd,
    pub volume: Volume,
    pub priority_class_name: String,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Etcd {
    pub url: String,
    pub tls_secret: String,
    pub password_secret: String,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    pub storage_class: String,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Controller {
    pub webhook_port: u16,
    pub priority_class_name: String,
}

/// The defaults that are not empty. A test compares them with the chart's.
fn defaults() -> Value {
    json!({
        "mode": "schedule",
        "image": {"repository": "tightknit"},
        "resource": "nvidia.com/gpu",
        "credentials": {"certificates": "generated", "tokens": "generated"},
        "node": {
            "defaultRole": "device-plugin",
            "gpuOperator": "auto",
            "toolkitDir": "/usr/local/nvidia/toolkit",
            "kubeletDir": "/var/lib/kubelet",
            "priorityClassName": "system-node-critical",
            "tolerations": [
                {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"},
            ],
        },
        "service": {"priorityClassName": "system-cluster-critical"},
        "controller": {"priorityClassName": "system-cluster-critical"},
        "priorityQuota": true,
    })
}

impl Values {
    /// The chart's defaults under these layers. A later layer overrides an earlier one.
    pub fn merged<'a>(layers: impl IntoIterator<Item = &'a Value>) -> Result<Self, Error> {
        let mut all = defaults();
        for layer in layers {
            merge(&mut all, layer);
        }
        serde_path_to_error::deserialize(all).map_err(|error| {
            let cause = one_line(&error.to_string());
            Error::Settings(format!("a value does not suit the chart: {cause}"))
        })
    }

    pub fn is_audit(&self) -> bool {
        self.mode == "audit"
    }

    pub fn is_dra(&self) -> bool {
        self.mode == "dra"
    }

    pub fn runs_device_plugin(&self) -> bool {
        self.mode == "schedule"
    }

    pub fn webhook_port(&self) -> u16 {
        match self.controller.webhook_port {
            0 if self.host_network => HOST_WEBHOOK_PORT,
            0 => KUBELET_PORT,
            port => port,
        }
    }
}

/// As in Helm, maps are merged, a null removes its key, and anything else replaces what was there.
fn merge(base: &mut Value, layer: &Value) {
    let Value::Object(entries) = layer else {
        return base.clone_from(layer);
    };
    if !base.is_object() {
        *base = json!({});
    }
    let Value::Object(base) = base else { return };
    for (key, value) in entries {
        if value.is_null() {
            base.remove(key);
        } else {
            merge(base.entry(key).or_insert(Value::Null), value);
        }
    }
}

/// Reads the argument of Helm's `--set`, such as `node.imexChannels={0,1},ipv6=true`, into one
/// layer of values for each assignment.
pub fn parse_assignments(text: &str) -> Result<Vec<Value>, String> {
    let refusal = |rule: &str| format!("`{}`: {rule}", excerpt(text));
    if text.contains('\\') {
        return Err(refusal("give a value that needs escapes in a file, with --values"));
    }
    let mut layers = Vec::new();
    let mut rest = text;
    while !rest.is_empty() {
        let malformed = || refusal("write KEY=VALUE, as in node.imexChannels={0},ipv6=true");
        let (key, after_key) = rest.split_once('=').ok_or_else(malformed)?;
        let (mut layer, after_value) = split_value(after_key).ok_or_else(malformed)?;
        if key.contains('[') {
            return Err(refusal("give a list of maps in a file, with --values"));
        }
        let parts: Vec<&str> = key.split('.').collect();
        if parts.len() > MAX_KEY_PARTS || parts.contains(&"") || key.contains(',') {
            return Err(malformed());
        }
        for part in parts.into_iter().rev() {
            layer = json!({part: layer});
        }
        layers.push(layer);
        rest = after_value;
    }
    Ok(layers)
}

/// The value at the start of `text`, and what follows its comma.
fn split_value(text: &str) -> Option<(Value, &str)> {
    let Some(list) = text.strip_prefix('{') else {
        let (value, rest) = text.split_once(',').unwrap_or((text, ""));
        return Some((scalar(value), rest));
    };
    let (items, rest) = list.split_once('}')?;
    let items = items.split(',').filter(|item| !item.is_empty()).map(scalar).collect();
    Some((items, rest.strip_prefix(',').unwrap_or(rest)))
}

fn scalar(text: &str) -> Value {
    match text.to_ascii_lowercase().as_str() {
        "true" => true.into(),
        "false" => false.into(),
        "null" => Value::Null,
        _ => text.parse::<i64>().map_or_else(|_| text.into(), Value::from),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tightknit_topology::shared::{SizeLimits, document};

    use super::*;

    fn set(text: &str) -> Result<Values, String> {
        Values::merged(&parse_assignments(text)?).map_err(|error| error.to_string())
    }

    #[test]
    fn the_defaults_are_those_of_the_chart() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../charts/tightknit/values.yaml");
        let text = std::fs::read(path).unwrap();
        let of_chart: Values = document(&text, &SizeLimits::values(1000)).unwrap();
        assert_eq!(set(""), Ok(of_chart));
    }

    #[test]
    fn assignments_are_typed_and_merged_as_in_helm() {
        let text = "node.imexChannels={0,7},ipv6=True,node.cdi=a/b,node.tolerations=null,\
                    controller.webhookPort=443,node.priorityClassName=,node.cdi=c/d";
        let values = set(text).unwrap();
        assert_eq!(values.node.imex_channels, [0, 7]);
        assert!(values.ipv6);
        assert_eq!(values.node.cdi, "c/d");
        assert!(values.node.tolerations.is_empty());
        assert_eq!(values.webhook_port(), 443);
        assert_eq!(values.node.priority_class_name, "");
        assert_eq!(values.node.default_role, "device-plugin");
    }

    #[test]
    fn a_bad_assignment_is_refused_with_its_cause() {
        let cases = [
            ("ipv6", "KEY=VALUE"),
            ("ipv6,mode=audit", "KEY=VALUE"),
            ("node..cdi=a", "KEY=VALUE"),
            ("node.imexChannels={0", "KEY=VALUE"),
            ("node.tolerations[0].key=a", "--values"),
            (r"node.nodeSelector.a\.b=c", "--values"),
            ("controller.webhookPort=many", "controller.webhookPort"),
        ];
        for (text, expected) in cases {
            let refusal = set(text).unwrap_err();
            assert!(refusal.contains(expected), "{text}: {refusal}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn the_last_assignment_of_a_key_counts(before in "((node|cdi|é|[.,={}1])){0,12}") {
            if let Ok(mut layers) = parse_assignments(&before) {
                layers.extend(parse_assignments("node.cdi=last").unwrap());
                prop_assert_eq!(Values::merged(&layers).unwrap().node.cdi, "last");
            }
        }
    }
}
