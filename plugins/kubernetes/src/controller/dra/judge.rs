//! Reads a pod's claims, and says how many GPUs they ask for and whether we can choose them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use serde_json::Value;
use tokio::task::spawn_blocking;

use crate::controller::cache::dra::{
    Claim, GpuNeed, NodeDevices, PinTarget, PodClaim, Selectors, Verdict,
};
use crate::controller::cache::{Cache, Pod};
use crate::controller::context::Context;
use crate::resource_api::{GPU_DRIVER, items, selector_expressions, text};

/// The class of the claims that a ComputeDomain makes for its workload.
const COMPUTE_DOMAIN_CLASS: &str = "compute-domain-default-channel.nvidia.com";
/// The fields of a request whose meaning we know.
const KNOWN_FIELDS: [&str; 5] =
    ["deviceClassName", "selectors", "allocationMode", "count", "adminAccess"];
/// How long one request's selectors may take on all devices together.
const SELECTOR_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_COMPILED: usize = 256;
/// How often gated pods without GPUs are judged again. Their class may match a node that is new.
const REPEAT_INTERVAL: Duration = Duration::from_secs(5);

type Compiled = Result<Arc<Selectors>, String>;

#[derive(Default)]
pub struct Judge {
    compiled: FxHashMap<Vec<String>, Compiled>,
    repeated_at: Option<Instant>,
}

/// A pod that cannot be judged yet.
pub struct Deferred {
    pub pod: Arc<Pod>,
    pub reason: String,
}

/// Pods to judge, with all that is needed of the cache. Selectors can be slow, so they are
/// evaluated without its lock.
pub struct Batch {
    cases: Vec<Case>,
    classes: BTreeMap<String, Vec<String>>,
    nodes: Vec<Arc<NodeDevices>>,
}

struct Case {
    pod: Arc<Pod>,
    /// The claim of each entry of the pod.
    claims: Vec<Arc<Claim>>,
}

/// A request of a claim that asks for whole GPUs.
struct GpuRequest<'a> {
    reference: &'a PodClaim,
    claim: &'a Claim,
    position: usize,
    /// The request's field `exactly`.
    exactly: &'a Value,
}

impl Judge {
    /// Gives a verdict to each pod in the cache that lacks one, and returns those that must wait.
    pub async fn judge_new_pods(&mut self, context: &Context) -> Vec<Deferred> {
        let (batch, mut deferred) = self.next_batch(&context.cache());
        if batch.cases.is_empty() {
            return deferred;
        }
        let mut judge = std::mem::take(self);
        let work = spawn_blocking(move || {
            let verdicts = judge.judge(batch);
            (judge, verdicts)
        });
        let Ok((judge, verdicts)) = work.await else { return deferred };
        *self = judge;
        let mut cache = context.cache();
        for (pod, verdict) in verdicts {
            match verdict {
                Ok(verdict) => cache.set_verdict(&pod.uid, verdict),
                Err(reason) => deferred.push(Deferred { pod, reason }),
            }
        }
        context.wake_gang_loop.notify_one();
        deferred
    }

    pub fn next_batch(&mut self, cache: &Cache) -> (Batch, Vec<Deferred>) {
        let pod_of = |uid: &String| cache.pods.get(uid);
        let mut pods: Vec<_> = cache.dra.unjudged_pods.iter().filter_map(pod_of).collect();
        if self.repeated_at.is_none_or(|time| time.elapsed() > REPEAT_INTERVAL) {
            self.repeated_at = Some(Instant::now());
            let pending = cache.pending.iter().filter_map(pod_of);
            let without_gpus = |pod: &Pod| pod.verdict.as_deref() == Some(&Verdict::NoGpus);
            pods.extend(pending.filter(|pod| pod.has_claim_gate() && without_gpus(pod)));
        }

        let mut batch = Batch { cases: Vec::new(), classes: BTreeMap::new(), nodes: Vec::new() };
        let mut deferred = Vec::new();
        for pod in pods {
            let pod = Arc::clone(pod);
            match pod.claims.iter().map(|entry| original_claim(cache, &pod, entry)).collect() {
                Ok(claims) => batch.cases.push(Case { pod, claims }),
                Err(reason) => deferred.push(Deferred { pod, reason }),
            }
        }
        if !batch.cases.is_empty() {
            batch.classes = cache.dra.classes.clone();
            batch.nodes = cache.dra.nodes.values().map(|node| Arc::clone(&node.devices)).collect();
        }
        (batch, deferred)
    }

    /// Each pod with its verdict, or with what it waits for.
    pub fn judge(&mut self, batch: Batch) -> Vec<(Arc<Pod>, Result<Verdict, String>)> {
        if self.compiled.len() > MAX_COMPILED {
            self.compiled.clear();
        }
        let mut pass = Pass {
            compiled: &mut self.compiled,
            batch: &batch,
            gpu_classes: FxHashMap::default(),
            checked: FxHashMap::default(),
        };
        batch.cases.iter().map(|case| (Arc::clone(&case.pod), pass.verdict(case))).collect()
    }
}

/// The claim that the user asked for. Once we have deleted that, our copy stands for it.
fn original_claim(cache: &Cache, pod: &Pod, entry: &PodClaim) -> Result<Arc<Claim>, String> {
    let missing = || format!("the pod waits for the ResourceClaim of its entry {}", entry.entry);
    let name = entry.claim.as_ref().ok_or_else(missing)?;
    let named = cache.dra.claims.get(&format!("{}/{name}", pod.namespace())).ok_or_else(missing)?;
    let is_original = |it: &&Arc<Claim>| it.pin.is_none() && it.entry() == Some(&entry.entry);
    let original = named.pin.as_ref().and_then(|_| cache.dra.claims_of(&pod.uid).find(is_original));
    Ok(Arc::clone(original.unwrap_or(named)))
}

/// The work on one batch, whose pods mostly have the same classes and selectors.
struct Pass<'a> {
    compiled: &'a mut FxHashMap<Vec<String>, Compiled>,
    batch: &'a Batch,
    gpu_classes: FxHashMap<&'a str, bool>,
    checked: FxHashMap<Vec<String>, Compiled>,
}

impl<'a> Pass<'a> {
    fn verdict(&mut self, case: &'a Case) -> Result<Verdict, String> {
        let mut gpu_requests = Vec::new();
        let mut has_compute_domain = false;
        for (reference, claim) in case.pod.claims.iter().zip(&case.claims) {
            for (position, request) in items(&claim.spec["devices"]["requests"]).iter().enumerate()
            {
                for alternative in items(&request["firstAvailable"]) {
                    if self.takes_gpus(alternative)? {
                        return Ok(Verdict::Uncountable("a request has firstAvailable".into()));
                    }
                }
                let Some(exactly) = request.get("exactly") else { continue };
                has_compute_domain |= exactly["deviceClassName"] == COMPUTE_DOMAIN_CLASS;
                if self.takes_gpus(exactly)? {
                    gpu_requests.push(GpuRequest { reference, claim, position, exactly });
                }
            }
        }

        let mut count: usize = 0;
        for GpuRequest { exactly, .. } in &gpu_requests {
            let Some(gpus) = exact_count(exactly) else {
                return Ok(Verdict::Uncountable("a request's mode is not ExactCount".into()));
            };
            count = count.saturating_add(gpus);
        }
        if gpu_requests.windows(2).any(|pair| !pair[0].selects_as(&pair[1])) {
            return Ok(Verdict::Uncountable("its requests ask for different kinds of GPU".into()));
        }
        let selectors = match &gpu_requests[..] {
            [] => return Ok(Verdict::NoGpus),
            _ if !case.pod.is_ours_to_pin() => Err("the pod was not gated".into()),
            [first, ..] => self.selectors_of(first),
        };
        let target = match &gpu_requests[..] {
            [only] => selectors.clone().and_then(|_| only.pin_target()),
            _ => Err("the pod has several requests for GPUs".into()),
        };
        let selectors = selectors.unwrap_or_default();
        Ok(Verdict::Gpus(GpuNeed { count, selectors, target, has_compute_domain }))
    }

    /// Whether a request takes whole GPUs from others. Fails while its class does not exist.
    fn takes_gpus(&mut self, request: &'a Value) -> Result<bool, String> {
        let class = text(&request["deviceClassName"]);
        let Some(sources) = self.batch.classes.get(class) else {
            return Err(format!("the pod waits for the DeviceClass {class}"));
        };
        if request["adminAccess"] == true {
            return Ok(false);
        }
        if let Some(&known) = self.gpu_classes.get(class) {
            return Ok(known);
        }
        // NVIDIA's own class, and a site's narrowing of it, count even while no node has such a GPU.
        let is_gpu_class =
            class == GPU_DRIVER || names_whole_gpus(sources) || self.matches_any_gpu(sources);
        self.gpu_classes.insert(class, is_gpu_class);
        Ok(is_gpu_class)
    }

    fn matches_any_gpu(&mut self, sources: &[String]) -> bool {
        let Ok(selectors) = self.compile(sources) else { return false };
        self.batch.nodes.iter().any(|node| !node.matching_gpus(&selectors).is_empty())
    }

    /// The selectors of the request's class and then its own, if they work on every node.
    fn selectors_of(&mut self, request: &GpuRequest) -> Compiled {
        let class = self.batch.classes.get(text(&request.exactly["deviceClassName"]));
        let mut sources = class.cloned().unwrap_or_default();
        sources.extend(selector_expressions(request.exactly));
        if let Some(known) = self.checked.get(&sources) {
            return known.clone();
        }
        let outcome = self.check_on_all_nodes(&sources);
        self.checked.insert(sources, outcome.clone());
        outcome
    }

    fn check_on_all_nodes(&mut self, sources: &[String]) -> Compiled {
        let failed = |error| format!("we cannot evaluate a selector: {error}");
        let selectors = self.compile(sources).map_err(failed)?;
        let start = Instant::now();
        for node in &self.batch.nodes {
            if node.select(&selectors).map_err(failed)?.has_other_devices {
                return Err("the request also admits devices that are not whole GPUs".into());
            }
            if start.elapsed() > SELECTOR_TIMEOUT {
                let error = format!("it takes over {} s", SELECTOR_TIMEOUT.as_secs());
                self.compiled.insert(sources.into(), Err(error.clone()));
                return Err(failed(error));
            }
        }
        Ok(selectors)
    }

    fn compile(&mut self, sources: &[String]) -> Compiled {
        let compile = || Selectors::compile(sources.into()).map(Arc::new);
        self.compiled.entry(sources.into()).or_insert_with(compile).clone()
    }
}

/// Whether a class's selectors name NVIDIA's driver, and its type for whole GPUs.
fn names_whole_gpus(sources: &[String]) -> bool {
    let text = sources.concat().replace('"', "'").replace(char::is_whitespace, "");
    text.contains(GPU_DRIVER) && text.contains("=='gpu'")
}

fn exact_count(request: &Value) -> Option<usize> {
    if request.get("allocationMode").is_some_and(|mode| mode != "ExactCount") {
        return None;
    }
    let count = request.get("count").map_or(Some(1), Value::as_u64)?;
    usize::try_from(count).ok().filter(|&count| count > 0)
}

impl GpuRequest<'_> {
    fn selects_as(&self, other: &Self) -> bool {
        ["deviceClassName", "selectors"]
            .iter()
            .all(|field| self.exactly[field] == other.exactly[field])
    }

    fn pin_target(&self) -> Result<PinTarget, String> {
        if !self.reference.is_from_template {
            return Err("the claim is not from a template, so other pods may share it".into());
        }
        let mut fields = self.exactly.as_object().into_iter().flatten();
        if let Some((field, _)) = fields.find(|(field, _)| !KNOWN_FIELDS.contains(&field.as_str()))
        {
            return Err(format!("the request has {field}"));
        }
        let devices = &self.claim.spec["devices"];
        let name = &devices["requests"][self.position]["name"];
        for constraint in items(&devices["constraints"]) {
            // A constraint that names no request holds for all.
            let requests = items(&constraint["requests"]);
            if requests.is_empty() || requests.contains(name) {
                return Err("the claim has a constraint on its GPUs".into());
            }
        }
        Ok(PinTarget { entry: self.reference.entry.clone(), request: self.position })
    }
}
