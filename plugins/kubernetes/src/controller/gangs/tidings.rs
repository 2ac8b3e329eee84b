//! Tells waiting pods why, without repeating itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::controller::cluster::{Cluster, Pod};
use crate::controller::events::{Events, Reason};

/// Between two events that differ only in their numbers.
const QUIET_TIME: Duration = Duration::from_secs(60);
/// Kubernetes drops an event after an hour.
const REPEAT_TIME: Duration = Duration::from_secs(1800);

#[derive(Default)]
pub struct Tidings(FxHashMap<String, (String, Instant)>);

impl Tidings {
    pub fn tell(&mut self, events: &Events, pods: &[Arc<Pod>], reason: Reason, message: &str) {
        let words = |text: &str| text.replace(|c: char| c.is_ascii_digit(), "");
        for pod in pods {
            let is_known = self.0.get(&pod.uid).is_some_and(|(last, time)| {
                last == message && time.elapsed() < REPEAT_TIME
                    || time.elapsed() < QUIET_TIME && words(last) == words(message)
            });
            if !is_known {
                self.0.insert(pod.uid.clone(), (message.into(), Instant::now()));
                events.record(pod, reason, message);
            }
        }
    }

    pub fn forget_gone(&mut self, cluster: &Cluster) {
        self.0.retain(|uid, _| cluster.pods.contains_key(uid));
    }
}
