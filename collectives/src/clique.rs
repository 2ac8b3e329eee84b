use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::host::{self, Lane};
use crate::join::{self, Formed, Mesh, RootHost};
use crate::nccl::Gpu;
use crate::options::MAX_TIMEOUT;
use crate::post::Post;
use crate::tensor::Call;
use crate::tree::Trees;
use crate::{Error, JoinOptions, NcclId, Transport};

/// This process's membership of a formed clique. Dropping it leaves the clique.
///
/// If a rank dies, stalls or calls something else, the others get an error that names it.
pub struct Clique {
    pub(crate) gpu: Option<Gpu>,
    pub(crate) lane: Lane,
    pub(crate) post: Arc<Post>,
    pub(crate) trees: Arc<Trees>,
    pub(crate) scratch: Vec<u8>,
    nccl_id: Option<NcclId>,
    generation: u64,
    options: JoinOptions,
    root_host: Option<RootHost>,
}

impl Clique {
    /// Waits for the service or the root and for every other rank, and connects to them.
    pub fn join(options: &JoinOptions) -> Result<Self, Error> {
        Self::form(options.clone(), RootHost::start(options)?)
    }

    /// Leaves this generation and joins the next. Every rank that lives must call it; a new process
    /// takes the place of one that died by calling [`join`](Self::join).
    ///
    /// If the next generation has formed without this process, it is refused as stale.
    pub fn rejoin(mut self) -> Result<Self, Error> {
        self.post.check_lineage()?;
        let (options, root_host) =
            (self.options.clone().with_generation(self.generation + 1), self.root_host.take());
        drop(self);
        Self::form(options, root_host)
    }

    fn form(options: JoinOptions, root_host: Option<RootHost>) -> Result<Self, Error> {
        let Formed { generation, nccl_id, mesh } = join::form(&options)?;
        let (rank, Mesh { cards, lanes: [tensor_links, post_links] }) = (options.rank, mesh);
        let post = Post::start(&options, post_links)?;
        let mut clique = Self {
            gpu: None,
            lane: Lane::new(tensor_links, Arc::clone(&post), join::pace(rank, &cards)),
            post,
            trees: Arc::new(join::trees(rank, &cards)),
            scratch: Vec::new(),
            nccl_id,
            generation,
            options,
            root_host,
        };
        clique.start_gpu()?;
        host::agree(&mut clique.lane.during(Call::JOIN))?;
        tracing::info!(generation, "joined: {clique}");
        Ok(clique)
    }

    fn start_gpu(&mut self) -> Result<(), Error> {
        let refuse = |problem| {
            Err(self.post.fail(Error::host("follow rank 0's choice of transport")(problem)))
        };
        match (self.nccl_id, self.options.transport, self.options.gpu) {
            (None, Some(Transport::Nccl), _) => {
                refuse("it runs no NCCL; ask for the same transport on every rank")
            }
            (None, ..) => Ok(()),
            (Some(_), Some(Transport::Shm | Transport::Tcp), _) => {
                refuse("it runs NCCL; ask for the same transport on every rank")
            }
            (Some(_), _, None) => refuse(
                "it runs NCCL, and this rank has no GPU; set LOCAL_RANK or TIGHTKNIT_CUDA_DEVICE",
            ),
            (Some(id), _, Some(ordinal)) => {
                let agree = || host::agree(&mut self.lane.during(Call::JOIN));
                self.gpu = Some(Gpu::start(&id, ordinal, &self.post, agree)?);
                Ok(())
            }
        }
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.post.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.post.size
    }

    /// Counts the times that the clique has formed, from 1.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// What carries a [`Buffer`](crate::Buffer): NCCL, or else TCP if any of this rank's links is that.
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
        self.lane.transport_to(rank)
    }

    /// The id that rank 0 made for this generation; `None` without NCCL.
    pub fn nccl_id(&self) -> Option<&NcclId> {
        self.nccl_id.as_ref()
    }

    /// The CUDA ordinal of the GPU whose memory the operations take; `None` without NCCL.
    pub fn gpu_ordinal(&self) -> Option<usize> {
        self.nccl_id.and(self.options.gpu)
    }

    /// Sets how long a wait may last in which nothing moves: at most a week.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.post.set_timeout(timeout.min(MAX_TIMEOUT));
    }

    /// Waits until the GPU has done all operations queued so far. Without NCCL it only reports failure.
    ///
    /// Once a CUDA graph has captured an operation, it waits for all work on the GPU, since a graph
    /// can be replayed on any stream. Do not call it during a capture.
    pub fn synchronize(&mut self) -> Result<(), Error> {
        match &mut self.gpu {
            Some(gpu) => gpu.synchronize(),
            None => self.post.check(&"synchronize"),
        }
    }

    pub(crate) fn gpu(&mut self) -> Result<&mut Gpu, Error> {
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
        self.post.leave();
    }
}

/// Says what was picked: `rank 1 of 4; GPU memory over nccl; host memory over shm to 1 and tcp to 2`.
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
