//! Each operation as calls to NCCL. Those that NCCL lacks before 2.28 are groups of sends and
//! receives.
//!
//! Every address here comes from a tensor whose length has been checked against the call, and that
//! vouches for its memory and its stream.

use std::ffi::c_int;

use super::communicator::Communicator;
use super::cuda::{DevicePointer, Stream};
use super::library::{Comm, IN_PROGRESS, SUCCESS, Status};
use crate::control::ControlPlane;
use crate::tensor::Call;
use crate::{Collective, DataType, Error, ReduceOp};

/// How much an all-to-all in place sets aside at a time.
const SWAP_BYTES: usize = 32 << 20;

#[derive(Clone, Copy)]
enum Direction {
    Send,
    Receive,
}

/// One send or receive of a group.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    direction: Direction,
    peer: usize,
    address: DevicePointer,
    count: usize,
    data_type: DataType,
}

impl Transfer {
    /// The send that `call` stands for; `None` if it moves nothing.
    pub fn send(call: Call, address: DevicePointer) -> Option<Self> {
        Self::with_partner(Direction::Send, call, address)
    }

    /// The receive that `call` stands for; `None` if it moves nothing.
    pub fn receive(call: Call, address: DevicePointer) -> Option<Self> {
        Self::with_partner(Direction::Receive, call, address)
    }

    fn with_partner(direction: Direction, call: Call, address: DevicePointer) -> Option<Self> {
        if call.count == 0 {
            return None;
        }
        Some(Self::of_block(direction, call, call.partner()?, address))
    }

    fn of_block(direction: Direction, call: Call, peer: usize, address: DevicePointer) -> Self {
        Self { direction, peer, address, count: call.count, data_type: call.data_type }
    }
}

/// Where a collective reads and writes.
struct Addresses {
    is_in_place: bool,
    input: DevicePointer,
    output: DevicePointer,
    /// The input, where that is one block. In place it is this rank's block of the array.
    input_block: DevicePointer,
    /// The output, where that is one block. In place it is this rank's block of the array.
    output_block: DevicePointer,
}

impl Addresses {
    fn new(call: Call, rank: usize, input: Option<DevicePointer>, output: DevicePointer) -> Self {
        if let Some(input) = input {
            let is_in_place = false;
            return Self { is_in_place, input, output, input_block: input, output_block: output };
        }
        let own = block_of(call, output, rank);
        Self { is_in_place: true, input: output, output, input_block: own, output_block: own }
    }
}

fn block_of(call: Call, array: DevicePointer, rank: usize) -> DevicePointer {
    array + (rank * call.block_bytes()) as u64
}

/// Queues operations on one stream. The GPU's context must be current.
pub(super) struct Operations<'a> {
    communicator: &'a Communicator,
    control: &'a ControlPlane,
    stream: Stream,
}

impl<'a> Operations<'a> {
    pub fn new(communicator: &'a Communicator, control: &'a ControlPlane, stream: Stream) -> Self {
        Self { communicator, control, stream }
    }

    /// With no `input`, `output` is worked on in place.
    #[inline]
    pub fn collective(
        &self,
        call: Call,
        collective: Collective,
        input: Option<DevicePointer>,
        output: DevicePointer,
    ) -> Result<(), Error> {
        if call.count == 0 {
            return Ok(());
        }
        let at = Addresses::new(call, self.control.rank, input, output);
        match collective {
            Collective::Allreduce(op) => self.allreduce(call, &at, op),
            Collective::Reduce(op, root) => self.reduce(call, &at, op, root),
            Collective::Broadcast(root) => self.broadcast(call, &at, root),
            Collective::Allgather => self.allgather(call, &at),
            Collective::ReduceScatter(op) => self.reduce_scatter(call, &at, op),
            Collective::Gather(root) => self.gather(call, &at, root),
            Collective::Scatter(root) => self.scatter(call, &at, root),
            Collective::AllToAll if at.is_in_place => self.all_to_all_in_place(call, at.output),
            Collective::AllToAll => self.all_to_all(call, &at),
        }
    }

    /// NCCL's number for an operator. The average of one rank is sent as its sum, because NCCL
    /// before 2.29.7 leaves the end of such an average unwritten.
    fn operator(&self, op: ReduceOp) -> c_int {
        if op == ReduceOp::Average && self.control.size == 1 {
            return ReduceOp::Sum as c_int;
        }
        op as c_int
    }

    #[inline]
    fn call(&self, name: &'static str, call: impl FnOnce(Comm) -> Status) -> Result<(), Error> {
        self.communicator.call(name, self.control, call)
    }

    fn allreduce(&self, call: Call, at: &Addresses, op: ReduceOp) -> Result<(), Error> {
        let all_reduce = self.communicator.nccl.all_reduce;
        let data_type = call.data_type as c_int;
        let op = self.operator(op);
        // SAFETY: the tensors vouch for the addresses and the stream.
        self.call("ncclAllReduce", |comm| unsafe {
            all_reduce(at.input, at.output, call.count, data_type, op, comm, self.stream)
        })
    }

    fn reduce(&self, call: Call, at: &Addresses, op: ReduceOp, root: usize) -> Result<(), Error> {
        let reduce = self.communicator.nccl.reduce;
        let data_type = call.data_type as c_int;
        let op = self.operator(op);
        // The output may be empty on the other ranks, and NCCL does not write theirs.
        let output = if self.control.rank == root { at.output } else { at.input };
        // SAFETY: the tensors vouch for the addresses and the stream.
        self.call("ncclReduce", |comm| unsafe {
            reduce(at.input, output, call.count, data_type, op, root as c_int, comm, self.stream)
        })
    }

    fn broadcast(&self, call: Call, at: &Addresses, root: usize) -> Result<(), Error> {
        let broadcast = self.communicator.nccl.broadcast;
        let data_type = call.data_type as c_int;
        // The input may be empty on the other ranks, and NCCL does not read theirs.
        let input = if self.control.rank == root { at.input } else { at.output };
        // SAFETY: the tensors vouch for the addresses and the stream.
        self.call("ncclBroadcast", |comm| unsafe {
            broadcast(input, at.output, call.count, data_type, root as c_int, comm, self.stream)
        })
    }

    fn allgather(&self, call: Call, at: &Addresses) -> Result<(), Error> {
        let all_gather = self.communicator.nccl.all_gather;
        let data_type = call.data_type as c_int;
        // SAFETY: the tensors vouch for the addresses and the stream.
        self.call("ncclAllGather", |comm| unsafe {
            all_gather(at.input_block, at.output, call.count, data_type, comm, self.stream)
        })
    }

    fn reduce_scatter(&self, call: Call, at: &Addresses, op: ReduceOp) -> Result<(), Error> {
        let reduce_scatter = self.communicator.nccl.reduce_scatter;
        let data_type = call.data_type as c_int;
        let op = self.operator(op);
        // SAFETY: the tensors vouch for the addresses and the stream.
        self.call("ncclReduceScatter", |comm| unsafe {
            reduce_scatter(at.input, at.output_block, call.count, data_type, op, comm, self.stream)
        })
    }

    fn gather(&self, call: Call, at: &Addresses, root: usize) -> Result<(), Error> {
        let send = Transfer::of_block(Direction::Send, call, root, at.input_block);
        self.rooted(call, at, send, Direction::Receive, at.output)
    }

    fn scatter(&self, call: Call, at: &Addresses, root: usize) -> Result<(), Error> {
        let receive = Transfer::of_block(Direction::Receive, call, root, at.output_block);
        self.rooted(call, at, receive, Direction::Send, at.input)
    }

    /// Every rank makes the transfer `with_root`. The root makes the other half of each, with one
    /// block of `root_array` for each rank.
    fn rooted(
        &self,
        call: Call,
        at: &Addresses,
        with_root: Transfer,
        root_direction: Direction,
        root_array: DevicePointer,
    ) -> Result<(), Error> {
        let rank = self.control.rank;
        if rank != with_root.peer {
            return self.group([with_root]);
        }
        let with_all = self.with_each_rank(root_direction, call, root_array);
        if at.is_in_place {
            // The root's own block is where it belongs already.
            return self.group(with_all.filter(|transfer| transfer.peer != rank));
        }
        self.group(with_all.chain([with_root]))
    }

    fn all_to_all(&self, call: Call, at: &Addresses) -> Result<(), Error> {
        let sends = self.with_each_rank(Direction::Send, call, at.input);
        let receives = self.with_each_rank(Direction::Receive, call, at.output);
        self.group(sends.chain(receives))
    }

    /// A transfer with each rank, of that rank's block of `array`.
    fn with_each_rank(
        &self,
        direction: Direction,
        call: Call,
        array: DevicePointer,
    ) -> impl Iterator<Item = Transfer> {
        (0..self.control.size)
            .map(move |peer| Transfer::of_block(direction, call, peer, block_of(call, array, peer)))
    }

    /// NCCL cannot receive into what it sends, so a chunk of every block is set aside first.
    fn all_to_all_in_place(&self, call: Call, array: DevicePointer) -> Result<(), Error> {
        let device = &self.communicator.device;
        let size = self.control.size;
        let block_bytes = call.block_bytes();
        let chunk_bytes = (SWAP_BYTES / size).next_multiple_of(256).min(block_bytes);
        device.with_scratch(size * chunk_bytes, self.stream, |scratch| {
            for offset in (0..block_bytes).step_by(chunk_bytes) {
                let count = chunk_bytes.min(block_bytes - offset);
                let mut transfers = Vec::with_capacity(2 * size);
                for peer in (0..size).filter(|&peer| peer != self.control.rank) {
                    let chunk = block_of(call, array, peer) + offset as u64;
                    let copy = scratch + (peer * chunk_bytes) as u64;
                    device.copy(copy, chunk, count, self.stream)?;
                    let transfer = |direction, address| Transfer {
                        direction,
                        peer,
                        address,
                        count,
                        data_type: DataType::U8,
                    };
                    transfers.push(transfer(Direction::Send, copy));
                    transfers.push(transfer(Direction::Receive, chunk));
                }
                self.group(transfers)?;
            }
            Ok(())
        })
    }

    /// Queues sends and receives that progress together.
    pub fn group(&self, transfers: impl IntoIterator<Item = Transfer>) -> Result<(), Error> {
        let nccl = self.communicator.nccl;
        let is_failure = |status| status != SUCCESS && status != IN_PROGRESS;
        self.call("ncclSend or ncclRecv", |comm| {
            // SAFETY: it takes nothing, and the group is ended below whatever fails inside it.
            let mut status = unsafe { (nccl.group_start)() };
            for transfer in transfers {
                if is_failure(status) {
                    break;
                }
                status = self.add_to_group(transfer, comm);
            }
            // SAFETY: it takes nothing, and ends the group that this thread started above.
            let end_status = unsafe { (nccl.group_end)() };
            if is_failure(status) { status } else { end_status }
        })
    }

    fn add_to_group(&self, transfer: Transfer, comm: Comm) -> Status {
        let Transfer { direction, peer, address, count, data_type } = transfer;
        let function = match direction {
            Direction::Send => self.communicator.nccl.send,
            Direction::Receive => self.communicator.nccl.receive,
        };
        // SAFETY: the tensors vouch for the address and the stream.
        unsafe { function(address, count, data_type as c_int, peer as c_int, comm, self.stream) }
    }

    /// Queues `calls` sums of `f32` as a program on bare NCCL would.
    pub fn bare_sums(
        &self,
        input: DevicePointer,
        output: DevicePointer,
        count: usize,
        calls: usize,
    ) -> Result<(), Error> {
        const NAME: &str = "ncclAllReduce";
        let all_reduce = self.communicator.nccl.all_reduce;
        let data_type = DataType::F32 as c_int;
        let op = ReduceOp::Sum as c_int;
        self.communicator.with_handle(NAME, |comm| {
            for _ in 0..calls {
                // SAFETY: both buffers hold `count` values, and wait for their stream when freed.
                let status =
                    unsafe { all_reduce(input, output, count, data_type, op, comm, self.stream) };
                self.communicator.settle(NAME, self.control, comm, status)?;
            }
            Ok(())
        })
    }
}
