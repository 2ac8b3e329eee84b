//! The rendezvous, on a fake clock.

use std::collections::HashMap;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tightknit_client::{JoinReply, JoinRequest, Offer};
use tightknit_collectives::{JoinRefusal, Rendezvous};

const SIZE: usize = 3;

fn host() -> Rendezvous {
    Rendezvous::new(SIZE, "secret".into(), None)
}

fn request(rank: usize, attempt: &str) -> JoinRequest {
    let mut request = JoinRequest::default();
    request.secret = "secret".into();
    request.rank = rank;
    request.size = SIZE;
    request.attempt = attempt.into();
    request.offer = Offer::from([("id".into(), format!("{rank}{attempt}"))]);
    request
}

fn ask(host: &mut Rendezvous, rank: usize, attempt: &str, second: u64) -> JoinReply {
    host.handle_join(request(rank, attempt), Duration::from_secs(second)).unwrap()
}

#[test]
fn every_member_gets_rank_0s_offer_and_nobody_gets_it_early() {
    let mut host = host();
    assert_eq!(ask(&mut host, 2, "a", 0).missing, [0, 1]);
    assert!(ask(&mut host, 0, "a", 0).offer.is_empty());
    ask(&mut host, 1, "a", 0);
    assert_eq!(ask(&mut host, 0, "a", 0).missing, [2]);
    for rank in [2, 0, 1] {
        let reply = ask(&mut host, rank, "a", 1);
        assert_eq!((reply.generation, reply.offer["id"].as_str()), (Some(1), "0a"));
    }
    let mut restarted = Rendezvous::new(SIZE, "secret".into(), host.latest().cloned());
    assert_eq!(ask(&mut restarted, 1, "a", 0).generation, Some(1));
    assert!(ask(&mut restarted, 1, "b", 0).offer.is_empty());
}

#[test]
fn a_rank_that_died_while_waiting_is_replaced_and_never_a_member() {
    let mut host = host();
    ask(&mut host, 0, "dead", 0);
    for second in 0..3 {
        assert_eq!([1, 2].map(|rank| ask(&mut host, rank, "a", second).generation), [None; 2]);
    }
    let early = host.handle_join(request(0, "heir"), Duration::from_secs(2));
    assert!(matches!(early, Err(JoinRefusal::DuplicateRank { rank: 0, .. })));
    ask(&mut host, 0, "heir", 3);
    ask(&mut host, 1, "a", 3);
    assert_eq!(ask(&mut host, 2, "a", 3).offer["id"], "0heir");
}

#[test]
fn a_duplicate_stays_refused_once_its_rival_is_a_member() {
    let mut host = host();
    ask(&mut host, 0, "a", 0);
    assert!(host.handle_join(request(0, "twin"), Duration::ZERO).is_err());
    assert_eq!([1, 2, 0, 1].map(|rank| ask(&mut host, rank, "a", 0).generation)[3], Some(1));
    assert!(host.handle_join(request(0, "twin"), Duration::from_secs(9)).is_err());
}

#[test]
fn a_rank_that_gave_up_is_not_blamed_and_yields_at_once() {
    let mut host = host();
    let mut last = request(0, "a");
    last.last = true;
    host.handle_join(last, Duration::ZERO).unwrap();
    assert_eq!(ask(&mut host, 1, "a", 0).missing, [2]);
    assert_eq!(ask(&mut host, 0, "b", 0).missing, [2]);
}

#[test]
fn strangers_and_misfits_are_refused() {
    type Change = fn(&mut JoinRequest);
    let cases: [(Change, &str); 4] = [
        (|request| request.secret.clear(), "wrong_secret"),
        (|request| request.size += 1, "wrong_size"),
        (|request| request.rank = SIZE, "wrong_size"),
        (|request| request.attempt = "x".repeat(65), "too_large"),
    ];
    for (change, code) in cases {
        let mut request = request(0, "a");
        change(&mut request);
        assert_eq!(host().handle_join(request, Duration::ZERO).err().unwrap().code(), code);
    }
}

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(7450), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_generation_has_one_process_a_rank_and_one_offer(
        steps in prop::collection::vec((0..SIZE, 0u8..8, 0u64..1500), 0..300),
    ) {
        let mut host = host();
        let mut now = Duration::ZERO;
        let mut attempts = [0; SIZE];
        let mut members = HashMap::new();
        let mut offers = HashMap::new();
        let mut latest = 0;
        for (rank, dice, millis) in steps {
            now += Duration::from_millis(millis);
            let is_restarted = dice == 0;
            if is_restarted {
                attempts[rank] += 1;
            }
            let join = request(rank, &attempts[rank].to_string());
            let Ok(reply) = host.handle_join(join, now) else { continue };
            let Some(generation) = reply.generation else {
                prop_assert!(reply.offer.is_empty());
                prop_assert!(!reply.missing.is_empty() && !reply.missing.contains(&rank));
                continue;
            };
            prop_assert!(generation == latest || generation == latest + 1);
            latest = generation;
            let member = members.entry((generation, rank)).or_insert(attempts[rank]);
            prop_assert_eq!(*member, attempts[rank]);
            let offer = offers.entry(generation).or_insert(reply.offer.clone());
            prop_assert_eq!(&*offer, &reply.offer);
            prop_assert!(rank != 0 || reply.offer == request(0, &attempts[0].to_string()).offer);
        }
    }
}
