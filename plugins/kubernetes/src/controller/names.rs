//! The names of our labels, annotations, scheduling gates and objects.

/// Every label and annotation of ours starts with this.
pub const PREFIX: &str = "tightknit/";

// Labels that users set.
pub const GANG: &str = "tightknit/gang";
pub const GANG_SIZE: &str = "tightknit/gang-size";

// Annotations that users set.
pub const REQUIRE: &str = "tightknit/require";
pub const PREFER: &str = "tightknit/prefer";
pub const QUEUE: &str = "tightknit/queue";
pub const SPAN_ZONES: &str = "tightknit/span-zones";
pub const MAX_RUN_SECONDS: &str = "tightknit/max-run-seconds";

// Annotations that we set.
/// The id of the pod's allocation.
pub const ALLOCATION: &str = "tightknit/allocation";
/// The name of the Secret that a gang's pod reads its variables from.
pub const ENVIRONMENT: &str = "tightknit/environment";
/// The GPUs that the kubelet gave the pod.
pub const GPUS: &str = "tightknit/gpus";
/// The cost of those GPUs.
pub const COST: &str = "tightknit/cost";
/// A timestamp, which is changed to make kube-scheduler try the pod again.
pub const RETRY: &str = "tightknit/retry";

// Annotations of claims.
/// Kubernetes' own: the entry of a pod's `resourceClaims` that a claim was made for.
pub const POD_CLAIM_NAME: &str = "resource.kubernetes.io/pod-claim-name";
/// The name of the claim that a copy was made from.
pub const ORIGINAL_CLAIM: &str = "tightknit/original";
/// The node of a copy's GPUs.
pub const PINNED_NODE: &str = "tightknit/node";
/// The UUIDs of a copy's GPUs, comma-separated.
pub const PINNED_UUIDS: &str = "tightknit/uuids";

/// The name of every copy of a claim starts with this.
pub const COPY_PREFIX: &str = "tightknit-";
/// The label by which a gang's headless Service finds the gang's first pod.
pub const LEADER: &str = "tightknit/leader";
/// The scheduling gate that holds a gang's pods until the gang is granted.
pub const GATE: &str = "tightknit/gang";
/// The scheduling gate that holds a single pod in a queue until the pod is granted.
pub const QUEUE_GATE: &str = "tightknit/queue";
/// The scheduling gate that holds a pod with claims until its GPUs are chosen.
pub const CLAIM_GATE: &str = "tightknit/claims";
/// The name of every Secret and Service that we create starts with this.
pub const OBJECT_PREFIX: &str = "tightknit-gang-";
/// The reason of the condition `DisruptionTarget` on a pod that we delete.
pub const GANG_ENDED: &str = "TerminationByTightknit";
