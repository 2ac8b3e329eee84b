//! The settings of NVIDIA's GPU Operator, from its ClusterPolicy.

use kube::api::DynamicObject;
use serde_json::Value;

use super::text;

#[derive(Debug)]
pub struct Operator {
    pub runs_device_plugin: bool,
    pub runs_toolkit: bool,
    pub uses_cdi: bool,
    /// Whether an NRI plugin takes the place of the RuntimeClass.
    pub uses_nri: bool,
    /// The namespaces whose pods the NRI plugin gives NVML.
    pub nri_namespaces: Vec<String>,
    pub runtime_class: String,
    /// The host's folder with `nvidia-ctk`.
    pub toolkit_dir: String,
    /// The kubelet's folder, if the Operator has been told of one.
    pub kubelet_dir: Option<String>,
}

impl Operator {
    /// The variable of the Operator's toolkit that adds to [`Self::nri_namespaces`].
    pub const NRI_NAMESPACES: &str = "NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES";

    pub fn of_cluster(policies: &[DynamicObject]) -> Option<Self> {
        // The Operator acts on one policy, and marks any other.
        let policy = policies.iter().find(|it| it.data["status"]["state"] != "ignored")?;
        Some(Self::from_policy(&policy.data))
    }

    /// A field that is left out has the default of Operator 26.7.
    pub fn from_policy(policy: &Value) -> Self {
        let spec = &policy["spec"];
        let toolkit = &spec["toolkit"];
        let mut nri_namespaces = vec![text(&policy["status"]["namespace"]).to_string()];
        for variable in toolkit["env"].as_array().into_iter().flatten() {
            if variable["name"] == Self::NRI_NAMESPACES {
                let listed = text(&variable["value"]).split(',');
                nri_namespaces.extend(listed.map(|name| name.trim().to_string()));
            }
        }
        let uses_cdi = spec["cdi"]["enabled"] != false;
        let install_dir = toolkit["installDir"].as_str().unwrap_or("/usr/local/nvidia");
        Self {
            runs_device_plugin: spec["devicePlugin"]["enabled"] != false,
            runs_toolkit: toolkit["enabled"] != false,
            uses_cdi,
            uses_nri: uses_cdi && spec["cdi"]["nriPluginEnabled"] == true,
            nri_namespaces,
            runtime_class: spec["operator"]["runtimeClass"].as_str().unwrap_or("nvidia").into(),
            toolkit_dir: format!("{}/toolkit", install_dir.trim_end_matches('/')),
            kubelet_dir: spec["hostPaths"]["kubeletRootDir"].as_str().map(String::from),
        }
    }
}
