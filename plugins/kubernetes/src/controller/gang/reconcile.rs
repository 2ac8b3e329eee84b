//! The gang loop. [`Reconciler::reconcile`] is one round of it.
//!
//! One task does all the work, so what it reads from the service never races with what it writes.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use tightknit_client::{self as wire, AllocationRequest, GangRequest, Room, State};
use tokio::time::{sleep, timeout};

use super::autoscaling::{self, Demand};
use super::event_dedup::EventDedup;
use super::jobs::Jobs;
use super::next_action::{Action, Observation, next_action};
use super::node_capacity::PodNeeds;
use super::request::{self, Group};
use super::start;
use super::state::{Gang, SentCapacity};
use super::table::GangTable;
use crate::api_server::CallError;
use crate::controller::cache::{NodeSnapshot, Phase, Pod};
use crate::controller::context::Context;
use crate::controller::events::Reason;
use crate::controller::{names, pod_api};

/// After a round the loop rests for as long as the round took, within these bounds.
const MIN_REST: Duration = Duration::from_millis(100);
const MAX_REST: Duration = Duration::from_secs(1);
/// After its rest, the loop waits this long for a change before it starts a round anyway.
const MAX_IDLE_TIME: Duration = Duration::from_secs(1);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);
/// How often a queued gang's node capacity is counted again.
const CAPACITY_INTERVAL: Duration = Duration::from_secs(1);
/// How long after a refusal the same request is made again.
const REFUSAL_BACKOFF: Duration = Duration::from_secs(5);
/// How often the gated pods that need more nodes are chosen again.
const AUTOSCALING_INTERVAL: Duration = Duration::from_secs(2);
/// The code with which the service refuses a gang that its nodes or its quota could never hold.
const NEVER_FITS: &str = "never_fits";
/// How long a granted gang waits for Kubernetes to agree with the service that its nodes have room.
const FIT_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn run(context: &Context, bind_timeout: Duration) -> Infallible {
    let mut reconciler = Reconciler {
        context,
        bind_timeout,
        gangs: GangTable::default(),
        jobs: Jobs::default(),
        events: EventDedup::new(&context.events),
        refusals: FxHashMap::default(),
        autoscaled_at: Instant::now(),
        snapshot: None,
    };
    loop {
        let start = Instant::now();
        if let Err(error) = reconciler.reconcile().await {
            reconciler.handle_service_error(&error);
            sleep(PAUSE_AFTER_ERROR).await;
        }
        sleep(start.elapsed().clamp(MIN_REST, MAX_REST)).await;
        let _ = timeout(MAX_IDLE_TIME, context.wake_gang_loop.notified()).await;
    }
}

struct Reconciler<'a> {
    context: &'a Context,
    bind_timeout: Duration,
    gangs: GangTable,
    jobs: Jobs,
    events: EventDedup<'a>,
    /// The groups of pods that the service has lately refused, by the UID of a group's first pod.
    refusals: FxHashMap<String, Refusal>,
    autoscaled_at: Instant,
    /// Is taken when it is first needed, and dropped whenever the grants are published.
    snapshot: Option<NodeSnapshot>,
}

struct Refusal {
    time: Instant,
    /// Whether the gang is too large, and otherwise sound.
    never_fits: bool,
}

/// Whether a gang still has its allocation after its turn in a round.
#[derive(PartialEq)]
enum Outcome {
    Kept,
    Released,
}

impl Reconciler<'_> {
    async fn reconcile(&mut self) -> Result<(), wire::Error> {
        // This needs no service, so it comes before any call that can fail.
        self.ungate_pods_without_queue().await;

        // 1. Read the allocations that have changed, and tell the extender the granted nodes.
        self.gangs.refresh(self.context).await?;
        self.publish_grants();

        // 2. Take the next action for each gang: wait, start, stop or release.
        self.advance_gangs().await?;
        self.publish_grants();

        // 3. Find the pending pods that need an allocation and have none.
        let (orphans, new_pods): (Vec<_>, Vec<_>) =
            self.pods_without_allocation().into_iter().partition(|pod| pod.is_pinned());

        // 4. Delete the gangs that are pinned to nodes which the service does not keep for them.
        self.delete_orphaned_gangs(&orphans).await;

        // 5. Group the other pods into gangs, and ask the service for each complete gang.
        let too_large = self.submit_new_gangs(new_pods).await?;

        // 6. Show an autoscaler the pods that wait for nodes.
        if self.autoscaled_at.elapsed() > AUTOSCALING_INTERVAL {
            self.ask_for_nodes(too_large).await?;
            self.autoscaled_at = Instant::now();
        }

        self.events.forget_deleted_pods(&self.context.cache());
        Ok(())
    }

    fn handle_service_error(&mut self, error: &wire::Error) {
        // A call whose answer was lost may have been carried out.
        self.gangs.invalidate();
        let message = format!("the Tightknit service is not available: {error}");
        let pods = self.pods_needing_allocation();
        self.events.record(&pods, Reason::Trouble, &message);
    }

    // Step 1.

    fn publish_grants(&mut self) {
        let granted_nodes = self.gangs.granted_nodes();
        let mut cache = self.context.cache();
        cache.set_granted_nodes(granted_nodes);
        if self.context.dra {
            cache.dra.booked_gpus = self.gangs.booked_gpus();
        }
        self.snapshot = None;
    }

    // Step 2.

    async fn advance_gangs(&mut self) -> Result<(), wire::Error> {
        for id in self.gangs.ids_in_queue_order() {
            // The gang leaves the table for its turn, so that it can be changed beside `self`.
            let Some(mut gang) = self.gangs.remove(&id) else { continue };
            let outcome = self.advance(&mut gang).await;
            if outcome != Ok(Outcome::Released) {
                self.gangs.insert(gang);
            }
            outcome?;
        }
        Ok(())
    }

    async fn advance(&mut self, gang: &mut Gang) -> Result<Outcome, wire::Error> {
        let (pods, action) = self.observe(gang);
        match action {
            Action::Wait if gang.allocation.state == State::Queued => {
                self.report_queue_position(gang, &pods);
                self.update_node_capacity(gang, &pods).await?;
            }
            Action::Wait => self.report_trouble(gang, &pods),
            Action::Start => return self.start_if_nodes_fit(gang, &pods).await,
            Action::Stop(cause) => {
                if !gang.is_stopped {
                    let message = format!("allocation {} ends: {cause}", gang.allocation.id);
                    gang.is_stopped = self.delete_pods(&pods, &message).await.is_ok();
                }
            }
            Action::Release => {
                let should_delay = gang.should_delay_release(&self.context.cache());
                if !should_delay {
                    return self.release(gang).await;
                }
            }
        }
        Ok(Outcome::Kept)
    }

    /// The gang's pods, and the action that their states call for.
    fn observe(&self, gang: &mut Gang) -> (Vec<Arc<Pod>>, Action) {
        let cache = self.context.cache();
        let pod_states = gang.observe_pods(&cache);
        let action = next_action(&Observation {
            allocation: &gang.allocation,
            pods: &pod_states,
            is_pinned: gang.is_pinned,
            is_overdue: gang.time_since_grant() > self.bind_timeout,
        });
        (gang.pods(&cache), action)
    }

    fn report_queue_position(&mut self, gang: &Gang, pods: &[Arc<Pod>]) {
        let allocation = &gang.allocation;
        let message = format!(
            "allocation {} is number {} in line, in queue {}: {}",
            allocation.id,
            allocation.position.unwrap_or(1),
            allocation.queue,
            allocation.reason.as_deref().unwrap_or_default()
        );
        self.events.record(pods, Reason::Waiting, &message);
    }

    /// Tells a running gang that it has notice of preemption, or else that a GPU of it is faulty.
    fn report_trouble(&mut self, gang: &Gang, pods: &[Arc<Pod>]) {
        let allocation = &gang.allocation;
        if allocation.notice_seconds.is_some()
            && let Some(reason) = &allocation.reason
        {
            self.events.record(pods, Reason::Trouble, reason);
        } else if let Some(fault) = allocation.faults.first() {
            self.events.record(pods, Reason::Trouble, fault);
        }
    }

    /// Sends the service a queued gang's node capacity, if that has changed.
    async fn update_node_capacity(
        &mut self,
        gang: &mut Gang,
        pods: &[Arc<Pod>],
    ) -> Result<(), wire::Error> {
        let sent = gang.sent_capacity.as_ref();
        if sent.is_some_and(|sent| sent.checked_at.elapsed() < CAPACITY_INTERVAL) {
            return Ok(());
        }
        let by_node = self.node_capacity(pods);
        if sent.is_none_or(|sent| sent.by_node != by_node) {
            let id = gang.allocation.id.clone();
            let rooms = by_node.clone();
            self.context.call_service(move |service| service.set_rooms(&id, &rooms)).await?;
            self.context.stale_allocations().ids.insert(gang.allocation.id.clone());
        }
        gang.sent_capacity = Some(SentCapacity { by_node, checked_at: Instant::now() });
        Ok(())
    }

    /// Pinning cannot be undone, so the granted nodes are checked once more before it.
    async fn start_if_nodes_fit(
        &mut self,
        gang: &mut Gang,
        pods: &[Arc<Pod>],
    ) -> Result<Outcome, wire::Error> {
        if !gang.is_pinned
            && let Some(node) = self.first_overfull_node(gang, pods)
        {
            if gang.time_since_grant() < FIT_TIMEOUT {
                return Ok(Outcome::Kept);
            }
            let message = format!("node {node} was granted but has no room any more; asking again");
            self.events.record(pods, Reason::Waiting, &message);
            return self.release(gang).await;
        }
        self.start(gang, pods).await;
        Ok(Outcome::Kept)
    }

    async fn start(&mut self, gang: &mut Gang, pods: &[Arc<Pod>]) {
        // A start that fails may still have pinned some pods.
        if pods.iter().any(|pod| pod.is_gated()) {
            gang.is_pinned = true;
        }
        let allocation = &gang.allocation;
        if let Err(error) = start::start_pods(self.context, allocation, pods).await {
            let message = format!("cannot start the pod: {error}; trying again");
            tracing::warn!("{message}");
            self.events.record(pods, Reason::Trouble, &message);
            return;
        }
        gang.is_started = true;
        let mut message = format!("allocation {} in queue {}", allocation.id, allocation.queue);
        for remark in allocation.versus_ideal.iter().chain(&allocation.limited_by) {
            message += &format!("; {remark}");
        }
        self.events.record(pods, Reason::Granted, &message);
    }

    /// Deletes the active pods, and logs a failure. A pod that has ended is kept for its logs.
    async fn delete_pods(&mut self, pods: &[Arc<Pod>], message: &str) -> Result<(), CallError> {
        let active: Vec<_> =
            pods.iter().filter(|pod| pod.phase == Phase::Active).cloned().collect();
        tracing::info!("{message}");
        self.events.record(&active, Reason::Stopped, message);
        let outcome = pod_api::evict_all(&self.context.kube, &active, message).await;
        if let Err(error) = &outcome {
            tracing::warn!("cannot delete a pod: {error}; trying again");
        }
        outcome
    }

    async fn release(&self, gang: &Gang) -> Result<Outcome, wire::Error> {
        let id = gang.allocation.id.clone();
        self.context.call_service(move |service| service.release(&id)).await?;
        Ok(Outcome::Released)
    }

    // Step 3.

    fn pods_without_allocation(&self) -> Vec<Arc<Pod>> {
        let members = self.gangs.member_uids();
        let mut pods = self.pods_needing_allocation();
        pods.retain(|pod| !members.contains(pod.uid.as_str()) && !pod.awaits_verdict());
        pods
    }

    /// The pending pods that cannot be bound without an allocation, whether they have one or not.
    fn pods_needing_allocation(&self) -> Vec<Arc<Pod>> {
        let mut pods = self.pending_pods();
        pods.retain(|pod| self.needs_allocation(pod));
        pods
    }

    fn needs_allocation(&self, pod: &Pod) -> bool {
        if pod.is_gated() || pod.is_pinned() {
            return true;
        }
        // Under DRA no node offers the extended resource, so no grant could ever come.
        if self.context.dra && pod.claims.is_empty() {
            return false;
        }
        // A single pod in a queue has no gate if the webhook was down at its creation. It then
        // counts once kube-scheduler has found it no node.
        let is_waiting = pod.has_queue_gate() || pod.has_claim_gate() || pod.is_unschedulable();
        is_waiting && pod.is_queued_alone(self.context.queue_by_namespace)
    }

    /// Lifts the gate of each single pod whose queue has been taken from it.
    async fn ungate_pods_without_queue(&self) {
        let mut pods = self.pending_pods();
        pods.retain(|pod| pod.has_queue_gate() && !self.needs_allocation(pod));
        let kube = &self.context.kube;
        let ungated = pod_api::run_all(pods.iter().map(|pod| pod_api::ungate(kube, pod))).await;
        if let Err(error) = ungated {
            tracing::warn!("cannot remove a pod's gate: {error}; trying again");
        }
    }

    fn pending_pods(&self) -> Vec<Arc<Pod>> {
        let cache = self.context.cache();
        cache.pending.iter().filter_map(|uid| cache.pods.get(uid)).cloned().collect()
    }

    // Step 4.

    /// `orphans` are pending pods whose allocation is gone. Their bound fellows are deleted too.
    async fn delete_orphaned_gangs(&mut self, orphans: &[Arc<Pod>]) {
        if orphans.is_empty() {
            return;
        }
        let pods = self.pods_of_orphaned_gangs(orphans);
        let message = "the gang lost its allocation before all its pods were bound";
        // After a failure, the next round finds the orphans again.
        let _ = self.delete_pods(&pods, message).await;
    }

    fn pods_of_orphaned_gangs(&self, orphans: &[Arc<Pod>]) -> Vec<Arc<Pod>> {
        let lost: FxHashSet<_> = orphans.iter().map(|pod| namespace_and_allocation(pod)).collect();
        let members = self.gangs.member_uids();
        let cache = self.context.cache();
        cache
            .pods
            .values()
            .filter(|pod| lost.contains(&namespace_and_allocation(pod)))
            .filter(|pod| !members.contains(pod.uid.as_str()))
            .cloned()
            .collect()
    }

    // Step 5.

    /// Returns the gangs that the service has refused as too large, oldest first.
    async fn submit_new_gangs(&mut self, pods: Vec<Arc<Pod>>) -> Result<Vec<Demand>, wire::Error> {
        self.refusals.retain(|_, refusal| refusal.time.elapsed() < REFUSAL_BACKOFF);
        self.jobs.refresh(&self.context.kube, &pods).await;
        let groups = request::group_pods(pods, &self.jobs, self.context.queue_by_namespace);
        let mut too_large = Vec::new();
        for Group { pods, request } in groups {
            let request = match request {
                Ok(request) => request,
                Err(blocked) => {
                    self.events.record(&pods, blocked.reason, &blocked.message);
                    continue;
                }
            };
            if !self.refusals.contains_key(&pods[0].uid) {
                self.submit(&pods, request.clone()).await?;
            }
            if self.refusals.get(&pods[0].uid).is_some_and(|refusal| refusal.never_fits) {
                too_large.push(Demand::of_request(request, &pods));
            }
        }
        Ok(too_large)
    }

    async fn submit(
        &mut self,
        pods: &[Arc<Pod>],
        request: AllocationRequest,
    ) -> Result<(), wire::Error> {
        let by_node = self.node_capacity(pods);
        let members =
            pods.iter().map(|pod| wire::Pod::new(pod.key.clone(), pod.uid.clone())).collect();
        let request = GangRequest::new(request, members, by_node.clone());
        let reply = self.context.call_service(move |service| service.allocate_gang(&request)).await;
        let allocation = match reply {
            Ok(allocation) => allocation,
            Err(error) if error.is_transient() => return Err(error),
            Err(wire::Error::Refused(problem)) => {
                let never_fits = problem.code == NEVER_FITS;
                let refusal = Refusal { time: Instant::now(), never_fits };
                self.refusals.insert(pods[0].uid.clone(), refusal);
                self.events.record(pods, Reason::Refused, &problem.detail);
                return Ok(());
            }
            Err(error) => return Err(error),
        };

        let gang = self.gangs.get_or_insert(allocation);
        gang.sent_capacity = Some(SentCapacity { by_node, checked_at: Instant::now() });
        // The next gang's capacity must count this gang's pods.
        if gang.allocation.state == State::Granted {
            self.publish_grants();
        }
        self.context.wake_gang_loop.notify_one();
        Ok(())
    }

    // Step 6.

    async fn ask_for_nodes(&self, too_large: Vec<Demand>) -> Result<(), wire::Error> {
        let granted = self.gangs.demands(State::Granted);
        let mut gated = self.pending_pods();
        {
            // A granted pod is about to lose its gate, and its status is then kube-scheduler's.
            let cache = self.context.cache();
            gated.retain(|pod| pod.has_our_gate() && !cache.granted_nodes.contains_key(&pod.uid));
        }
        if gated.is_empty() {
            return Ok(());
        }
        let queues = self.context.call_service(|service| service.queues()).await?;
        let mut waiting = self.gangs.demands(State::Queued);
        waiting.extend(too_large);
        let needing_nodes = autoscaling::pods_within_quota(&queues, &granted, &waiting);
        let marked = autoscaling::mark_pods(&self.context.kube, &gated, &needing_nodes).await;
        if let Err(error) = marked {
            tracing::warn!("cannot show a pod to the autoscaler: {error}; trying again");
        }
        Ok(())
    }

    // Node capacity, for steps 2 and 5.

    fn node_capacity(&mut self, pods: &[Arc<Pod>]) -> BTreeMap<String, Room> {
        PodNeeds::of(pods, &self.context.resource).node_capacity(self.snapshot())
    }

    fn first_overfull_node<'g>(&mut self, gang: &'g Gang, pods: &[Arc<Pod>]) -> Option<&'g str> {
        let nodes: Vec<&str> = gang.allocation.containers.iter().map(|it| &*it.node).collect();
        PodNeeds::of(pods, &self.context.resource).first_overfull_node(self.snapshot(), &nodes)
    }

    fn snapshot(&mut self) -> &NodeSnapshot {
        self.snapshot.get_or_insert_with(|| self.context.cache().snapshot())
    }
}

/// What the pinned pods of one gang have in common.
fn namespace_and_allocation(pod: &Pod) -> (&str, Option<&str>) {
    (pod.namespace(), pod.annotation(names::ALLOCATION))
}
