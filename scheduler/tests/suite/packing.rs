//! Where slices, and requests with cores or memory, go among the nodes that hold them.

use tightknit_scheduler::cluster::{AllocationSpec, NodeName};

use crate::support::driver::*;
use crate::support::*;

fn on(node: &str, spec: AllocationSpec) -> AllocationSpec {
    AllocationSpec { node: NodeName::new(node).ok(), ..spec }
}

#[test]
fn a_fraction_fills_a_sliced_gpu_before_it_opens_one() {
    let mut driver = Driver::with("a b", &pairs_on_two_sockets());
    let sliced = driver.put("first", on("b", fraction(500)));
    assert_eq!(driver.put("second", fraction(250)), sliced);
    assert_ne!(driver.put("third", fraction(300)), sliced);
    assert_eq!(driver.put("fourth", fraction(250)), sliced);
}

#[test]
fn a_fraction_opens_the_gpu_whose_pair_is_broken_already() {
    let mut driver = Driver::with("a b c", &pairs_on_two_sockets());
    driver.put("pair", on("a", AllocationSpec::new(2)));
    assert_eq!(driver.put("single", on("c", AllocationSpec::new(1))), "c:0");
    assert_eq!(driver.put("slice", fraction(500)), "c:1");
}

#[test]
fn a_job_without_a_gpu_leaves_the_cores_that_free_gpus_will_need() {
    let mut driver = Driver::with("a b", &tree(4, &[]));
    driver.equip("a b", amounts(32, 0));
    driver.put("full", on("b", AllocationSpec::new(4)));
    assert_eq!(driver.put("first", with_cores(0, 24)), "b:");
    assert_eq!(driver.put("second", with_cores(0, 24)), "a:");
}

#[test]
fn the_remainder_that_is_kept_is_the_one_that_requests_have_asked_for() {
    for (usual, expected) in [(400, "b:0"), (700, "a:0")] {
        let mut driver = Driver::with("a b", &tree(1, &[]));
        for number in 0..20 {
            driver.put(&number.to_string(), fraction(usual));
            driver.release(&number.to_string());
        }
        driver.put("leaves-450", on("a", fraction(550)));
        driver.put("leaves-750", on("b", fraction(250)));
        driver.restart(1);
        assert_eq!(driver.put("small", fraction(100)), expected);
    }
}

#[test]
fn a_model_that_requests_ask_for_is_kept_from_those_that_would_take_any() {
    for (wanted, other) in [("H100", "b:0"), ("T4|L4", "a:0")] {
        let mut driver = Driver::default();
        driver.register("a", of_model(&tree(1, &[]), "H100")).unwrap();
        driver.register("b", of_model(&tree(1, &[]), "L4")).unwrap();
        driver.equip("a b", amounts(8, 0));
        let needs = conditions(|needs| needs.model = Some(wanted.into()));
        driver.put("picky", AllocationSpec { needs, ..with_cores(1, 4) });
        driver.release("picky");
        assert_eq!(driver.put("any", with_cores(1, 4)), other);
    }
}
