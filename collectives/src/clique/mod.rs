//! The public handle of a clique: joining, leaving, and the way to every operation.

mod buffer;
mod operations;

pub use buffer::Buffer;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;
use crate::bootstrap::{self, Formed, Mesh, RootServer};
use crate::control::{self, ControlPlane};
use crate::host::{self, DataPlane};
use crate::keyed::{Commands, Context};
use crate::nccl::{Gpu, NcclId};
use crate::options::{JoinOptions, MAX_TIMEOUT, Transport};
use crate::tensor::Call;
use crate::tree::Trees;

/// This process's membership of a formed clique. Dropping it leaves the clique.
///
/// If a rank dies, stalls or calls something else, the others get an error that names it.
pub struct Clique {
    /// `None` unless the clique runs NCCL.
    gpu: Option<Gpu>,
    data_plane: DataPlane,
    control: Arc<ControlPlane>,
    trees: Arc<Trees>,
    /// The working memory of the collectives on the host, kept from call to call.
    scratch: Vec<u8>,
    nccl_id: Option<NcclId>,
    generation: u64,
    options: JoinOptions,
    /// On rank 0 of a clique without a service. It lasts from generation to generation.
    root_server: Option<RootServer>,
}

impl Clique {
    /// Waits for the service or the root and for every other rank, and connects to them.
    pub fn join(options: &JoinOptions) -> Result<Self, Error> {
        let root_server = RootServer::start_if_host(options)?;
        Self::form(options.clone(), root_server)
    }

    /// Leaves this generation and joins the next. Every rank that lives must call it; a new process
    /// takes the place of one that died by calling [`join`](Self::join).
    ///
    /// If the next generation has formed without this process, it is refused as stale.
    pub fn rejoin(mut self) -> Result<Self, Error> {
        self.control.check_not_forked()?;
        let options = self.options.clone().with_generation(self.generation + 1);
        let root_server = self.root_server.take();
        drop(self);
        Self::form(options, root_server)
    }

    fn form(options: JoinOptions, root_server: Option<RootServer>) -> Result<Self, Error> {
        let Formed { generation, nccl_id, mesh } = bootstrap::form(&options)?;
        let Mesh { peers, data_links, control_links } = mesh;
        let control = control::start(&options, control_links)?;
        let spin_policy = bootstrap::spin_policy(options.rank, &peers);
        let mut clique = Self {
            gpu: None,
            data_plane: DataPlane::new(data_links, Arc::clone(&control), spin_policy),
            control,
            trees: Arc::new(bootstrap::trees(options.rank, &peers)),
            scratch: Vec::new(),
            nccl_id,
            generation,
            options,
            root_server,
        };
        clique.start_gpu()?;
        host::agree(&mut clique.data_plane.channel(Call::JOIN))?;
        tracing::info!(generation, "joined: {clique}");
        Ok(clique)
    }

    /// Starts NCCL if rank 0 chose it. Fails if this rank cannot follow rank 0's choice.
    fn start_gpu(&mut self) -> Result<(), Error> {
        let transport = self.options.transport;
        let Some(nccl_id) = self.nccl_id else {
            if transport == Some(Transport::Nccl) {
                let problem = "it runs no NCCL; ask for the same transport on every rank";
                return Err(self.fail_to_follow_root(problem));
            }
            return Ok(());
        };
        if matches!(transport, Some(Transport::Shm | Transport::Tcp)) {
            let problem = "it runs NCCL; ask for the same transport on every rank";
            return Err(self.fail_to_follow_root(problem));
        }
        let Some(ordinal) = self.options.gpu else {
            let problem =
                "it runs NCCL, and this rank has no GPU; set LOCAL_RANK or TIGHTKNIT_CUDA_DEVICE";
            return Err(self.fail_to_follow_root(problem));
        };
        let barrier = || host::agree(&mut self.data_plane.channel(Call::JOIN));
        let gpu = Gpu::start(&nccl_id, ordinal, &self.control, barrier)?;
        self.gpu = Some(gpu);
        Ok(())
    }

    fn fail_to_follow_root(&self, problem: &str) -> Error {
        self.control.fail(Error::host("follow rank 0's choice of transport")(problem))
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.control.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.control.size
    }

    /// Counts the times that the clique has formed, from 1.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// What carries a [`Buffer`](crate::Buffer): NCCL, or else TCP if any of this rank's links is
    /// that.
    pub fn transport(&self) -> Transport {
        if self.nccl_id.is_some() {
            Transport::Nccl
        } else if self.links_over(Transport::Tcp) > 0
            || self.options.transport == Some(Transport::Tcp)
        {
            Transport::Tcp
        } else {
            Transport::Shm
        }
    }

    /// What carries host memory and objects to `rank`; `None` unless that is another rank.
    pub fn transport_to(&self, rank: usize) -> Option<Transport> {
        self.data_plane.transport_to(rank)
    }

    /// The id that rank 0 made for this generation; `None` without NCCL.
    pub fn nccl_id(&self) -> Option<&NcclId> {
        self.nccl_id.as_ref()
    }

    /// The CUDA ordinal of the GPU whose memory the operations take; `None` without NCCL.
    pub fn gpu_ordinal(&self) -> Option<usize> {
        if self.nccl_id.is_some() { self.options.gpu } else { None }
    }

    /// Sets how long a wait may last in which nothing moves: at most a week.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.control.set_timeout(timeout.min(MAX_TIMEOUT));
    }

    /// Waits until the GPU has done all operations queued so far. Without NCCL it only reports
    /// failure.
    ///
    /// Once a CUDA graph has captured an operation, it waits for all work on the GPU, since a graph
    /// can be replayed on any stream. Do not call it during a capture.
    pub fn synchronize(&mut self) -> Result<(), Error> {
        match &mut self.gpu {
            Some(gpu) => gpu.synchronize(),
            None => self.control.check(&"synchronize"),
        }
    }

    /// The context of this name, which lasts as long as the clique.
    pub fn context(&self, name: &str) -> Context {
        Context::new(Arc::clone(&self.control), Arc::clone(&self.trees), name)
    }

    /// This rank's end of the queue of commands, whose type is the program's own.
    pub fn commands<C: Serialize + DeserializeOwned>(&self) -> Result<Commands<C>, Error> {
        Commands::open(&self.control)
    }

    fn gpu(&mut self) -> Result<&mut Gpu, Error> {
        let problem = "this clique runs no NCCL, so it takes only host memory; \
                       join with TIGHTKNIT_TRANSPORT=nccl to see why";
        self.gpu.as_mut().ok_or_else(|| Error::Argument(problem.into()))
    }

    fn links_over(&self, transport: Transport) -> usize {
        (0..self.size()).filter(|&rank| self.transport_to(rank) == Some(transport)).count()
    }
}

impl Drop for Clique {
    fn drop(&mut self) {
        if let Some(gpu) = self.gpu.take() {
            gpu.finish();
        }
        self.control.leave();
    }
}

/// Says what was picked:
/// `rank 1 of 4; GPU memory over nccl; host memory over shm to 1 and tcp to 2`.
impl fmt::Display for Clique {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.size())?;
        if self.nccl_id.is_some() {
            f.write_str("; GPU memory over nccl")?;
        }
        match (self.links_over(Transport::Shm), self.links_over(Transport::Tcp)) {
            (0, 0) => Ok(()),
            (_, 0) => f.write_str("; host memory over shm"),
            (0, _) => f.write_str("; host memory over tcp"),
            (shm, tcp) => write!(f, "; host memory over shm to {shm} and tcp to {tcp}"),
        }
    }
}

impl fmt::Debug for Clique {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Clique({self})")
    }
}
