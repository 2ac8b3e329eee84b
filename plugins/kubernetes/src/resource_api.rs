//! The kinds of `resource.k8s.io/v1`, which is the API of dynamic resource allocation (DRA).
//!
//! Specs stay JSON. So a copy of a claim keeps the fields that a newer Kubernetes has added, and no
//! object can fail to parse.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The name of NVIDIA's driver, which is also that of its DeviceClass for whole GPUs.
pub const GPU_DRIVER: &str = "gpu.nvidia.com";

macro_rules! kind {
    ($kind:ident, $plural:literal, $scope:ty) => {
        #[derive(Debug, Clone, Default, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $kind {
            pub metadata: ObjectMeta,
            pub spec: Value,
            #[serde(skip_serializing_if = "Value::is_null")]
            pub status: Value,
        }

        impl k8s_openapi::Resource for $kind {
            const API_VERSION: &'static str = "resource.k8s.io/v1";
            const GROUP: &'static str = "resource.k8s.io";
            const KIND: &'static str = stringify!($kind);
            const VERSION: &'static str = "v1";
            const URL_PATH_SEGMENT: &'static str = $plural;
            type Scope = $scope;
        }

        impl k8s_openapi::Metadata for $kind {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

kind!(ResourceClaim, "resourceclaims", NamespaceResourceScope);
kind!(ResourceSlice, "resourceslices", ClusterResourceScope);
kind!(DeviceClass, "deviceclasses", ClusterResourceScope);

/// A device of NVIDIA's driver that is allocated to a claim.
#[derive(Debug, Clone, PartialEq)]
pub struct HeldDevice {
    pub pool: String,
    pub name: String,
}

impl ResourceClaim {
    /// The devices that no other claim can have. One with admin access is only watched.
    pub fn held_devices(&self) -> Vec<HeldDevice> {
        items(&self.status["allocation"]["devices"]["results"])
            .iter()
            .filter(|result| result["driver"] == GPU_DRIVER && result["adminAccess"] != true)
            .map(|result| HeldDevice {
                pool: text(&result["pool"]).into(),
                name: text(&result["device"]).into(),
            })
            .collect()
    }
}

/// The items of a list; none if the field is missing.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The text of a string; empty if the field is missing.
pub fn text(string: &Value) -> &str {
    string.as_str().unwrap_or_default()
}

/// The CEL expressions in the `selectors` of a class's spec or of a request.
pub fn selector_expressions(owner: &Value) -> Vec<String> {
    items(&owner["selectors"]).iter().map(|it| text(&it["cel"]["expression"]).into()).collect()
}
