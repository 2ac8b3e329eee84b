//! From a rank's options to its links.
//!
//! 1. Rank 0 opens a *door*, and the rendezvous relays its address and a fresh key to the members.
//! 2. Roll call: each rank opens a door too and hands rank 0 its card; rank 0 hands all cards back.
//! 3. Each rank dials every lower one, once for each lane. Then the doors close.

mod ask;
mod card;
mod door;
mod mesh;
mod root;
mod route;

pub(crate) use card::{pace, trees};
pub(crate) use mesh::{Invitation, Mesh};
pub(crate) use root::RootHost;

use std::time::{Duration, Instant};

use crate::nccl::Cuda;
use crate::{Error, JoinOptions, Nccl, NcclId, Transport};
use door::Door;

/// Sockets besides the two to each rank: the program's own files, and callers at a door.
const OTHER_FILES: u64 = 1024;

/// A clique that has formed and is linked.
pub(crate) struct Formed {
    pub generation: u64,
    pub nccl_id: Option<NcclId>,
    pub mesh: Mesh,
}

/// The caller must keep a `RootHost` running meanwhile, if this rank needs one.
pub(crate) fn form(options: &JoinOptions) -> Result<Formed, Error> {
    let deadline = Instant::now() + options.timeout;
    if options.size > 128 {
        crate::link::allow_open_files(3 * options.size as u64 + OTHER_FILES);
    }
    let (mut door, mut offer) = (None, Default::default());
    if options.rank == 0 {
        let own = Door::for_ranks(options.transport, || route::own_address(options, deadline))?;
        offer = Invitation::new(own.address(), nccl_id(options)?)?.to_offer();
        door = Some(own);
    }
    let (generation, offer) = ask::until_formed(options, offer, deadline)?;
    let invitation = Invitation::from_offer(&offer)?;
    let mesh = Mesh::connect(options, &invitation, door)?;
    Ok(Formed { generation, nccl_id: invitation.nccl_id, mesh })
}

/// Rank 0 decides for all whether to run NCCL, and if so makes a fresh id.
fn nccl_id(options: &JoinOptions) -> Result<Option<NcclId>, Error> {
    let on_gpus = |ordinal: usize| match (
        Cuda::load()?.device_count()?,
        options.granted_gpus.max(ordinal + 1),
    ) {
        (seen, needed) if seen >= needed => Nccl::load(),
        (seen, needed) => Err(Error::Gpu {
            call: "cuDeviceGetCount",
            problem: format!("CUDA sees {seen} of the {needed} granted GPUs"),
        }),
    };
    let nccl = match (options.transport, options.gpu.map(|ordinal| move || on_gpus(ordinal))) {
        (Some(Transport::Nccl), _) => Some(Nccl::load()?),
        (None, Some(load)) => load()
            .inspect_err(|error| match options.granted_gpus {
                0 => tracing::debug!("using host memory only: {error}"),
                _ => tracing::warn!("using host memory, not the GPUs: {error}"),
            })
            .ok(),
        _ => None,
    };
    nccl.map(Nccl::unique_id).transpose()
}

fn random_token() -> Result<String, Error> {
    tightknit_client::shared::random_token().map_err(Error::host("get random bytes"))
}

/// The time until `deadline`, but never none, which a socket would take for no limit.
fn time_left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1))
}
