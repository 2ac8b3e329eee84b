//! The loop for pods with claims. [`Reconciler::reconcile`] is one round of it.

use std::cmp::Reverse;
use std::convert::Infallible;
use std::slice;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use rustc_hash::{FxHashMap, FxHashSet};
use tightknit_scheduler::GpuSet;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::action::Action;
use super::judge::{Deferred, Judge};
use super::next_step::{Step, next_step};
use super::planner::{Choice, Planner};
use super::pod_claims::PodClaims;
use super::progress::{Progress, accepts_first_fit};
use crate::api_server::CallError;
use crate::controller::cache::dra::Pin;
use crate::controller::cache::{Cache, Phase, Pod};
use crate::controller::context::Context;
use crate::controller::events::Reason;
use crate::controller::gang::EventDedup;
use crate::controller::names;

/// After a round the loop rests for as long as it computed, within these bounds.
const MIN_REST: Duration = Duration::from_millis(20);
const MAX_REST: Duration = Duration::from_secs(1);
/// After its rest, the loop waits this long for a change before it starts a round anyway.
const MAX_IDLE_TIME: Duration = Duration::from_secs(1);
/// How long the first round waits for the service's nodes. Without them no node's links are known.
const SERVICE_PATIENCE: Duration = Duration::from_secs(30);
/// How many copies one round creates, so that a backlog's first pods start before its last are
/// looked at.
const MAX_COPIES_PER_ROUND: usize = 64;
const MAX_CONCURRENT_CALLS: usize = 32;
/// The age from which a pod is told that it waits for a claim or a class.
const QUIET_SECONDS: i64 = 10;

pub async fn run(context: &Context, judge: Judge) -> Infallible {
    let _ = timeout(SERVICE_PATIENCE, context.wait_for_service_nodes()).await;
    let events = EventDedup::new(&context.events);
    let mut reconciler = Reconciler { context, judge, events, progress: FxHashMap::default() };
    loop {
        let computed_for = reconciler.reconcile().await;
        sleep(computed_for.clamp(MIN_REST, MAX_REST)).await;
        let _ = timeout(MAX_IDLE_TIME, context.wake_dra_loop.notified()).await;
    }
}

struct Reconciler<'a> {
    context: &'a Context,
    judge: Judge,
    events: EventDedup<'a>,
    /// By the pod's UID.
    progress: FxHashMap<String, Progress>,
}

/// What one look at the cache has found.
#[derive(Default)]
struct Round {
    actions: Vec<(PodClaims, Action)>,
    /// The pods that need GPUs chosen, each with the nodes to avoid.
    to_choose: Vec<(PodClaims, Vec<String>)>,
    /// The pods whose copy can still be allocated, each with its node and GPUs.
    pins: Vec<(Arc<Pod>, String, GpuSet)>,
    /// The nodes and GPUs of the pods that have a grant and no such copy.
    bookings: Vec<(String, GpuSet)>,
}

impl Reconciler<'_> {
    /// Returns the time that steps 2 and 3 took.
    async fn reconcile(&mut self) -> Duration {
        // 1. Find out what the claims of new pods ask for.
        let deferred = self.judge.judge_new_pods(self.context).await;
        self.report_deferred(deferred);

        // 2. Find each pod's next step.
        let start = Instant::now();
        let (mut round, planner) = self.observe();

        // 3. Choose GPUs for the pods that need them.
        if let Some(planner) = planner {
            let to_choose = std::mem::take(&mut round.to_choose);
            let choices = spawn_blocking(move || choose_in_turn(planner, to_choose)).await;
            for (state, choice) in choices.unwrap_or_default() {
                if let Some(action) = self.action_for(&state, choice) {
                    round.actions.push((state, action));
                }
            }
        }
        let computed_for = start.elapsed();

        // 4. Make the calls.
        self.perform(round.actions).await;
        computed_for
    }

    fn report_deferred(&mut self, deferred: Vec<Deferred>) {
        let now = jiff::Timestamp::now().as_second();
        for Deferred { pod, reason } in deferred {
            let age = pod.created.as_ref().map_or(0, |time| now - time.0.as_second());
            if pod.has_claim_gate() && age >= QUIET_SECONDS {
                self.events.record(&[pod], Reason::Waiting, &reason);
            }
        }
    }

    // Step 2.

    /// The planner is made only if a pod needs it, and from the same state of the cache.
    fn observe(&mut self) -> (Round, Option<Planner>) {
        let mut cache = self.context.cache();
        let changed = std::mem::take(&mut cache.dra.changed_pods);
        let mut round = Round::default();
        let mut unfinished = FxHashSet::default();
        for uid in cache.pending.union(&changed) {
            let Some(pod) = cache.pods.get(uid) else { continue };
            if pod.claims.is_empty() || pod.phase != Phase::Active {
                continue;
            }
            let has_step = self.observe_pod(&cache, PodClaims::of(&cache, pod), &mut round);
            if has_step && pod.node.is_some() {
                unfinished.insert(uid.clone());
            }
        }
        self.progress.retain(|uid, _| cache.pending.contains(uid) || unfinished.contains(uid));
        self.events.forget_deleted_pods(&cache);
        cache.dra.changed_pods = unfinished;

        if round.to_choose.is_empty() {
            return (round, None);
        }
        let mut planner = Planner::new(&cache, jiff::Timestamp::now());
        for (pod, node, gpus) in &round.pins {
            planner.add_pin(pod, node, *gpus);
        }
        for (node, gpus) in &round.bookings {
            planner.add_booking(node, *gpus);
        }
        (round, Some(planner))
    }

    /// Adds the pod to `round`. Returns whether it has a step to take.
    fn observe_pod(&mut self, cache: &Cache, state: PodClaims, round: &mut Round) -> bool {
        let pod = &state.pod;
        let progress = self.progress.entry(pod.uid.clone()).or_default();
        let sound_pin = progress.observe(cache, &state);
        let step = next_step(&state, sound_pin.is_some(), self.context.queue_by_namespace);
        if let Some((node, gpus)) = sound_pin {
            round.pins.push((Arc::clone(pod), node, gpus));
        } else if let Some(node) = &state.granted_node
            && pod.node.is_none()
        {
            round.bookings.push((node.clone(), state.booked_gpus));
        }

        if progress.awaits_watch(&state) {
            return step != Step::Wait;
        }
        let action = match step {
            Step::Wait => return false,
            Step::Choose => match progress.reason_to_give_up(pod) {
                Some(reason) => Action::FirstFit(reason),
                None => {
                    round.to_choose.push((state, progress.refused_nodes.clone()));
                    return true;
                }
            },
            Step::Point(claim) => Action::Point(claim),
            Step::Ungate => Action::Ungate,
            Step::Delete(claim) => Action::Delete(claim),
            Step::FirstFit(reason) => Action::FirstFit(reason),
        };
        round.actions.push((state, action));
        true
    }

    // Step 3.

    fn action_for(&mut self, state: &PodClaims, choice: Choice) -> Option<Action> {
        let pod = &state.pod;
        let progress = self.progress.entry(pod.uid.clone()).or_default();
        match choice {
            Choice::Gpus { node, uuids } => {
                let last = state.newest_pin();
                if let Some(Pin { node, .. }) = last {
                    let message =
                        format!("the GPUs chosen on {node} cannot be had; choosing again");
                    self.events.record(slice::from_ref(pod), Reason::Waiting, &message);
                }
                // The gang loop must count the pod's requests there too.
                self.context.cache().assume_pod(pod, &node, Instant::now());
                let attempt = last.map_or(0, |pin| pin.attempt.saturating_add(1));
                Some(Action::Create(Pin { attempt, node, uuids }))
            }
            Choice::NoFit(_) if !progress.refused_nodes.is_empty() && accepts_first_fit(pod) => {
                Some(Action::FirstFit("kube-scheduler refused the nodes that we chose".into()))
            }
            Choice::NoFit(reason) => {
                progress.forget_old_refusals();
                self.events.record(slice::from_ref(pod), Reason::Waiting, &reason);
                let is_unmarked = pod.has_claim_gate() && !pod.is_unschedulable();
                (is_unmarked && state.granted_node.is_none()).then_some(Action::AskForNodes)
            }
            Choice::Invalid(reason) => {
                self.events.record(slice::from_ref(pod), Reason::Refused, &reason);
                None
            }
        }
    }

    // Step 4.

    async fn perform(&mut self, actions: Vec<(PodClaims, Action)>) {
        let kube = &self.context.kube;
        let calls = actions.iter().map(|(state, action)| action.perform(kube, state));
        let outcomes: Vec<_> = stream::iter(calls).buffered(MAX_CONCURRENT_CALLS).collect().await;
        for ((state, action), outcome) in actions.into_iter().zip(outcomes) {
            self.note_outcome(&state, action, outcome);
        }
    }

    fn note_outcome(&mut self, state: &PodClaims, action: Action, outcome: Result<(), CallError>) {
        let pod = &state.pod;
        let progress = self.progress.entry(pod.uid.clone()).or_default();
        progress.note_call(state);
        match (action, outcome) {
            (Action::Create(pin), Ok(())) => progress.note_created(pin),
            (Action::FirstFit(reason), Ok(())) => {
                self.context.cache().forget_assumed_pod(&pod.uid);
                let mut message = format!("kube-scheduler chooses the GPUs, because {reason}");
                if !accepts_first_fit(pod) {
                    message += &format!("; they may miss {}", names::REQUIRE);
                }
                self.events.record(slice::from_ref(pod), Reason::FirstFit, &message);
            }
            (_, Ok(())) => {}
            // The object has changed or gone, and the watch will show how.
            (_, Err(error)) if matches!(error.status(), Some(404 | 409)) => {}
            (action, Err(error)) => {
                let is_refusal = matches!(error.status(), Some(400 | 403 | 422));
                if is_refusal && matches!(action, Action::Create(_)) {
                    progress.note_refused_copy(error.to_string());
                }
                let message = format!("cannot pin the pod's claim: {error}");
                self.events.record(slice::from_ref(pod), Reason::Trouble, &message);
            }
        }
    }
}

/// Pods with a grant go first, and then those of higher priority, and then the older ones.
fn choose_in_turn(
    mut planner: Planner,
    mut pods: Vec<(PodClaims, Vec<String>)>,
) -> Vec<(PodClaims, Choice)> {
    fn turn(state: &PodClaims) -> impl Ord {
        let priority = state.pod.pending.as_ref().map(|pending| pending.priority);
        (state.granted_node.is_none(), Reverse(priority), &state.pod.created, &state.pod.key)
    }
    pods.sort_by(|(a, _), (b, _)| turn(a).cmp(&turn(b)));
    let mut choices = Vec::new();
    let mut copies = 0;
    for (state, refused_nodes) in pods {
        let Some(need) = state.pod.gpu_need() else { continue };
        let choice = planner.choose(&state, need, &refused_nodes);
        copies += usize::from(matches!(choice, Choice::Gpus { .. }));
        choices.push((state, choice));
        if copies == MAX_COPIES_PER_ROUND {
            break;
        }
    }
    choices
}
