//! Builds the tree of queues from the operator's settings, and divides a cluster's GPUs among them.

use std::sync::Arc;

use super::accounts::Accounts;
use super::models::ModelLimit;
use super::{Queue, QueueId, QueueIds, QueueStatus, Quotas};
use crate::cluster::model::{Amount, QueueSettings};
use crate::cluster::placement::ClusterSize;
use crate::resources::MILLI;

/// What a queue hands down to its children. Amounts are GPUs, not yet rounded.
struct Inherited {
    guaranteed: f64,
    maximum: f64,
    /// The maximum in a cluster without end, if that is finite.
    ceiling: Option<f64>,
    user_limit: Option<Amount>,
    limited: QueueIds,
}

impl Quotas {
    /// Adds some siblings and the queues in them, with all that the cluster's size does not affect.
    pub(super) fn add_queues(&mut self, siblings: &[QueueSettings], parent: Option<QueueId>) {
        let mut cluster = Queue::default();
        cluster.status.preemptible = true;
        cluster.status.usage_half_life_seconds = self.settings.usage_half_life_seconds;

        for settings in siblings {
            let id = self.queues.len();
            let queue = new_queue(id, settings, parent.map_or(&cluster, |parent| &self[parent]));
            self.counts_usage |= queue.accounts.is_some();
            self.queues.push(queue);
            self.by_name.insert(Arc::clone(&settings.name), id);
            self.add_queues(&settings.queues, Some(id));
        }
    }

    /// Works out every quota for a cluster of this size.
    pub fn resize(&mut self, size: ClusterSize) {
        self.size = size;
        let cluster = Inherited {
            guaranteed: size.gpus as f64,
            maximum: size.gpus as f64,
            ceiling: None,
            user_limit: None,
            limited: QueueIds::new(),
        };
        let settings = Arc::clone(&self.settings);
        self.divide(&settings.queues, &cluster);
        self.share_spare_guarantees();
        for id in 0..self.queues.len() {
            self.refresh(id);
        }
    }

    fn divide(&mut self, siblings: &[QueueSettings], parent: &Inherited) {
        let asked = |queue: &QueueSettings| {
            queue.guaranteed.map_or(0.0, |amount| amount.of(parent.guaranteed))
        };
        // In a cluster too small for the guarantees, each queue gets the same part of its own.
        let all_asked: f64 = siblings.iter().map(asked).sum();
        let scale = (parent.guaranteed / all_asked).min(1.0);

        for settings in siblings {
            let maximum = match settings.maximum {
                Some(amount) => amount.of(parent.maximum).min(parent.maximum),
                None => parent.maximum,
            };
            let ceiling = match settings.maximum {
                Some(amount) => ceiling_of(amount, parent.ceiling),
                None => parent.ceiling,
            };
            let guaranteed = (asked(settings) * scale).min(maximum);
            let user_limit = settings.user_limit.or(parent.user_limit);
            let id = self.by_name[&settings.name];
            let mut limited = parent.limited.clone();
            if whole_gpus(maximum) < whole_gpus(parent.maximum) {
                limited.insert(0, id);
            }

            let queue = &mut self.queues[id];
            queue.quota.guaranteed = whole_gpus(guaranteed);
            queue.quota.maximum = whole_gpus(maximum);
            queue.quota.user_limit = user_limit.map(|amount| whole_gpus(amount.of(maximum)));
            let in_gpus = |gpus| whole_gpus(gpus) / MILLI;
            queue.status.maximum_ceiling = ceiling.map(in_gpus);
            queue.status.user_limit_ceiling =
                user_limit.and_then(|amount| ceiling_of(amount, ceiling)).map(in_gpus);
            queue.limited = limited.clone();
            let inherited = Inherited { guaranteed, maximum, ceiling, user_limit, limited };
            self.divide(&settings.queues, &inherited);
        }
    }
}

/// A queue with its own settings, and else its parent's. The parent of a queue at the top of the
/// tree has an empty path.
fn new_queue(id: QueueId, settings: &QueueSettings, parent: &Queue) -> Queue {
    let inherited = &parent.status;
    let half_life = settings.usage_half_life_seconds.or(inherited.usage_half_life_seconds);
    let max_idle_seconds = settings.max_idle_seconds.or(inherited.max_idle_seconds);
    let model_limits = settings.model_limits.iter().map(|(model, &maximum)| ModelLimit {
        queue: id,
        model: Arc::clone(model),
        used: 0,
        used_milligpus: 0,
        maximum,
    });
    let status = QueueStatus {
        name: Arc::clone(&settings.name),
        parent: (!parent.path.is_empty()).then(|| Arc::clone(&inherited.name)),
        is_leaf: settings.queues.is_empty(),
        model_limits: model_limits.collect(),
        max_run_seconds: settings.max_run_seconds.or(inherited.max_run_seconds),
        max_priority: settings.max_priority.or(inherited.max_priority),
        max_idle_seconds: max_idle_seconds.filter(|&seconds| seconds > 0),
        usage_half_life_seconds: half_life.filter(|&seconds| seconds > 0),
        preemptible: settings.preemptible.unwrap_or(inherited.preemptible),
        amounts_per_gpu: settings.amounts_per_gpu(inherited.amounts_per_gpu),
        stop_overuse: settings.stop_overuse.unwrap_or(inherited.stop_overuse),
        ..QueueStatus::default()
    };

    let mut path = parent.path.clone();
    path.push(id);
    let mut limiting_models = parent.limiting_models.clone();
    if !status.model_limits.is_empty() {
        limiting_models.insert(0, id);
    }
    let accounts = status.usage_half_life_seconds.map(Accounts::new);
    Queue { status, path, limiting_models, accounts, ..Queue::default() }
}

/// The most that an amount can become, if it is a part of something that can become `whole`.
/// `None` stands for no bound.
fn ceiling_of(amount: Amount, whole: Option<f64>) -> Option<f64> {
    match (amount, whole) {
        (_, Some(whole)) => Some(amount.of(whole).min(whole)),
        (Amount::Gpus(gpus), None) => Some(gpus as f64),
        (Amount::BasisPoints(_), None) => None,
    }
}

/// The charge of some GPUs. They are rounded down, unless they are whole up to the error of
/// floating point.
fn whole_gpus(gpus: f64) -> usize {
    (gpus + 1e-6) as usize * MILLI
}
