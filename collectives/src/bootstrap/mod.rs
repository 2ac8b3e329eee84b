//! Forms a clique: from a rank's options to its links.
//!
//! 1. Rank 0 opens a listener and makes an *invitation*: the listener's address, a fresh key, and
//!    NCCL's id if the clique runs NCCL.
//! 2. Every rank asks the rendezvous until all have come, and then gets the invitation. The service
//!    hosts the rendezvous, or else rank 0 does, in `root_server`.
//! 3. Every other rank opens a listener too, and sends rank 0 its `PeerInfo`. Rank 0 sends all of
//!    them back.
//! 4. Each rank connects twice to every lower rank, for the data plane and for the control plane.
//!    Then the listeners close.

mod address;
mod invitation;
mod listener;
mod mesh;
mod peer_info;
mod rendezvous;
mod rendezvous_client;
mod root_server;
mod stream;
mod token;

pub(crate) use mesh::Mesh;
pub(crate) use peer_info::{spin_policy, trees};
pub use rendezvous::{Generation, JoinRefusal, Rendezvous};
pub(crate) use root_server::RootServer;

use std::time::Instant;

use tightknit_client::Offer;

use crate::Error;
use crate::link::allow_open_files;
use crate::nccl::{Cuda, Nccl, NcclId};
use crate::options::{JoinOptions, Transport};
use invitation::Invitation;
use listener::Listener;

/// A clique up to this size fits the usual limit on open files.
const SMALL_CLIQUE_RANKS: usize = 128;
/// Two links to each rank, and for a moment the connection that brings its `PeerInfo`.
const FILES_PER_RANK: u64 = 3;
/// The program's own files, and connections that a listener has not yet identified.
const OTHER_FILES: u64 = 1024;

/// A clique that has formed and is linked.
pub(crate) struct Formed {
    pub generation: u64,
    pub nccl_id: Option<NcclId>,
    pub mesh: Mesh,
}

/// Takes the steps above. If this rank hosts the rendezvous, the caller must keep a [`RootServer`]
/// running meanwhile.
pub(crate) fn form(options: &JoinOptions) -> Result<Formed, Error> {
    let deadline = Instant::now() + options.timeout;
    if options.size > SMALL_CLIQUE_RANKS {
        allow_open_files(FILES_PER_RANK * options.size as u64 + OTHER_FILES);
    }

    let mut root_listener = None;
    let mut own_offer = Offer::default();
    if options.rank == 0 {
        let find_ip = || address::root_ip(options, deadline);
        let listener = Listener::for_ranks(options.transport, find_ip)?;
        own_offer = Invitation::new(listener.address(), make_nccl_id(options)?)?.to_offer();
        root_listener = Some(listener);
    }

    let membership = rendezvous_client::join(options, own_offer, deadline)?;
    let invitation = Invitation::from_offer(&membership.offer)?;
    let mesh = Mesh::connect(options, &invitation, root_listener)?;
    Ok(Formed { generation: membership.generation, nccl_id: invitation.nccl_id, mesh })
}

/// Rank 0 decides for all whether to run NCCL, and if so makes a fresh id.
fn make_nccl_id(options: &JoinOptions) -> Result<Option<NcclId>, Error> {
    let nccl = match (options.transport, options.gpu) {
        (Some(Transport::Nccl), _) => Nccl::load()?,
        (None, Some(ordinal)) => match load_nccl_if_gpus_are_visible(options, ordinal) {
            Ok(nccl) => nccl,
            Err(error) => {
                if options.granted_gpus == 0 {
                    tracing::debug!("using host memory only: {error}");
                } else {
                    tracing::warn!("using host memory, not the GPUs: {error}");
                }
                return Ok(None);
            }
        },
        _ => return Ok(None),
    };
    Ok(Some(nccl.unique_id()?))
}

fn load_nccl_if_gpus_are_visible(
    options: &JoinOptions,
    ordinal: usize,
) -> Result<&'static Nccl, Error> {
    let visible = Cuda::load()?.device_count()?;
    let needed = options.granted_gpus.max(ordinal + 1);
    if visible < needed {
        let problem = format!("CUDA sees {visible} of the {needed} granted GPUs");
        return Err(Error::Gpu { call: "cuDeviceGetCount", problem });
    }
    Nccl::load()
}
