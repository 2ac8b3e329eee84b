//! Records the Kubernetes events that `kubectl describe pod` shows.
//!
//! Events are sent in the background, and new ones are dropped while too many wait.

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use tokio::sync::mpsc;

use super::cache::Pod;
use crate::api_server;

const MAX_QUEUED_EVENTS: usize = 10_000;
const MAX_MESSAGE_CHARS: usize = 1000;
const MAX_CONCURRENT_CALLS: usize = 4;

/// An event's `reason`. Users see the variants' names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Waiting,
    Granted,
    Placed,
    FirstFit,
    RequirementMissed,
    Refused,
    Trouble,
    Stopped,
}

impl Reason {
    fn event_type(self) -> &'static str {
        match self {
            Self::Waiting | Self::Granted | Self::Placed | Self::FirstFit => "Normal",
            Self::RequirementMissed | Self::Refused | Self::Trouble | Self::Stopped => "Warning",
        }
    }
}

pub struct EventRecorder {
    queue: mpsc::Sender<Event>,
}

impl EventRecorder {
    /// Returns the recorder, and the future that sends its events until the recorder is dropped.
    pub fn new(kube: kube::Client) -> (Self, impl Future<Output = ()>) {
        let (queue, mut receiver) = mpsc::channel(MAX_QUEUED_EVENTS);
        let queued = stream::poll_fn(move |context| receiver.poll_recv(context));
        let send_all = queued
            .for_each_concurrent(MAX_CONCURRENT_CALLS, move |event| send(kube.clone(), event));
        (Self { queue }, send_all)
    }

    pub fn record(&self, pod: &Pod, reason: Reason, message: &str) {
        let now = Time(jiff::Timestamp::now());
        let event = Event {
            metadata: ObjectMeta {
                generate_name: Some("tightknit-".into()),
                namespace: Some(pod.namespace().into()),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Pod".into()),
                name: Some(pod.name().into()),
                namespace: Some(pod.namespace().into()),
                uid: Some(pod.uid.clone()),
                ..ObjectReference::default()
            },
            type_: Some(reason.event_type().into()),
            reason: Some(format!("{reason:?}")),
            message: Some(message.chars().take(MAX_MESSAGE_CHARS).collect()),
            source: Some(EventSource { component: Some("tightknit".into()), host: None }),
            count: Some(1),
            first_timestamp: Some(now.clone()),
            last_timestamp: Some(now),
            ..Event::default()
        };
        let _ = self.queue.try_send(event);
    }
}

async fn send(kube: kube::Client, event: Event) {
    let api = Api::<Event>::namespaced(kube, &event.namespace().unwrap_or_default());
    if let Err(error) = api_server::ensure(api.create(&PostParams::default(), &event)).await {
        tracing::warn!("cannot record an event: {error}");
    }
}
