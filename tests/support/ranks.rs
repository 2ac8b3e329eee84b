//! Cliques that rank 0 hosts. Ranks are threads where a test wants their values, and processes
//! where a signal or a library matters.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use tightknit_client::env;
use tightknit_collectives::{Clique, JoinOptions, Transport};

use super::{DEADLINE, Process};

pub const ON_HOST: [Transport; 2] = [Transport::Shm, Transport::Tcp];

pub struct Meeting {
    pub address: String,
    pub size: usize,
    pub transport: Transport,
}

impl Meeting {
    pub fn new(size: usize, transport: Transport) -> Self {
        static MEETINGS: AtomicUsize = AtomicUsize::new(0);
        let address = format!(
            "@tightknit-test/{}/{}",
            std::process::id(),
            MEETINGS.fetch_add(1, Ordering::Relaxed)
        );
        Self { address, size, transport }
    }

    pub fn options(&self, rank: usize) -> JoinOptions {
        let options = JoinOptions::at_root(&self.address, "secret", rank, self.size).unwrap();
        options.with_transport(self.transport).with_timeout(DEADLINE)
    }

    pub fn join(&self, rank: usize) -> Clique {
        Clique::join(&self.options(rank)).unwrap()
    }

    /// Joins every rank on a thread of its own.
    pub fn run<T: Send>(&self, work: impl Fn(Clique) -> T + Sync) -> Vec<T> {
        on_threads(0..self.size, |rank| work(self.join(rank)))
    }

    pub fn start(&self, rank: usize, command: &mut Command) -> Process {
        let devices = Vec::from_iter((0..self.size).map(|gpu| gpu.to_string())).join(",");
        command
            .env(env::ROOT, &self.address)
            .env(env::CLIQUE_SECRET, "secret")
            .env("CUDA_VISIBLE_DEVICES", devices);
        command.env(env::RANK, rank.to_string()).env(env::LOCAL_RANK, rank.to_string());
        Process::start(
            command
                .env(env::WORLD_SIZE, self.size.to_string())
                .env(env::TRANSPORT, self.transport.to_string()),
            "",
        )
    }
}

pub fn on_threads<T: Send>(
    ranks: impl IntoIterator<Item = usize>,
    work: impl Fn(usize) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> =
            ranks.into_iter().map(|rank| scope.spawn(move || work(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
