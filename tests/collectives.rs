//! Every operation on host memory, over shared memory and TCP.

mod support;

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use support::ranks::*;
use support::*;
use tightknit_agent::{SweepReport, verify_all_operations};
use tightknit_collectives::{BatchPlan, Clique, Error, ReduceOp, Route, Transport, bf16, f16};

fn sweep_every_size(transport: Transport) {
    for size in 1..=8 {
        let meeting = Meeting::new(size, transport);
        let reports = meeting.run(|mut clique| verify_all_operations(&mut clique).unwrap());
        for SweepReport { cases, wrong_cases: wrong } in reports {
            assert!(cases > 900 && wrong.is_empty(), "{size} ranks: {wrong:#?}");
        }
    }
}

#[test]
fn every_operation_is_right_over_shared_memory() {
    sweep_every_size(Transport::Shm);
}

#[test]
fn every_operation_is_right_over_tcp() {
    sweep_every_size(Transport::Tcp);
}

#[test]
fn blocks_land_where_the_manual_says() {
    let results = Meeting::new(3, Transport::Shm).run(|mut clique| {
        let own = [1, 2, 3].map(|value| 10 * clique.rank() as i32 + value);
        let mut swapped = own;
        let mut summed = [0];
        let mut dealt = [0];
        let mut gathered = [0; 3];
        clique.all_to_all(&mut swapped).unwrap();
        clique.reduce_scatter_into(&own, &mut summed, ReduceOp::Sum).unwrap();
        clique.scatter_into(&own, &mut dealt, 2).unwrap();
        clique.allgather_into(&own[..1], &mut gathered).unwrap();
        (swapped, summed, dealt, gathered)
    });
    assert_eq!(results[1], ([2, 12, 22], [36], [22], [1, 11, 21]));
}

/// The bits of the results of every operator, on `len` random bit patterns of each float type.
fn allreduce_random_bits(clique: &mut Clique, len: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(clique.rank() as u64);
    let mut bits = Vec::new();
    for &op in ReduceOp::ALL {
        let mut wide = Vec::from_iter((0..len).map(|_| f32::from_bits(rng.u32(..))));
        let mut narrow = Vec::from_iter((0..len).map(|_| f16::from_bits(rng.u16(..))));
        clique.allreduce(&mut wide, op).unwrap();
        clique.allreduce(&mut narrow, op).unwrap();
        bits.extend(wide.into_iter().map(f32::to_bits));
        bits.extend(narrow.into_iter().map(|value| u32::from(value.to_bits())));
    }
    bits
}

#[test]
fn all_ranks_get_the_same_bits_from_any_values() {
    for transport in ON_HOST {
        for (size, len) in [(2, 600_001), (7, 999), (7, 70_001)] {
            let meeting = Meeting::new(size, transport);
            let results = meeting.run(|mut clique| allreduce_random_bits(&mut clique, len));
            assert!(
                results.iter().all(|bits| *bits == results[0]),
                "{size} ranks over {transport}"
            );
        }
    }
}

#[test]
fn a_bad_argument_says_why_and_the_clique_goes_on() {
    Meeting::new(2, Transport::Shm).run(|mut clique| {
        let rank = clique.rank();
        let context = clique.context("c");
        let refusals = [
            (clique.broadcast(&mut [0u8], 2), "the root is 2; it must be a rank from 0 to 1"),
            (clique.allgather(&mut [0u8; 3]), "3 values do not make 2 equal blocks"),
            (
                clique.allgather_into(&[0u8; 2], &mut [0u8; 3]),
                "the output has 3 values; it needs 2 for each of 2 ranks",
            ),
            (clique.all_to_all_into(&[0u8; 3], &mut [0u8; 3]), "the input has 3 values"),
            (
                clique.allreduce_into(&[0u8], &mut [0i32], ReduceOp::Sum),
                "the input is u8 and the output i32",
            ),
            (clique.send(&[0u8], rank), "a rank reaches itself only"),
            (clique.receive(&mut [0u8], 9), "the other rank is 9"),
            (context.barrier("", true).map(drop), "1 to 256 bytes"),
            (
                context.broadcast::<u8>("b", None, rank, Route::Tree).map(drop),
                "must give the object",
            ),
            (
                context
                    .batch_allreduce::<u8>("b", BatchPlan::new(0, 1, 1, ReduceOp::Sum))
                    .map(drop),
                "1 to 65536 sources",
            ),
            (
                clique.commands::<u8>().and_then(|_held| clique.commands::<u8>()).map(drop),
                "has that name in use",
            ),
        ];
        for (refusal, cause) in refusals {
            assert!(
                matches!(&refusal, Err(Error::Argument(message)) if message.contains(cause)),
                "{refusal:?}"
            );
        }
        assert_eq!(context.allgather("fine", &[rank]), Ok(vec![vec![0], vec![1]]));
    });
}

#[test]
fn keyed_operations_run_at_once_and_in_any_order() {
    for transport in ON_HOST {
        Meeting::new(3, transport).run(|clique| {
            let rank = clique.rank();
            on_threads(0..4, |thread| {
                let context = clique.context(&format!("context {}", thread / 2));
                let name = format!("name {}", thread % 2);
                for round in 0..20 {
                    let all = context.allgather(&name, &[(thread, round, rank)]).unwrap();
                    assert_eq!(all, [0, 1, 2].map(|rank| [(thread, round, rank)]));
                }
            });
            let context = clique.context("early");
            if rank == 0 {
                for name in ["a", "b"] {
                    context.send_broadcast(name, name, Route::Tree).unwrap();
                }
            } else {
                for name in ["b", "a"] {
                    assert_eq!(
                        context.broadcast::<String>(name, None, 0, Route::Tree).unwrap(),
                        name
                    );
                }
            }
        });
    }
}

#[test]
fn early_messages_hold_their_sender_back_but_block_no_other_operation() {
    const MEBIBYTES: usize = 24;
    for transport in ON_HOST {
        let sent = AtomicUsize::new(0);
        Meeting::new(2, transport).run(|clique| {
            let context = clique.context("c");
            let object = |number: usize| ByteBuf::from(vec![number as u8; 1 << 20]);
            on_threads(0..2, |thread| match (clique.rank(), thread) {
                (0, 0) => {
                    for number in 0..MEBIBYTES {
                        context.send_broadcast("flood", &object(number), Route::Chain).unwrap();
                        sent.fetch_add(1, SeqCst);
                    }
                }
                (_, 0) => {}
                (rank, _) => {
                    eventually(|| sent.load(SeqCst) >= 3);
                    std::thread::sleep(Duration::from_millis(100));
                    assert_eq!(
                        context.allgather("meanwhile", &[object(rank)]).unwrap(),
                        [[object(0)], [object(1)]]
                    );
                    if rank == 1 {
                        assert!(sent.load(SeqCst) <= 4, "at most 4 MiB may wait");
                        for number in 0..MEBIBYTES {
                            assert!(
                                context.broadcast("flood", None, 0, Route::Chain)
                                    == Ok(object(number))
                            );
                        }
                    }
                }
            });
        });
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Command {
    Train { epoch: u32 },
    Stop,
}

#[test]
fn commands_arrive_in_order_once_each_even_after_the_root_has_left() {
    let script = || (0..20_000).map(|epoch| Command::Train { epoch }).chain([Command::Stop]);
    for transport in ON_HOST {
        Meeting::new(3, transport).run(|clique| {
            let mut commands = clique.commands::<Command>().unwrap();
            if clique.rank() > 0 {
                assert_eq!(commands.poll(Duration::from_millis(1)), Ok(None));
            }
            clique.context("c").barrier("start", true).unwrap();
            if clique.rank() == 0 {
                for command in script() {
                    commands.send(&command).unwrap();
                }
                return;
            }
            for command in script() {
                assert_eq!(commands.receive(), Ok(command));
            }
            // Rank 2 may have ended the clique by asking first, with the same finding.
            assert_eq!(
                commands.receive().unwrap_err().to_string(),
                "rank 0 exited or left the clique"
            );
        });
    }
}

#[test]
fn a_batch_pushes_back_and_averages_every_message() {
    let results = Meeting::new(3, Transport::Shm).run(|clique| {
        let plan = BatchPlan::new(5, 2, 1 << 18, ReduceOp::Average);
        let (batch, sources) = clique.context("c").batch_allreduce::<f32>("b", plan).unwrap();
        let refusals = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            for mut source in sources {
                let message = vec![source.number() as f32; plan.len];
                let refusals = &refusals;
                scope.spawn(move || {
                    for _ in 0..10 * source.number() {
                        while !source.try_send(&message).unwrap() {
                            refusals.fetch_add(1, SeqCst);
                        }
                    }
                    source.finish();
                });
            }
        });
        (batch.results().unwrap(), refusals.into_inner())
    });
    assert!(results.iter().any(|(_, refusals)| *refusals > 0));
    let targets = Vec::from_iter(results.into_iter().map(|(targets, _)| targets));
    assert!(targets == [vec![(0, vec![3.0; 1 << 18])], vec![(1, vec![3.0; 1 << 18])], vec![]]);
}

#[test]
fn a_batch_outlasts_the_timeout_while_a_source_sends_and_loses_no_small_addend() {
    let results = Meeting::new(3, Transport::Shm).run(|mut clique| {
        clique.set_timeout(Duration::from_secs(2));
        let plan = BatchPlan::new(2, 1, 1, ReduceOp::Sum);
        let (batch, sources) = clique.context("c").batch_allreduce::<bf16>("b", plan).unwrap();
        for mut source in sources {
            for _ in 0..512 {
                source.send(&[bf16::ONE]).unwrap();
                std::thread::sleep(Duration::from_millis(7) * source.number() as u32);
            }
            source.finish();
        }
        batch.results().unwrap()
    });
    assert_eq!(results[0], [(0, vec![bf16::from_f32(1024.0)])]);
}

#[test]
fn a_send_receive_does_not_wait_for_one_partner_to_serve_the_other() {
    for transport in ON_HOST {
        let results = Meeting::new(3, transport).run(|mut clique| {
            let rank = clique.rank();
            let mut data = vec![0u8; 9 << 20];
            if rank == 0 {
                clique.send_receive(&vec![7u8; data.len()], 1, &mut data, 2)?;
            } else {
                clique.receive(&mut data, rank - 1)?;
                clique.send(&data, (rank + 1) % 3)?;
            }
            Ok::<_, Error>(data.iter().all(|&byte| byte == 7))
        });
        assert_eq!(results, vec![Ok(true); 3]);
    }
}

#[test]
fn bench_covers_every_operation_and_its_memory_does_not_grow_with_the_message() {
    let tensors = "allreduce reduce broadcast allgather gather scatter reduce-scatter \
                   all-to-all send-receive";
    let others = "barrier gather-objects allgather-objects chain-broadcast tree-broadcast \
                  batch-allreduce memcpy";
    for (operation, transport) in
        tensors.split(' ').chain(others.split(' ')).zip(ON_HOST.into_iter().cycle())
    {
        let largest = if tensors.split(' ').any(|name| name == operation) { "12M" } else { "64K" };
        let arguments = format!(
            "bench {operation} --ranks 3 --transport {transport} --bytes 8,{largest} \
             --iterations 2 --format json"
        );
        let report = run(&mut tightknit(&arguments), "").json();
        let [small, large] = &report["results"].as_array().unwrap()[..] else { panic!("{report}") };
        assert!(
            small["bytes"] == 8 && small["verified"] == true && large["verified"] == true,
            "{report}"
        );
        assert!(
            large["median_us"].as_f64() > Some(0.0) && report["transport"] == transport.to_string(),
            "{report}"
        );
        assert!(large["extra_memory_bytes"].as_u64().unwrap() < 3 << 20, "{report}");
        let factor =
            large["busbw_gb_per_s"].as_f64().unwrap() / large["algbw_gb_per_s"].as_f64().unwrap();
        let thirds = [("allreduce", 4.0), ("allgather", 2.0), ("broadcast", 3.0)]
            .into_iter()
            .find(|(name, _)| *name == operation);
        assert!(thirds.is_none_or(|(_, thirds)| (3.0 * factor - thirds).abs() < 1e-6), "{report}");
    }
}

#[test]
fn bench_appends_to_its_own_csv_and_to_no_other_file() {
    let folder = tempfile::TempDir::new().unwrap();
    let file = folder.path().join("results.csv");
    let arguments = "bench batch-allreduce --sources 5 --targets 3 --iterations 7 --warm-up 2 \
                     --bytes 40 --csv";
    let bench = || run(tightknit(arguments).arg(&file), "");
    bench().succeeded();
    let first = std::fs::read_to_string(&file).unwrap();
    // As a spreadsheet may save it.
    std::fs::write(
        &file,
        format!("\u{FEFF}{}", first.trim_end().replace(',', ";").replace('\n', "\r\n")),
    )
    .unwrap();
    bench().succeeded();
    let text = std::fs::read_to_string(&file).unwrap();
    let rows = Vec::from_iter(text.lines().skip(1));
    assert!(
        rows.len() == 2
            && rows
                .iter()
                .all(|row| row.starts_with("batch-allreduce;2;shm;i32;sum;false;5;3;40;7;2;")
                    && row.ends_with(";true")),
        "{text}"
    );

    std::fs::write(&file, "name,age\n").unwrap();
    bench().failed(2, "name a new file");
    assert_eq!(std::fs::read_to_string(&file).unwrap(), "name,age\n");
    for (arguments, cause) in [
        ("--bytes 1T", "up to 16G"),
        ("--ranks 0", "1..=128"),
        ("--sources 2", "does not apply"),
        ("--ranks 128 --bytes 16G", "MiB are free"),
    ] {
        run(&mut tightknit(&format!("bench allreduce {arguments}")), "").failed(2, cause);
    }
}
