//! A document is refused exactly when it passes a limit, in JSON and in YAML alike.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;
use tightknit_topology::Error;
use tightknit_topology::shared::{FieldLimit, SizeLimits, document};

const MAX_ITEMS: usize = 4;
const ITEMS: FieldLimit =
    FieldLimit { path: "*items", max: MAX_ITEMS, entries: "items", fix: "drop some" };

fn any_value() -> impl Strategy<Value = Value> {
    let scalar = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        "[a-d]{0,4}".prop_map(Value::from),
    ];
    scalar.prop_recursive(4, 40, 5, |inner| {
        let list = prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from);
        prop_oneof![list, map_of(inner)]
    })
}

fn map_of(value: impl Strategy<Value = Value>) -> impl Strategy<Value = Value> {
    prop::collection::btree_map("items|a|b", value, 0..4).prop_map(Value::from_iter)
}

fn children(value: &Value) -> Vec<&Value> {
    match value {
        Value::Array(list) => list.iter().collect(),
        Value::Object(map) => map.values().collect(),
        _ => Vec::new(),
    }
}

fn value_count(value: &Value) -> usize {
    1 + children(value).into_iter().map(value_count).sum::<usize>()
}

/// The entries of all lists and maps under a key `items`.
fn item_count(value: &Value) -> usize {
    let own = value.get("items").map_or(0, |items| children(items).len());
    own + children(value).into_iter().map(item_count).sum::<usize>()
}

/// Reads the value as JSON and as YAML. It must come back whole, or be refused for a limit.
fn assert_read(value: &Value, limits: &SizeLimits, is_within: bool) {
    for text in [value.to_string(), serde_yaml::to_string(value).unwrap()] {
        match document::<Value>(text.as_bytes(), limits) {
            Ok(read) => assert!(is_within && read == *value, "{text}"),
            Err(error) => {
                let is_past_limit = matches!(error, Error::Invalid { .. });
                assert!(!is_within && is_past_limit, "{error}: {text}");
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn one_value_too_many_is_refused(value in map_of(any_value())) {
        let count = value_count(&value);
        assert_read(&value, &SizeLimits::values(count), true);
        assert_read(&value, &SizeLimits::values(count - 1), false);
    }

    #[test]
    fn the_entries_of_a_field_add_up_wherever_it_occurs(value in map_of(any_value())) {
        let limits = SizeLimits { values: usize::MAX, fields: &[ITEMS] };
        assert_read(&value, &limits, item_count(&value) <= MAX_ITEMS);
    }
}
