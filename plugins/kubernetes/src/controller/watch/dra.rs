//! How the watch of Kubernetes stores claims, slices and classes.

use kube::ResourceExt;
use rustc_hash::FxHashSet;

use super::kubernetes::Cached;
use crate::controller::cache::Cache;
use crate::controller::cache::dra::{Claim, Slice};
use crate::resource_api::{
    DeviceClass, GPU_DRIVER, ResourceClaim, ResourceSlice, selector_expressions,
};

impl Cached for ResourceClaim {
    fn key(&self) -> String {
        format!("{}/{}", self.namespace().unwrap_or_default(), self.name_any())
    }

    fn cached_keys(cache: &Cache) -> FxHashSet<String> {
        cache.dra.claims.keys().cloned().collect()
    }

    fn store(self, cache: &mut Cache, _gpu_resource: &str) {
        cache.dra.set_claim(&self.key(), Some(Claim::from_api(self)));
    }

    fn remove(cache: &mut Cache, key: &str) {
        cache.dra.set_claim(key, None);
    }
}

impl Cached for ResourceSlice {
    fn field_selector() -> Option<String> {
        Some(format!("spec.driver={GPU_DRIVER}"))
    }

    fn key(&self) -> String {
        self.name_any()
    }

    fn cached_keys(cache: &Cache) -> FxHashSet<String> {
        cache.dra.slices.keys().cloned().collect()
    }

    fn store(self, cache: &mut Cache, _gpu_resource: &str) {
        cache.dra.set_slice(&self.key(), Some(Slice::from_api(&self)));
    }

    fn remove(cache: &mut Cache, name: &str) {
        cache.dra.set_slice(name, None);
    }
}

impl Cached for DeviceClass {
    fn key(&self) -> String {
        self.name_any()
    }

    fn cached_keys(cache: &Cache) -> FxHashSet<String> {
        cache.dra.classes.keys().cloned().collect()
    }

    fn store(self, cache: &mut Cache, _gpu_resource: &str) {
        cache.dra.classes.insert(self.key(), selector_expressions(&self.spec));
    }

    fn remove(cache: &mut Cache, name: &str) {
        cache.dra.classes.remove(name);
    }
}
