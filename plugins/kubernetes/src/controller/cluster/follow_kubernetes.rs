//! Keeps the view's pods and nodes as Kubernetes has them.

use std::fmt::Debug;
use std::pin::pin;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1 as core;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use rustc_hash::FxHashSet;
use serde::de::DeserializeOwned;

use super::{Cluster, Host, Pod};
use crate::controller::Shared;

pub async fn follow_kubernetes(shared: &Shared) {
    let pods = follow(
        shared,
        |pod: &core::Pod| pod.metadata.uid.clone(),
        |cluster, uid, pod| match pod {
            Some(pod) => cluster.set_pod(Pod::read(pod, &shared.resource)),
            None => cluster.remove_pod(uid),
        },
        |cluster| cluster.pods.keys().cloned().collect(),
    );
    let nodes = follow(
        shared,
        |node: &core::Node| node.metadata.name.clone(),
        |cluster, name, node| cluster.set_host(name, node.map(Host::read)),
        |cluster| cluster.machines.keys().cloned().collect(),
    );
    tokio::join!(pods, nodes);
}

async fn follow<
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
>(
    shared: &Shared,
    key: fn(&K) -> Option<String>,
    set: impl Fn(&mut Cluster, &str, Option<K>),
    known_keys: fn(&Cluster) -> FxHashSet<String>,
) {
    let events = watcher::watcher(Api::<K>::all(shared.kube.clone()), watcher::Config::default());
    let (mut events, mut unlisted, mut has_listed) =
        (pin!(events.default_backoff()), FxHashSet::default(), false);
    while let Some(event) = events.next().await {
        let mut cluster = shared.cluster();
        match event {
            Ok(Event::Init) => unlisted = known_keys(&cluster),
            Ok(Event::InitApply(object) | Event::Apply(object)) => {
                let key = key(&object).unwrap_or_default();
                unlisted.remove(&key);
                set(&mut cluster, &key, Some(object));
            }
            Ok(Event::Delete(object)) => set(&mut cluster, &key(&object).unwrap_or_default(), None),
            Ok(Event::InitDone) => {
                unlisted.drain().for_each(|key| set(&mut cluster, &key, None));
                if !std::mem::replace(&mut has_listed, true) {
                    shared.lists_missing.send_modify(|count| *count -= 1);
                }
            }
            Err(error) => tracing::warn!("cannot watch {}: {error}; trying again", K::plural(&())),
        }
        shared.news.notify_one();
    }
}
