//! The three ways to form a clique, and all who are turned away.

mod support;

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use support::ranks::*;
use support::*;
use tightknit_agent::verify_all_operations;
use tightknit_client::{Allocation, env};
use tightknit_collectives::{Clique, Error, JoinOptions, ReduceOp, Transport};
use tightknit_topology::Topology;

fn rank_process(grant: &Allocation, local_index: usize, extra: &[(&str, &str)]) -> Process {
    let mut command = tightknit("rank");
    command.envs(&grant.containers[0].env).env(env::LOCAL_RANK, local_index.to_string());
    Process::start(command.env(env::TRANSPORT, "shm").envs(extra.iter().copied()), "")
}

fn refusal(joined: Result<Clique, Error>) -> String {
    match joined.unwrap_err() {
        Error::Refused { code, .. } => code,
        other => panic!("{other}"),
    }
}

fn sum_of_ranks(clique: &mut Clique) -> i32 {
    let mut sum = [clique.rank() as i32];
    clique.allreduce(&mut sum, ReduceOp::Sum).unwrap();
    sum[0]
}

#[test]
fn ranks_wait_for_the_service_and_generations_rise_across_its_restart() {
    let mut service = Service::with_node();
    let grant = service.allocate(3);
    for generation in [1, 2] {
        service.stop(Signal::SIGKILL);
        let ranks = [2, 1, 0].map(|index| (index, rank_process(&grant, index, &[])));
        thread::sleep(Duration::from_millis(200));
        service.start("");
        for (index, process) in ranks {
            let report = process.finish().json();
            assert_eq!(
                [&report["rank"], &report["size"], &report["generation"]],
                [index, 3, generation]
            );
            assert_eq!(report["verified"], true);
        }
    }
}

#[test]
fn a_join_that_cannot_succeed_says_why() {
    let mut service = Service::with_node();
    let grant = service.allocate(4);
    let short = ("TIGHTKNIT_TIMEOUT_SECONDS", "2");
    let present = rank_process(&grant, 0, &[]);
    let last = rank_process(&grant, 2, &[short]);
    last.finish().failed(1, "rank 1, rank 3 did not join");
    rank_process(&grant, 0, &[]).finish().failed(1, "another process is joining as rank 0");
    rank_process(&grant, 1, &[(env::CLIQUE_SECRET, "guess")])
        .finish()
        .failed(1, "the secret is not this clique's");
    rank_process(&grant, 1, &[(env::CLIQUE_SIZE, "5")]).finish().failed(1, "whose size is 4");
    rank_process(&grant, 4, &[])
        .finish()
        .failed(2, "LOCAL_RANK is \"4\"; it must be a number from 0 to 3");
    service.client().release(&grant.id).unwrap();
    present.finish().failed(1, "so nothing may start on it");
    service.stop(Signal::SIGKILL);
    rank_process(&grant, 0, &[short])
        .finish()
        .failed(1, &format!("no answer from http://{}", service.address));
}

#[test]
fn a_grants_ranks_follow_the_cheapest_ring_also_after_a_restart() {
    let mut service = Service::stopped();
    service.start("");
    let mesh = Topology::simulated_mesh();
    service.client().register_node("a", &mesh).unwrap();
    let grant = service.allocate(8);
    let ranks = Vec::from_iter((0..8).map(|index| rank_process(&grant, index, &[])));
    let mut ring = [0; 8];
    for (gpu, process) in ranks.into_iter().enumerate() {
        ring[process.finish().json()["rank"].as_u64().unwrap() as usize] = gpu;
    }
    // The mesh has one ring of double links, and the order of the indices is not it.
    let nvlinks = |ring: [usize; 8]| {
        (0..8)
            .map(|at| mesh.link(ring[at], ring[(at + 1) % 8]).unwrap().kind().nvlinks())
            .sum::<u8>()
    };
    assert!(nvlinks(ring) > nvlinks([0, 1, 2, 3, 4, 5, 6, 7]) && nvlinks(ring) >= 12, "{ring:?}");
    service.stop(Signal::SIGKILL);
    service.start("");
    assert_eq!(service.client().allocation(&grant.id).unwrap(), grant);
}

/// Joins with `options(secret, rank, size)`. Wrong joins are refused, a member stalls and is
/// replaced, and the stalled member is then refused too.
fn lives_through_generations(options: impl Fn(&str, usize, usize) -> JoinOptions + Sync) {
    let join =
        |secret, rank, size| Clique::join(&options(secret, rank, size).with_timeout(DEADLINE));
    // Rank 0 comes last, so the others must keep trying.
    let mut first = on_threads(0..3, |rank| {
        thread::sleep(Duration::from_millis(if rank == 0 { 200 } else { 0 }));
        join("secret", rank, 3).unwrap()
    });
    assert_eq!(refusal(join("guess", 1, 3)), "wrong_secret");
    assert_eq!(refusal(join("secret", 1, 4)), "wrong_size");

    let stalled = first.pop().unwrap();
    let survivors = std::sync::Mutex::new(first);
    let second = on_threads(0..3, |rank| {
        let mut clique = match rank {
            2 => join("secret", 2, 3).unwrap(),
            _ => {
                let mut clique = survivors.lock().unwrap().pop().unwrap();
                clique.set_timeout(Duration::from_millis(300));
                assert_eq!(
                    clique.allreduce(&mut [0], ReduceOp::Sum).unwrap_err().culprit(),
                    Some(2)
                );
                clique.rejoin().unwrap()
            }
        };
        assert_eq!((clique.generation(), sum_of_ranks(&mut clique)), (2, 3));
        clique
    });
    assert_eq!(refusal(stalled.rejoin()), "stale_generation");
    drop(second);
}

#[test]
fn rank_0_hosts_a_clique_through_its_generations() {
    let address = Service::stopped().address;
    lives_through_generations(|secret, rank, size| {
        JoinOptions::at_root(&address, secret, rank, size).unwrap()
    });
}

#[test]
fn a_service_hosts_a_named_clique_through_its_generations_and_a_restart() {
    let mut service = Service::with_node();
    let url = format!("http://{}", service.address);
    let options = |secret: &str, rank, size| {
        JoinOptions::on_service(&url, "my-job", secret, rank, size).unwrap()
    };
    lives_through_generations(options);
    service.stop(Signal::SIGKILL);
    service.start("");
    assert_eq!(refusal(Clique::join(&options("guess", 0, 3))), "wrong_secret");
    assert_eq!(
        on_threads(0..3, |rank| Clique::join(&options("secret", rank, 3)).unwrap().generation()),
        [3; 3]
    );

    let named = |name| Clique::join(&JoinOptions::on_service(&url, name, "secret", 0, 1).unwrap());
    assert_eq!([named("0123456789abcdef"), named("a/b")].map(refusal), ["not_found", "invalid"]);
}

#[test]
fn with_rank_0_as_host_the_absent_and_the_duplicate_are_named() {
    let meeting = Meeting::new(4, Transport::Shm);
    let join = |rank, millis| {
        Clique::join(&meeting.options(rank).with_timeout(Duration::from_millis(millis)))
            .unwrap_err()
    };
    assert!(matches!(join(1, 100), Error::NoRoot { .. }));
    let _present = [0, 1].map(|rank| meeting.start(rank, &mut tightknit("rank")));
    eventually(|| join(2, 100).to_string().ends_with(": rank 3 did not join"));
    assert!(join(1, 10_000).to_string().contains("another process is joining as rank 1"));
    assert!(join(0, 100).to_string().contains("stop the other rank 0"));

    // Rank 0 gives up first, and takes the rendezvous with it.
    let meeting = Meeting::new(3, Transport::Shm);
    let join = |rank| {
        Clique::join(&meeting.options(rank).with_timeout(Duration::from_secs(2 + rank as u64 / 2)))
    };
    assert_eq!(on_threads([0, 2], |rank| join(rank).unwrap_err().culprit()), [Some(1); 2]);
}

#[test]
fn auto_picks_for_each_pair_and_says_so() {
    let meeting = Meeting::new(3, Transport::Tcp);
    let picked = on_threads(0..3, |rank| {
        let auto = JoinOptions::at_root(&meeting.address, "secret", rank, 3).unwrap();
        let mut clique = Clique::join(&if rank == 2 { meeting.options(2) } else { auto }).unwrap();
        assert_eq!(verify_all_operations(&mut clique).unwrap().wrong_cases, [""; 0]);
        (clique.transport_to(0), clique.to_string())
    });
    assert_eq!(
        picked[1],
        (Some(Transport::Shm), "rank 1 of 3; host memory over shm to 1 and tcp to 1".into())
    );
    assert_eq!(picked[2], (Some(Transport::Tcp), "rank 2 of 3; host memory over tcp".into()));
}

/// The TCP ports on which `process` listens.
fn ports(process: &Process) -> Vec<u16> {
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", process.id())).unwrap();
    let sockets =
        Vec::from_iter(descriptors.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok()));
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
    let own = rows
        .filter(|row| row[3] == "0A" && sockets.contains(&format!("socket:[{}]", row[9]).into()));
    own.map(|row| u16::from_str_radix(&row[1][9..], 16).unwrap()).collect()
}

#[test]
fn strangers_and_absurd_frames_do_no_harm() {
    let mut meeting = Meeting::new(2, Transport::Tcp);
    meeting.address = Service::stopped().address;
    let host = meeting.address.split_once(':').unwrap().0;
    let root = meeting.start(0, &mut tightknit("rank"));
    eventually(|| ports(&root).len() == 2);

    let mut rng = fastrand::Rng::with_seed(1);
    let mut framed =
        |body: Vec<u8>| [&(body.len() as u32).to_le_bytes()[..], &body, &[rng.u8(..)]].concat();
    let deep = [&b"\x81\xA1x"[..], &[0x91; 9000]].concat();
    let forged = b"\x83\xA3key\xA1x\xA4rank\x01\xA6errand\x81\xA4Lane\x00".to_vec();
    let noise = [
        vec![0xFF; 64],
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        vec![1],
        framed(vec![]),
        framed(deep),
        framed(forged),
        framed(b"\xDD\xFF\xFF\xFF\xFF".to_vec()),
    ];
    let mut strangers = Vec::new();
    for port in ports(&root) {
        // More silent ones than a listener keeps waiting.
        for bytes in noise.iter().map(Vec::as_slice).chain([&[][..]; 300]) {
            let mut stranger = TcpStream::connect((host, port)).unwrap();
            stranger.write_all(bytes).unwrap();
            strangers.push(stranger);
        }
    }
    for rank in [meeting.start(1, &mut tightknit("rank")), root] {
        assert_eq!(rank.finish().json()["verified"], true);
    }
}

#[test]
fn a_root_that_is_something_else_is_reported_at_the_deadline() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let options =
        JoinOptions::at_root(&listener.local_addr().unwrap().to_string(), "secret", 1, 2).unwrap();
    thread::spawn(move || {
        let mut open_connections = Vec::new();
        for mut connection in listener.incoming().flatten() {
            let _ = connection.write_all(b"SSH-2.0\r\n");
            open_connections.push(connection);
        }
    });
    let error = Clique::join(&options.with_timeout(Duration::from_millis(200))).unwrap_err();
    assert!(error.to_string().contains("what answers there is no Tightknit rank"), "{error}");
}
