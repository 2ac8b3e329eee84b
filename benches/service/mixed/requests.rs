//! The queues, users and requests of the mixed cluster. A request follows from its number alone.

use serde_json::{Value, json};

use super::nodes::{GPUS_PER_NODE, MODELS, Node, POOLS};

pub const SUBMIT: &str = "POST /v1/allocations";
pub const KINDS: usize = SHAPES.len() * (MODELS.len() + 1) * (POOLS.len() + 1) * MEMORY_MIB.len();
const USERS: usize = 1000;
const QUEUES: usize = 8;

/// The GPUs in each container, the containers, and the condition on links.
const SHAPES: [(usize, usize, Option<&str>); 10] = [
    (1, 1, None),
    (2, 1, None),
    (2, 1, Some("socket")),
    (3, 1, None),
    (4, 1, None),
    (4, 1, Some("socket")),
    (6, 1, None),
    (8, 1, None),
    (4, 2, None),
    (8, 2, None),
];
const MAX_SHAPE_GPUS: usize = 16;
const MEMORY_MIB: [Option<u32>; 5] = [None, Some(8000), Some(16_000), Some(24_000), Some(32_000)];
/// The jobs that fill the cluster take these numbers of GPUs in turn.
const FILLER_SIZES: [usize; 5] = [1, 2, 4, 1, 4];

/// Queues with equal guarantees and preemption. A user may hold twice the mean of all users.
pub fn queues(node_count: usize) -> String {
    let user_limit = (2 * node_count * GPUS_PER_NODE / USERS).max(MAX_SHAPE_GPUS);
    let share = 100 / QUEUES;
    let mut file = String::from("queues:\n");
    for queue in 0..QUEUES {
        file += &format!("- {{name: q{queue}, guaranteed: {share}%, user_limit: {user_limit}}}\n");
    }
    file
}

/// How many fillers ask for 1.2 times the cluster's GPUs. Users' limits refuse most of the excess.
pub fn filler_count(node_count: usize) -> usize {
    let gpus = node_count * GPUS_PER_NODE * 6 / 5;
    gpus * FILLER_SIZES.len() / FILLER_SIZES.iter().sum::<usize>()
}

/// A job that does not wait. Users with low numbers ask more often, and so reach their limit.
pub fn filler(number: usize) -> String {
    let skewed = fastrand::Rng::with_seed(number as u64).f64().powi(2);
    let mut request = of_user((skewed * USERS as f64) as usize);
    request["gpus"] = FILLER_SIZES[number % FILLER_SIZES.len()].into();
    request.to_string()
}

/// A job that waits, of the kind `number % KINDS`.
pub fn waiting(number: usize) -> String {
    // The number's digits, in a mixed radix, choose the parts of the kind.
    let mut rest = number;
    let mut choose = |choices: usize| {
        let choice = rest % choices;
        rest /= choices;
        choice
    };
    let (gpus, containers, links) = SHAPES[choose(SHAPES.len())];
    let model = MODELS.get(choose(MODELS.len() + 1)).map(|model| model.name);
    let pool = POOLS.get(choose(POOLS.len() + 1));
    let memory_mib = MEMORY_MIB[choose(MEMORY_MIB.len())];

    let mut request = waiting_for_any_user(number, gpus);
    request["containers"] = containers.into();
    request["require"] = json!({"links": links, "model": model, "memory_mib": memory_mib});
    if let Some(pool) = pool {
        request["require"]["labels"] = json!({"pool": pool});
    }
    request.to_string()
}

/// A job that waits for all GPUs of one node.
pub fn pinned(node: Node) -> String {
    let mut request = waiting_for_any_user(node.0, GPUS_PER_NODE);
    request["node"] = node.name().into();
    request.to_string()
}

fn waiting_for_any_user(seed: usize, gpus: usize) -> Value {
    let mut request = of_user(fastrand::Rng::with_seed(seed as u64).usize(..USERS));
    request["gpus"] = gpus.into();
    request["wait"] = true.into();
    request
}

fn of_user(user: usize) -> Value {
    json!({"user": format!("u{user}"), "queue": format!("q{}", user % QUEUES)})
}
