//! Samples and random edits for the tests of the readers.

#![allow(dead_code, reason = "each test file uses a part")]

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7450), failure_persistence: None, ..Config::default() }
}

/// One of the fuzzer's seeds, which are small samples of each format.
pub fn sample(name: &str) -> String {
    std::fs::read_to_string(format!("{}/../fuzz/seeds/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Where to cut, how much, and what to put there.
pub type Edits = Vec<(Index, usize, String)>;

pub fn edits() -> impl Strategy<Value = Edits> {
    prop::collection::vec(
        (any::<Index>(), 0usize..6, "[ -~\t\né\u{FFFD}]{0,4}|GPU[0-3]|NV|X|[0-9]{1,10}"),
        1..30,
    )
}

/// Makes the edits one by one, and keeps those after which `accepts` still holds.
pub fn damage(text: &str, edits: &Edits, accepts: impl Fn(&[u8]) -> bool) {
    let mut input = text.as_bytes().to_vec();
    for (place, removed, inserted) in edits {
        let mut edited = input.clone();
        let start = place.index(input.len() + 1);
        edited.splice(start..(start + removed).min(input.len()), inserted.bytes());
        if accepts(&edited) {
            input = edited;
        }
    }
}
