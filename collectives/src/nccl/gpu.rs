//! Operations on GPU memory, as NCCL's own. Those that it lacks before 2.28 are groups of sends and receives.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::GpuMemory;
use super::communicator::Communicator;
use super::library::{Comm, IN_PROGRESS, SUCCESS, Status};
use super::watch::Watch;
use crate::post::Post;
use crate::tensor::{Call, GpuSpan};
use crate::{Collective, DataType, Error, NcclId, ReduceOp};

/// What an all-to-all in place sets aside at a time.
const SWAP_BYTES: usize = 32 << 20;

pub(crate) struct Gpu {
    watch: Watch,
    communicator: Arc<Communicator>,
    post: Arc<Post>,
    /// Those with work since the last `synchronize`.
    streams: Vec<usize>,
}

/// One send or receive of a group.
#[derive(Clone, Copy)]
struct Leg {
    is_send: bool,
    peer: usize,
    address: u64,
    count: usize,
    data_type: DataType,
}

impl Gpu {
    /// `agree` must return once every rank has called it.
    pub fn start(
        id: &NcclId,
        ordinal: usize,
        post: &Arc<Post>,
        agree: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let start = || {
            let communicator = Communicator::start(id, ordinal, post, agree)?;
            let watch = Watch::start(Arc::clone(post), Arc::clone(&communicator))?;
            Ok(Self { watch, communicator, post: Arc::clone(post), streams: Vec::new() })
        };
        start().map_err(|error| post.fail_unless_explained(error, &Call::JOIN))
    }

    pub fn allocate(&self, bytes: usize) -> Result<GpuMemory, Error> {
        self.post.check(&"buffer")?;
        GpuMemory::new(&self.communicator.device, bytes, self.watch.deadline())
            .map_err(|error| self.post.fail(error))
    }

    /// With no `input`, `output` is worked on in place. The lengths have been checked.
    pub fn collective(
        &mut self,
        call: Call,
        collective: Collective,
        input: Option<GpuSpan>,
        output: GpuSpan,
    ) -> Result<(), Error> {
        self.note(output.stream);
        let (rank, size, nccl) = (self.post.rank, self.post.size, self.communicator.nccl);
        let block = |address: u64, rank: usize| address + (rank * call.block_bytes()) as u64;
        // In place, this rank's block stands for an input or an output of one block.
        let (whole_in, whole_out) = (input.unwrap_or(output).address, output.address);
        let own_in = input.map_or(block(whole_out, rank), |input| input.address);
        let own_out = input.map_or(block(whole_out, rank), |_| whole_out);
        let (Call { count, data_type, .. }, stream) = (call, output.stream);
        let leg = |is_send, peer, address| Leg { is_send, peer, address, count, data_type };
        // In place, a rank has nothing to send to itself.
        let peers = || (0..size).filter(|&peer| input.is_some() || peer != rank);
        let spokes = |root, is_send, whole| {
            peers()
                .filter(move |_| rank == root)
                .map(move |peer| leg(is_send, peer, block(whole, peer)))
        };
        let hub =
            |root, is_send, own| (input.is_some() || rank != root).then(|| leg(is_send, root, own));
        let kind = data_type as c_int;

        self.watch.during([call], || {
            let _current = self.communicator.device.enter()?;
            let run = |name, calls: &dyn Fn(Comm) -> Status| {
                self.communicator.call(name, &self.post, calls)
            };
            // SAFETY: the tensors vouch for their memory and stream, and their lengths fit the call.
            unsafe {
                match collective {
                    _ if count == 0 => Ok(()),
                    Collective::Allreduce(op) => run("ncclAllReduce", &|comm| {
                        (nccl.all_reduce)(
                            whole_in,
                            whole_out,
                            count,
                            kind,
                            op as c_int,
                            comm,
                            stream,
                        )
                    }),
                    Collective::Reduce(op, root) => run("ncclReduce", &|comm| {
                        let output = if rank == root { whole_out } else { whole_in };
                        (nccl.reduce)(
                            whole_in,
                            output,
                            count,
                            kind,
                            op as c_int,
                            root as c_int,
                            comm,
                            stream,
                        )
                    }),
                    Collective::Broadcast(root) => run("ncclBroadcast", &|comm| {
                        let input = if rank == root { whole_in } else { whole_out };
                        (nccl.broadcast)(input, whole_out, count, kind, root as c_int, comm, stream)
                    }),
                    Collective::Allgather => run("ncclAllGather", &|comm| {
                        (nccl.all_gather)(own_in, whole_out, count, kind, comm, stream)
                    }),
                    Collective::ReduceScatter(op) => run("ncclReduceScatter", &|comm| {
                        (nccl.reduce_scatter)(
                            whole_in,
                            own_out,
                            count,
                            kind,
                            op as c_int,
                            comm,
                            stream,
                        )
                    }),
                    Collective::Gather(root) => self.group(
                        spokes(root, false, whole_out).chain(hub(root, true, own_in)),
                        stream,
                    ),
                    Collective::Scatter(root) => self.group(
                        spokes(root, true, whole_in).chain(hub(root, false, own_out)),
                        stream,
                    ),
                    Collective::AllToAll if input.is_none() => self.swap_blocks(call, output),
                    Collective::AllToAll => self.group(
                        spokes(rank, true, whole_in).chain(spokes(rank, false, whole_out)),
                        stream,
                    ),
                }
            }
        })
    }

    pub fn transfer(
        &mut self,
        send: Option<(Call, GpuSpan)>,
        receive: Option<(Call, GpuSpan)>,
    ) -> Result<(), Error> {
        let stream = send.or(receive).map_or(0, |(_, span)| span.stream);
        self.note(stream);
        let legs = [(true, send), (false, receive)].into_iter().filter_map(|(is_send, side)| {
            let (call @ Call { count, data_type, .. }, span) =
                side.filter(|(call, _)| call.count > 0)?;
            Some(Leg { is_send, peer: call.partner()?, address: span.address, count, data_type })
        });
        let mut calls = [send, receive].map(|side| {
            side.map(|(call, _)| call).filter(|call| call.partner() != Some(self.post.rank))
        });
        // Two ranks that swap must list their halves so that a send meets a receive.
        if calls[0].is_some_and(|send| send.partner() < Some(self.post.rank)) {
            calls.reverse();
        }
        self.watch.during(calls.into_iter().flatten(), || {
            let _current = self.communicator.device.enter()?;
            self.group(legs, stream)
        })
    }

    pub fn synchronize(&mut self) -> Result<(), Error> {
        self.post.check_lineage()?;
        let (device, streams) = (&self.communicator.device, std::mem::take(&mut self.streams));
        let _current = device.enter()?;
        self.watch.until_idle(|| {
            streams.iter().try_fold(true, |all, &stream| Ok(all && device.is_idle(stream)?))
        })
    }

    /// Times `calls` allreduces of `f32` with nothing of ours between them.
    pub fn time_bare(
        &mut self,
        input: GpuSpan,
        output: GpuSpan,
        count: usize,
        calls: usize,
    ) -> Result<Duration, Error> {
        let (Communicator { nccl, device, .. }, mut took) = (&*self.communicator, Duration::ZERO);
        let (kind, op) = (DataType::F32 as c_int, ReduceOp::Sum as c_int);
        self.watch.during(None, || {
            let _current = device.enter()?;
            let since = Instant::now();
            self.communicator.call("ncclAllReduce", &self.post, |comm| {
                // SAFETY: both buffers hold `count` values and outlive the wait below.
                let bare = |_| unsafe {
                    (nccl.all_reduce)(
                        input.address,
                        output.address,
                        count,
                        kind,
                        op,
                        comm,
                        output.stream,
                    )
                };
                (0..calls).map(bare).find(|&status| status != SUCCESS).unwrap_or(SUCCESS)
            })?;
            device.synchronize(output.stream).map(|()| took = since.elapsed())
        })?;
        self.post.check(&"bare allreduce").map(|()| took)
    }

    /// Lets this rank's queued work end, and gives the others a moment for theirs.
    pub fn finish(self) {
        if self.post.lineage.is_forked() {
            return std::mem::forget(self);
        }
        let device = &self.communicator.device;
        if !self.post.has_failed() && self.watch.during(None, || device.synchronize_all()).is_ok() {
            self.watch.tell();
            self.post.linger();
        }
    }

    fn note(&mut self, stream: usize) {
        if !self.streams.contains(&stream) {
            self.streams.push(stream);
        }
    }

    fn group(&self, legs: impl Iterator<Item = Leg>, stream: usize) -> Result<(), Error> {
        let nccl = self.communicator.nccl;
        // SAFETY: the callers' tensors vouch for each leg's memory and for the stream, and the group
        // is ended whatever fails inside it.
        self.communicator.call("ncclSend or ncclRecv", &self.post, |comm| unsafe {
            let start = (nccl.group_start)();
            let statuses = legs.map(|Leg { is_send, peer, address, count, data_type }| {
                let transfer = if is_send { nccl.send } else { nccl.receive };
                transfer(address, count, data_type as c_int, peer as c_int, comm, stream)
            });
            let failure = [start]
                .into_iter()
                .chain(statuses)
                .find(|status| ![SUCCESS, IN_PROGRESS].contains(status));
            failure.unwrap_or((nccl.group_end)())
        })
    }

    /// NCCL cannot receive into what it sends, so a stretch of every block is set aside first.
    fn swap_blocks(&self, call: Call, data: GpuSpan) -> Result<(), Error> {
        let (device, size, block_bytes) =
            (&self.communicator.device, self.post.size, call.block_bytes());
        let stretch = (SWAP_BYTES / size).next_multiple_of(256).min(block_bytes);
        device.with_spare(size * stretch, data.stream, |spare| {
            (0..block_bytes).step_by(stretch).try_for_each(|start| {
                let bytes = stretch.min(block_bytes - start);
                let places = |peer: usize| {
                    (
                        spare + (peer * stretch) as u64,
                        data.address + (peer * block_bytes + start) as u64,
                    )
                };
                let peers = (0..size).filter(|&peer| peer != self.post.rank);
                peers.clone().try_for_each(|peer| {
                    device.copy(places(peer).0, places(peer).1, bytes, data.stream)
                })?;
                let leg = |is_send, peer, address| Leg {
                    is_send,
                    peer,
                    address,
                    count: bytes,
                    data_type: DataType::U8,
                };
                self.group(
                    peers.flat_map(|peer| {
                        [leg(true, peer, places(peer).0), leg(false, peer, places(peer).1)]
                    }),
                    data.stream,
                )
            })
        })
    }
}
