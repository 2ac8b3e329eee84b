//! Keeps the cache's pods, nodes and claims as Kubernetes has them.

use std::fmt::Debug;
use std::pin::pin;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1 as core;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use rustc_hash::FxHashSet;
use serde::de::DeserializeOwned;

use crate::controller::cache::{Cache, KubeNode, Pod};
use crate::controller::context::Context;
use crate::resource_api::{DeviceClass, ResourceClaim, ResourceSlice};

/// A kind of Kubernetes object that the cache holds.
pub(super) trait Cached:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static
{
    /// Which objects of the kind are watched, if not all.
    fn field_selector() -> Option<String> {
        None
    }
    /// The object's key in the cache.
    fn key(&self) -> String;
    fn cached_keys(cache: &Cache) -> FxHashSet<String>;
    fn store(self, cache: &mut Cache, gpu_resource: &str);
    fn remove(cache: &mut Cache, key: &str);
}

impl Cached for core::Pod {
    fn key(&self) -> String {
        self.metadata.uid.clone().unwrap_or_default()
    }

    fn cached_keys(cache: &Cache) -> FxHashSet<String> {
        cache.pods.keys().cloned().collect()
    }

    fn store(self, cache: &mut Cache, gpu_resource: &str) {
        cache.set_pod(Pod::from_api(self, gpu_resource));
    }

    fn remove(cache: &mut Cache, uid: &str) {
        cache.remove_pod(uid);
    }
}

impl Cached for core::Node {
    fn key(&self) -> String {
        self.metadata.name.clone().unwrap_or_default()
    }

    fn cached_keys(cache: &Cache) -> FxHashSet<String> {
        cache.nodes.keys().cloned().collect()
    }

    fn store(self, cache: &mut Cache, _gpu_resource: &str) {
        let name = self.key();
        cache.set_kube_node(&name, Some(KubeNode::from_api(self)));
    }

    fn remove(cache: &mut Cache, name: &str) {
        cache.set_kube_node(name, None);
    }
}

pub async fn watch_kubernetes(context: &Context) {
    let watch_dra = async {
        if context.dra {
            tokio::join!(
                watch_kind::<ResourceClaim>(context),
                watch_kind::<ResourceSlice>(context),
                watch_kind::<DeviceClass>(context),
            );
        }
    };
    tokio::join!(watch_kind::<core::Pod>(context), watch_kind::<core::Node>(context), watch_dra);
}

/// Lists all objects of a kind and then watches them. After a gap the watcher lists them again.
async fn watch_kind<K: Cached>(context: &Context) {
    let api = Api::<K>::all(context.kube.clone());
    let config = watcher::Config { field_selector: K::field_selector(), ..Default::default() };
    let mut events = pin!(watcher::watcher(api, config).default_backoff());
    // The cached objects that the current list has not shown. Those left at its end are gone.
    let mut unlisted = FxHashSet::default();
    let mut is_synced = false;
    while let Some(event) = events.next().await {
        let mut cache = context.cache();
        match event {
            Ok(Event::Init) => unlisted = K::cached_keys(&cache),
            Ok(Event::InitApply(object) | Event::Apply(object)) => {
                unlisted.remove(&object.key());
                object.store(&mut cache, &context.resource);
            }
            Ok(Event::Delete(object)) => K::remove(&mut cache, &object.key()),
            Ok(Event::InitDone) => {
                for key in unlisted.drain() {
                    K::remove(&mut cache, &key);
                }
                if !is_synced {
                    is_synced = true;
                    context.mark_kind_synced();
                }
            }
            Err(error) => tracing::warn!("cannot watch {}: {error}; trying again", K::plural(&())),
        }
        context.wake_gang_loop.notify_one();
        context.wake_dra_loop.notify_one();
    }
}
