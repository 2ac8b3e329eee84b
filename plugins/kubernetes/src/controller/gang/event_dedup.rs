//! Records a pod's event only if it says something new. Each round would otherwise repeat it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::controller::cache::{Cache, Pod};
use crate::controller::events::{EventRecorder, Reason};

/// The least time between two events that differ only in their numbers.
const SIMILAR_INTERVAL: Duration = Duration::from_secs(60);
/// The least time between two equal events. They are repeated because Kubernetes drops an event
/// after an hour.
const REPEAT_INTERVAL: Duration = Duration::from_secs(1800);

pub struct EventDedup<'a> {
    recorder: &'a EventRecorder,
    /// By the pod's UID.
    last_events: FxHashMap<String, LastEvent>,
}

struct LastEvent {
    message: String,
    recorded_at: Instant,
}

impl<'a> EventDedup<'a> {
    pub fn new(recorder: &'a EventRecorder) -> Self {
        Self { recorder, last_events: FxHashMap::default() }
    }

    pub fn record(&mut self, pods: &[Arc<Pod>], reason: Reason, message: &str) {
        for pod in pods {
            if self.last_events.get(&pod.uid).is_some_and(|last| last.covers(message)) {
                continue;
            }
            let event = LastEvent { message: message.into(), recorded_at: Instant::now() };
            self.last_events.insert(pod.uid.clone(), event);
            self.recorder.record(pod, reason, message);
        }
    }

    pub fn forget_deleted_pods(&mut self, cache: &Cache) {
        self.last_events.retain(|uid, _| cache.pods.contains_key(uid));
    }
}

impl LastEvent {
    /// Whether this event makes one with `message` needless.
    fn covers(&self, message: &str) -> bool {
        let age = self.recorded_at.elapsed();
        if self.message == message {
            return age < REPEAT_INTERVAL;
        }
        age < SIMILAR_INTERVAL && without_digits(&self.message).eq(without_digits(message))
    }
}

fn without_digits(text: &str) -> impl Iterator<Item = char> {
    text.chars().filter(|c| !c.is_ascii_digit())
}
