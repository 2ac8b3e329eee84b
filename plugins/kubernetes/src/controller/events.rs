//! The events that `kubectl describe pod` shows. They are sent in the background, and dropped if too many wait.

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::{Api, ResourceExt};
use tokio::sync::mpsc;

use super::cluster::Pod;
use crate::api_server;

const MAX_WAITING: usize = 10_000;
const MAX_MESSAGE_CHARS: usize = 1000;
const CALLS_AT_ONCE: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Waiting,
    Granted,
    Placed,
    RequirementMissed,
    Refused,
    Trouble,
    Stopped,
}

pub struct Events(mpsc::Sender<Event>);

impl Events {
    /// The future sends them.
    pub fn new(kube: kube::Client) -> (Self, impl Future<Output = ()>) {
        let (sender, mut receiver) = mpsc::channel::<Event>(MAX_WAITING);
        let send = stream::poll_fn(move |context| receiver.poll_recv(context)).for_each_concurrent(
            CALLS_AT_ONCE,
            move |event| {
                let api =
                    Api::<Event>::namespaced(kube.clone(), &event.namespace().unwrap_or_default());
                async move {
                    if let Err(error) =
                        api_server::ensure(api.create(&Default::default(), &event)).await
                    {
                        tracing::warn!("cannot record an event: {error}");
                    }
                }
            },
        );
        (Self(sender), send)
    }

    pub fn record(&self, pod: &Pod, reason: Reason, message: &str) {
        let (namespace, now) =
            (Some(pod.namespace().to_owned()), Some(Time(jiff::Timestamp::now())));
        let is_normal = matches!(reason, Reason::Waiting | Reason::Granted | Reason::Placed);
        let _ = self.0.try_send(Event {
            metadata: ObjectMeta {
                generate_name: Some("tightknit-".into()),
                namespace: namespace.clone(),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Pod".into()),
                name: Some(pod.name().into()),
                uid: Some(pod.uid.clone()),
                namespace,
                ..ObjectReference::default()
            },
            type_: Some(if is_normal { "Normal" } else { "Warning" }.into()),
            reason: Some(format!("{reason:?}")),
            message: Some(message.chars().take(MAX_MESSAGE_CHARS).collect()),
            source: Some(EventSource { component: Some("tightknit".into()), host: None }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Event::default()
        });
    }
}
