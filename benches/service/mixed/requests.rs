//! The queues, users and requests of the mixed cluster. A request follows from its number alone.

use fastrand::Rng;
use serde_json::{Value, json};

use super::nodes::{CPUS_PER_NODE, GPUS_PER_NODE, HOST_MEMORY_MIB_PER_NODE, MODELS, Node, POOLS};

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
/// The share of the jobs that ask for a slice of one GPU, in place of their shape.
const SLICED_SHARE: f64 = 1.0 / 3.0;
/// About the mean of a slice, in GPUs.
const MEAN_SLICE: f64 = 0.4;
/// A slice gets the cores and memory of up to this many GPUs, which may be more than its part.
const GPUS_FOR_A_SLICES_AMOUNTS: f64 = 0.6;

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
    let mean_size = FILLER_SIZES.iter().sum::<usize>() as f64 / FILLER_SIZES.len() as f64;
    let mean_gpus = SLICED_SHARE * MEAN_SLICE + (1.0 - SLICED_SHARE) * mean_size;
    (1.2 * (node_count * GPUS_PER_NODE) as f64 / mean_gpus) as usize
}

/// A job that does not wait. Users with low numbers ask more often, and so reach their limit.
pub fn filler(number: usize) -> String {
    let mut random = Rng::with_seed(number as u64);
    let mut request = of_user((random.f64().powi(2) * USERS as f64) as usize);
    if random.f64() < SLICED_SHARE {
        ask_for_slice(&mut request, &mut random);
    } else {
        ask_for_gpus(&mut request, FILLER_SIZES[number % FILLER_SIZES.len()], &mut random);
    }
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

    let mut random = Rng::with_seed(number as u64);
    let mut request = waiting_for_any_user(&mut random);
    request["require"] = json!({"model": model, "memory_mib": memory_mib});
    if random.f64() < SLICED_SHARE {
        ask_for_slice(&mut request, &mut random);
    } else {
        ask_for_gpus(&mut request, gpus, &mut random);
        request["containers"] = containers.into();
        request["require"]["links"] = links.into();
    }
    if let Some(pool) = pool {
        request["require"]["labels"] = json!({"pool": pool});
    }
    request.to_string()
}

/// A job that waits for all GPUs of one node.
pub fn pinned(node: Node) -> String {
    let mut random = Rng::with_seed(node.0 as u64);
    let mut request = waiting_for_any_user(&mut random);
    ask_for_gpus(&mut request, GPUS_PER_NODE, &mut random);
    request["node"] = node.name().into();
    request.to_string()
}

fn waiting_for_any_user(random: &mut Rng) -> Value {
    let mut request = of_user(random.usize(..USERS));
    request["wait"] = true.into();
    request
}

fn ask_for_gpus(request: &mut Value, gpus: usize, random: &mut Rng) {
    request["gpus"] = gpus.into();
    ask_for_amounts(request, gpus as f64, random);
}

/// Half the slices are given as a fraction, and half by their memory.
fn ask_for_slice(request: &mut Value, random: &mut Rng) {
    request["gpus"] = 1.into();
    if random.bool() {
        request["gpu_fraction"] = (f64::from(random.u16(50..=750)) / 1000.0).into();
    } else {
        request["gpu_memory_mib"] = random.u32(2000..=30_000).into();
    }
    ask_for_amounts(request, GPUS_FOR_A_SLICES_AMOUNTS, random);
}

/// Asks for between an eighth and all of some GPUs' part of a node's cores and memory.
fn ask_for_amounts(request: &mut Value, gpus: f64, random: &mut Rng) {
    let mut draw = |of_node: usize| {
        let most = (of_node as f64 * gpus) as usize / GPUS_PER_NODE;
        random.usize(most / 8..=most)
    };
    request["cpus"] = (draw(1000 * CPUS_PER_NODE) as f64 / 1000.0).into();
    request["host_memory_mib"] = draw(HOST_MEMORY_MIB_PER_NODE).into();
}

fn of_user(user: usize) -> Value {
    json!({"user": format!("u{user}"), "queue": format!("q{}", user % QUEUES)})
}
