//! Cliques that rank 0 hosts. Ranks are threads where a test wants their values, and processes
//! where a signal or a library matters.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use tightknit_client::env;
use tightknit_collectives::{Clique, JoinOptions, Transport};

use super::{DEADLINE, Process};

const SECRET: &str = "secret";
/// The transports that need no GPU.
pub const ON_HOST: [Transport; 2] = [Transport::Shm, Transport::Tcp];

/// The rendezvous of one clique, at an address that no other test uses.
pub struct Meeting {
    pub address: String,
    pub size: usize,
    pub transport: Transport,
}

impl Meeting {
    pub fn new(size: usize, transport: Transport) -> Self {
        static MEETINGS: AtomicUsize = AtomicUsize::new(0);
        let number = MEETINGS.fetch_add(1, Ordering::Relaxed);
        let address = format!("@tightknit-test/{}/{number}", std::process::id());
        Self { address, size, transport }
    }

    pub fn options(&self, rank: usize) -> JoinOptions {
        let options = JoinOptions::at_root(&self.address, SECRET, rank, self.size).unwrap();
        options.with_transport(self.transport).with_timeout(DEADLINE)
    }

    pub fn join(&self, rank: usize) -> Clique {
        Clique::join(&self.options(rank)).unwrap()
    }

    /// Joins every rank on a thread of its own.
    pub fn run<T: Send>(&self, work: impl Fn(Clique) -> T + Sync) -> Vec<T> {
        on_threads(0..self.size, |rank| work(self.join(rank)))
    }

    /// Starts `command` as one rank, with the variables that a launcher would set.
    pub fn start(&self, rank: usize, command: &mut Command) -> Process {
        let devices: Vec<String> = (0..self.size).map(|gpu| gpu.to_string()).collect();
        command
            .env(env::ROOT, &self.address)
            .env(env::CLIQUE_SECRET, SECRET)
            .env("CUDA_VISIBLE_DEVICES", devices.join(","))
            .env(env::RANK, rank.to_string())
            .env(env::LOCAL_RANK, rank.to_string())
            .env(env::WORLD_SIZE, self.size.to_string())
            .env(env::TRANSPORT, self.transport.to_string());
        Process::start(command, "")
    }
}

/// Runs `work` for all ranks at once, and returns the results in the order of `ranks`.
pub fn on_threads<T: Send>(
    ranks: impl IntoIterator<Item = usize>,
    work: impl Fn(usize) -> T + Sync,
) -> Vec<T> {
    let work = &work;
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for rank in ranks {
            threads.push(scope.spawn(move || work(rank)));
        }
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
