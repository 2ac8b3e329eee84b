//! Gangs, and single pods in a queue: asks the service for them, starts them, and ends them whole.
//!
//! One task does all of it, in rounds, so what it reads from the service never races with what it writes.

mod gang;
mod request;
mod rooms;
mod start;
mod tidings;
mod verdict;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use tightknit_client::shared::all_pages;
use tightknit_client::{self as wire, Allocation, AllocationRequest, GangRequest, State};
use tokio::time::{sleep, timeout};

use super::cluster::{Life, Pod};
use super::events::Reason;
use super::extender::needs_grant;
use super::{Shared, names, pod_calls};
use crate::api_server::CallError;
use gang::Gang;
pub use request::check;
use rooms::{Shape, Snapshot};
use tidings::Tidings;
use verdict::{Verdict, verdict};

const SHORTEST_ROUND: Duration = Duration::from_millis(100);
const LONGEST_ROUND: Duration = Duration::from_secs(1);
/// The reason for a wait changes without an event.
const REREAD_TIME: Duration = Duration::from_secs(10);
/// Before a request that was refused is made again.
const REFUSAL_TIME: Duration = Duration::from_secs(5);
/// For Kubernetes to agree with the ledger that a granted node has room.
const FIT_TIME: Duration = Duration::from_secs(5);

struct Gangs<'a> {
    shared: &'a Shared,
    bind_time: Duration,
    by_id: BTreeMap<String, Gang>,
    /// Until the allocations have been listed, a pod that has one would be asked for twice.
    is_listed: bool,
    /// By the UID of a group's first pod.
    refused_at: FxHashMap<String, Instant>,
    tidings: Tidings,
    snapshot: Option<Arc<Snapshot>>,
}

pub async fn run(shared: &Shared, bind_time: Duration) {
    let (by_id, refused_at, tidings) = Default::default();
    let mut gangs =
        Gangs { shared, bind_time, by_id, is_listed: false, refused_at, tidings, snapshot: None };
    loop {
        let start = Instant::now();
        if let Err(error) = gangs.round().await {
            // A call whose answer was lost may have been carried out.
            gangs.is_listed = false;
            let message = format!("the Tightknit service is not available: {error}");
            let pods = gangs.candidates(|_| true);
            gangs.tidings.tell(&shared.events, &pods, Reason::Trouble, &message);
            sleep(LONGEST_ROUND).await;
        }
        sleep(start.elapsed().clamp(SHORTEST_ROUND, LONGEST_ROUND)).await;
        let _ = timeout(LONGEST_ROUND, shared.news.notified()).await;
    }
}

impl Gangs<'_> {
    async fn round(&mut self) -> Result<(), wire::Error> {
        self.refresh().await?;
        self.publish_seats();
        let mut order = Vec::from_iter(
            self.by_id.values().map(|gang| (gang.allocation.position, gang.allocation.id.clone())),
        );
        order.sort();
        for (_, id) in order {
            let Some(mut gang) = self.by_id.remove(&id) else { continue };
            let is_over = self.tend(&mut gang).await;
            if is_over != Ok(true) {
                self.by_id.insert(id, gang);
            }
            is_over?;
        }
        self.publish_seats();
        self.ask_for_newcomers().await?;
        self.tidings.forget_gone(&self.shared.cluster());
        Ok(())
    }

    async fn refresh(&mut self) -> Result<(), wire::Error> {
        let mut stale = std::mem::take(&mut *self.shared.stale());
        if stale.everything || !self.is_listed {
            let list = |service: &wire::Client| {
                all_pages(|cursor| service.allocations(cursor).map(|page| (page.items, page.next)))
            };
            let of_pods = self
                .shared
                .ask(list)
                .await?
                .into_iter()
                .filter(|allocation| !allocation.pods.is_empty());
            stale.ids =
                of_pods.map(|allocation| allocation.id).chain(self.by_id.keys().cloned()).collect();
        } else {
            // A new allocation for pods can only be our own.
            stale.ids.retain(|id| self.by_id.contains_key(id));
        }
        let is_due = |gang: &&Gang| {
            gang.allocation.state == State::Queued && gang.read_at.elapsed() > REREAD_TIME
        };
        stale.ids.extend(self.by_id.values().filter(is_due).map(|gang| gang.allocation.id.clone()));
        for id in stale.ids {
            let asked = id.clone();
            match (
                self.shared.ask(move |service| service.allocation(&asked)).await,
                self.by_id.get_mut(&id),
            ) {
                (Ok(allocation), Some(gang)) => gang.update(allocation),
                (Ok(allocation), None) => drop(self.by_id.insert(id, Gang::new(allocation))),
                // The service has lost its state. Running pods are left to run.
                (Err(wire::Error::Refused(problem)), _) if problem.status == 404 => {
                    drop(self.by_id.remove(&id))
                }
                (Err(error), _) => return Err(error),
            }
        }
        self.is_listed = true;
        Ok(())
    }

    fn publish_seats(&mut self) {
        let seats = self
            .by_id
            .values()
            .flat_map(|gang| gang.allocation.pods.iter().zip(&gang.allocation.containers));
        self.shared
            .cluster()
            .set_seats(seats.map(|(pod, seat)| (pod.uid.clone(), seat.node.clone())).collect());
        self.snapshot = None;
    }

    fn snapshot(&mut self) -> Arc<Snapshot> {
        Arc::clone(self.snapshot.get_or_insert_with(|| Snapshot::of(&self.shared.cluster()).into()))
    }

    /// Returns whether the allocation is over.
    async fn tend(&mut self, gang: &mut Gang) -> Result<bool, wire::Error> {
        let shared = self.shared;
        let (standings, pods) = {
            let cluster = shared.cluster();
            (gang.standings(&cluster), gang.pods(&cluster))
        };
        let since_grant = gang.granted_at.map(|time| time.elapsed()).unwrap_or_default();
        let id = gang.allocation.id.clone();
        match verdict(&gang.allocation, &standings, gang.is_steered, since_grant > self.bind_time) {
            Verdict::Wait if gang.allocation.state == State::Queued => {
                self.keep_waiting(gang, &pods).await?
            }
            Verdict::Wait => {
                let Allocation { notice_seconds, reason, faults, .. } = &gang.allocation;
                if let Some(trouble) = notice_seconds.and(reason.as_ref()).or(faults.first()) {
                    self.tidings.tell(&shared.events, &pods, Reason::Trouble, trouble);
                }
            }
            Verdict::Start => {
                let nodes =
                    Vec::from_iter(gang.allocation.containers.iter().map(|seat| &*seat.node));
                let misfit = Shape::of(&pods, &shared.resource)
                    .misfit(&self.snapshot(), &nodes)
                    .filter(|_| !gang.is_steered);
                match misfit {
                    None => self.start(gang, &pods).await,
                    Some(_) if since_grant < FIT_TIME => {}
                    Some(node) => {
                        let message = format!(
                            "node {node} was granted but has no room any more; asking again"
                        );
                        self.tidings.tell(&shared.events, &pods, Reason::Waiting, &message);
                        return shared
                            .ask(move |service| service.release(&id))
                            .await
                            .map(|()| true);
                    }
                }
            }
            Verdict::Stop(_) if gang.is_stopped => {}
            Verdict::Stop(cause) => {
                gang.is_stopped = self.stop(&pods, &format!("allocation {id} ends: {cause}")).await
            }
            Verdict::Release if gang.lingers(&shared.cluster()) => {}
            Verdict::Release => {
                return shared.ask(move |service| service.release(&id)).await.map(|()| true);
            }
        }
        Ok(false)
    }

    async fn keep_waiting(
        &mut self,
        gang: &mut Gang,
        pods: &[Arc<Pod>],
    ) -> Result<(), wire::Error> {
        let Allocation { id, queue, position, reason, .. } = gang.allocation.clone();
        let message = format!(
            "allocation {id} is number {} in line, in queue {queue}: {}",
            position.unwrap_or(1),
            reason.unwrap_or_default()
        );
        self.tidings.tell(&self.shared.events, pods, Reason::Waiting, &message);
        if gang.rooms.as_ref().is_some_and(|(_, time)| time.elapsed() < LONGEST_ROUND) {
            return Ok(());
        }
        let rooms = Shape::of(pods, &self.shared.resource).rooms(&self.snapshot());
        if gang.rooms.as_ref().is_none_or(|(known, _)| *known != rooms) {
            let (id, rooms) = (id.clone(), rooms.clone());
            self.shared.ask(move |service| service.set_rooms(&id, &rooms)).await?;
            self.shared.stale().ids.insert(gang.allocation.id.clone());
        }
        gang.rooms = Some((rooms, Instant::now()));
        Ok(())
    }

    async fn start(&mut self, gang: &mut Gang, pods: &[Arc<Pod>]) {
        gang.is_steered |= pods.iter().any(|pod| pod.is_gated());
        let outcome = start::start(self.shared, &gang.allocation, pods).await;
        gang.is_started = self.succeeded(pods, "start the pod", outcome);
        if gang.is_started {
            let Allocation { id, queue, cost, ideal_cost, .. } = &gang.allocation;
            let (cost, ideal) = (cost.unwrap_or(0), ideal_cost.unwrap_or(0));
            let message = format!(
                "allocation {id} in queue {queue}, at cost {cost}; the best in an empty cluster costs {ideal}"
            );
            self.tidings.tell(&self.shared.events, pods, Reason::Granted, &message);
        }
    }

    /// Returns whether all are deleted. A pod that has ended keeps its logs.
    async fn stop(&mut self, pods: &[Arc<Pod>], message: &str) -> bool {
        let live = Vec::from_iter(pods.iter().filter(|pod| pod.life == Life::Live).cloned());
        tracing::info!("{message}");
        self.tidings.tell(&self.shared.events, &live, Reason::Stopped, message);
        let outcome = pod_calls::all(
            live.iter().map(|pod| pod_calls::delete(&self.shared.kube, pod)).collect(),
        )
        .await;
        self.succeeded(&[], "delete a pod", outcome)
    }

    fn succeeded(
        &mut self,
        pods: &[Arc<Pod>],
        action: &str,
        outcome: Result<(), CallError>,
    ) -> bool {
        let Err(error) = outcome else { return true };
        let message = format!("cannot {action}: {error}; trying again");
        tracing::warn!("{message}");
        self.tidings.tell(&self.shared.events, pods, Reason::Trouble, &message);
        false
    }

    /// The waiting pods that are ours to ask for, or were.
    fn candidates(&self, is_wanted: impl Fn(&Pod) -> bool) -> Vec<Arc<Pod>> {
        let is_ours = |pod: &Pod| {
            let was_tried = pod.waiting.as_ref().is_some_and(|waiting| waiting.is_unschedulable);
            pod.is_gated()
                || is_steered(pod)
                || was_tried && needs_grant(pod, self.shared.queue_by_namespace)
        };
        let cluster = self.shared.cluster();
        let waiting = cluster.waiting.iter().filter_map(|uid| cluster.pods.get(uid));
        waiting.filter(|pod| is_ours(pod) && is_wanted(pod)).cloned().collect()
    }

    async fn ask_for_newcomers(&mut self) -> Result<(), wire::Error> {
        let members = FxHashSet::from_iter(
            self.by_id.values().flat_map(|gang| &gang.allocation.pods).map(|pod| &pod.uid),
        );
        let (orphans, fresh): (Vec<_>, Vec<_>) = self
            .candidates(|pod| !members.contains(&pod.uid))
            .into_iter()
            .partition(|pod| is_steered(pod));
        let lost = FxHashSet::from_iter(
            orphans.iter().map(|pod| (pod.namespace(), pod.note(names::ALLOCATION))),
        );
        if !lost.is_empty() {
            // They are tied to nodes that nobody keeps for them.
            let is_doomed = |pod: &&Arc<Pod>| {
                lost.contains(&(pod.namespace(), pod.note(names::ALLOCATION)))
                    && !members.contains(&pod.uid)
            };
            let doomed =
                Vec::from_iter(self.shared.cluster().pods.values().filter(is_doomed).cloned());
            self.stop(&doomed, "the gang lost its allocation before all its pods were bound").await;
        }
        self.refused_at.retain(|_, time| time.elapsed() < REFUSAL_TIME);
        for (pods, request) in request::groups(fresh, self.shared.queue_by_namespace) {
            match request {
                Ok(_) if self.refused_at.contains_key(&pods[0].uid) => {}
                Ok(request) => self.ask_for(&pods, request).await?,
                Err((reason, message)) => {
                    self.tidings.tell(&self.shared.events, &pods, reason, &message)
                }
            }
        }
        Ok(())
    }

    async fn ask_for(
        &mut self,
        pods: &[Arc<Pod>],
        request: AllocationRequest,
    ) -> Result<(), wire::Error> {
        let rooms = Shape::of(pods, &self.shared.resource).rooms(&self.snapshot());
        let members =
            pods.iter().map(|pod| wire::Pod::new(pod.key.clone(), pod.uid.clone())).collect();
        let request = GangRequest::new(request, members, rooms.clone());
        match self.shared.ask(move |service| service.allocate_gang(&request)).await {
            Ok(allocation) => {
                let gang = self.by_id.entry(allocation.id.clone()).or_insert(Gang::new(allocation));
                gang.rooms = Some((rooms, Instant::now()));
                if gang.allocation.state == State::Granted {
                    self.publish_seats();
                }
                self.shared.news.notify_one();
            }
            Err(wire::Error::Refused(problem)) if problem.status < 500 => {
                self.refused_at.insert(pods[0].uid.clone(), Instant::now());
                self.tidings.tell(&self.shared.events, pods, Reason::Refused, &problem.detail);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

fn is_steered(pod: &Pod) -> bool {
    pod.note(names::GANG).is_some() && pod.note(names::ALLOCATION).is_some()
}
