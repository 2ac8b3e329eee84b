//! Our labels, annotations and gate.

/// Labels that users set.
pub const GANG: &str = "tightknit/gang";
pub const GANG_SIZE: &str = "tightknit/gang-size";

/// Annotations that users set.
pub const REQUIRE: &str = "tightknit/require";
pub const PREFER: &str = "tightknit/prefer";
pub const QUEUE: &str = "tightknit/queue";
pub const MAX_RUN_SECONDS: &str = "tightknit/max-run-seconds";

/// Annotations that we set.
pub const ALLOCATION: &str = "tightknit/allocation";
pub const ENVIRONMENT: &str = "tightknit/environment";
pub const GPUS: &str = "tightknit/gpus";
pub const COST: &str = "tightknit/cost";
pub const RETRY: &str = "tightknit/retry";

/// The label by which a gang's Service finds its first pod.
pub const LEADER: &str = "tightknit/leader";
pub const GATE: &str = "tightknit/gang";
/// We create no Secret or Service under another name.
pub const OBJECT_PREFIX: &str = "tightknit-gang-";
