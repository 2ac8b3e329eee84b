//! Tests the join of devices, claims and topologies, and makes such objects for other tests.

use serde_json::{Value, from_value, json};

use super::*;
use crate::resource_api::GPU_DRIVER;

/// The device `gpu-<minor>`, whose UUID is `GPU-<minor>`. From minor 4 on it is an A100.
pub fn device(minor: usize) -> Value {
    let product = if minor < 4 { "NVIDIA H100" } else { "NVIDIA A100" };
    json!({
        "name": format!("gpu-{minor}"),
        "attributes": {
            "type": {"string": "gpu"},
            "uuid": {"string": format!("GPU-{minor}")},
            "productName": {"string": product},
            "cudaComputeCapability": {"version": "9.0.0"},
            "resource.kubernetes.io/numaNode": {"int": minor / 4},
        },
        "capacity": {"memory": {"value": "80Gi"}},
    })
}

pub fn mig_device(parent: usize) -> Value {
    let attributes =
        json!({"type": {"string": "mig"}, "parentUUID": {"string": format!("GPU-{parent}")}});
    json!({"name": format!("gpu-{parent}-mig"), "attributes": attributes})
}

pub fn slice(node: &str, generation: u32, slice_count: u32, devices: Vec<Value>) -> Option<Slice> {
    let pool = json!({"name": node, "generation": generation, "resourceSliceCount": slice_count});
    let spec = json!({"nodeName": node, "pool": pool, "devices": devices});
    Some(Slice::from_api(&from_value(json!({"spec": spec})).unwrap()))
}

pub fn allocated_claim(node: &str, devices: &[&str], admin_access: bool) -> Option<Claim> {
    let result = |device| {
        json!({
            "driver": GPU_DRIVER, "pool": node, "device": device, "adminAccess": admin_access,
        })
    };
    let results: Vec<Value> = devices.iter().map(result).collect();
    let status = json!({"allocation": {"devices": {"results": results}}});
    Some(Claim::from_api(from_value(json!({"status": status})).unwrap()))
}

#[test]
fn devices_are_joined_by_uuid_in_any_order_of_arrival() {
    let steps: [fn(&mut DraCache); 3] = [
        |cache| cache.set_slice("s", slice("a", 1, 1, (0..3).map(device).collect())),
        |cache| cache.set_claim("t/c", allocated_claim("a", &["gpu-0"], false)),
        |cache| {
            let ids = ["GPU-2", "GPU-1", "GPU-0"].map(|uuid| GpuId::Uuid(uuid.into()));
            cache.set_gpu_ids("a", Some(ids.into()));
        },
    ];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let mut cache = DraCache::default();
        for step in order {
            steps[step](&mut cache);
        }
        assert_eq!(cache.nodes["a"].allocated.to_string(), "2");
        cache.set_claim("t/c", None);
        assert!(cache.nodes["a"].allocated.is_empty());
        cache.set_slice("s", None);
        assert!(cache.nodes.is_empty() && cache.pools.is_empty());
    }
}

#[test]
fn a_part_of_a_gpu_takes_it_and_admin_access_does_not() {
    let mut cache = DraCache::default();
    cache.set_slice("s", slice("a", 1, 1, vec![device(0), device(1), mig_device(1)]));
    cache.set_claim("t/monitor", allocated_claim("a", &["gpu-0", "gpu-1"], true));
    cache.set_claim("t/small", allocated_claim("a", &["gpu-1-mig"], false));
    assert_eq!(cache.nodes["a"].allocated.to_string(), "1");
}

#[test]
fn only_a_complete_newest_generation_counts_and_no_tainted_gpu() {
    let mut cache = DraCache::default();
    cache.set_slice("old", slice("a", 1, 1, (0..8).map(device).collect()));
    cache.set_slice("first", slice("a", 2, 2, vec![device(0)]));
    assert!(cache.nodes.is_empty());
    let mut tainted = device(1);
    tainted["taints"] = json!([{"key": "gpu.nvidia.com/xid", "effect": "NoSchedule"}]);
    cache.set_slice("second", slice("a", 2, 2, vec![tainted, device(2)]));
    let devices = &cache.nodes["a"].devices;
    assert_eq!(devices.uuids(devices.matching_gpus(&Arc::default())), ["GPU-0", "GPU-2"]);
}
