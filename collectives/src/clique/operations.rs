//! The tensor operations of a clique. Each checks its arguments and calls `host` or `nccl`.

use super::Clique;
use crate::error::check_rank;
use crate::tensor::{Action, Call, Collective, GpuSpan, Place, Tensor, View};
use crate::{Error, ReduceOp, host};

/// Defines two methods for each collective: one that works in place, and one with an output.
macro_rules! shorthands {
    ($(
        $(#[$doc:meta])*
        $name:ident, $into:ident, $variant:ident$(($($argument:ident: $kind:ty),*))?;
    )*) => {$(
        $(#[$doc])*
        pub fn $name(
            &mut self,
            data: &mut (impl Tensor + ?Sized),
            $($($argument: $kind),*)?
        ) -> Result<(), Error> {
            self.run(Collective::$variant$(($($argument),*))?, data)
        }

        #[doc = concat!("As [`", stringify!($name), "`](Self::", stringify!($name), "),")]
        #[doc = "from `input` to `output`."]
        #[doc = "[`Collective::blocks`] gives their lengths."]
        pub fn $into(
            &mut self,
            input: &(impl Tensor + ?Sized),
            output: &mut (impl Tensor + ?Sized),
            $($($argument: $kind),*)?
        ) -> Result<(), Error> {
            self.run_into(Collective::$variant$(($($argument),*))?, input, output)
        }
    )*};
}

/// Every rank must make the same collective calls in the same order. On host memory a call returns
/// when it is done; on GPU memory, when it is queued. After an error the output is unspecified.
impl Clique {
    shorthands! {
        /// Replaces `data` with all ranks' data combined, element by element.
        allreduce, allreduce_into, Allreduce(op: ReduceOp);
        /// Replaces the root's `data` with all ranks' data combined.
        reduce, reduce_into, Reduce(op: ReduceOp, root: usize);
        /// Replaces `data` with the root's.
        broadcast, broadcast_into, Broadcast(root: usize);
        /// Fills each block of `data` from the rank whose block it is.
        allgather, allgather_into, Allgather;
        /// Fills each block of the root's `data` from the rank whose block it is.
        gather, gather_into, Gather(root: usize);
        /// Fills this rank's block of `data` from the root's.
        scatter, scatter_into, Scatter(root: usize);
        /// Replaces this rank's block of `data` with that block of all ranks combined.
        reduce_scatter, reduce_scatter_into, ReduceScatter(op: ReduceOp);
        /// Swaps block `r` of `data` with this rank's block on rank `r`, for every `r`.
        all_to_all, all_to_all_into, AllToAll;
    }

    /// Does any collective in place.
    pub fn run(
        &mut self,
        collective: Collective,
        data: &mut (impl Tensor + ?Sized),
    ) -> Result<(), Error> {
        self.collective(collective, None, data.view_mut())
    }

    /// Does any collective from `input` to `output`. One that this rank does not use may be empty.
    pub fn run_into(
        &mut self,
        collective: Collective,
        input: &(impl Tensor + ?Sized),
        output: &mut (impl Tensor + ?Sized),
    ) -> Result<(), Error> {
        self.collective(collective, Some(input.view()), output.view_mut())
    }

    /// Sends `data` to a rank that calls [`receive`](Self::receive). As on NCCL, it waits for that
    /// call, so ranks that both send and receive need [`send_receive`](Self::send_receive).
    pub fn send(&mut self, data: &(impl Tensor + ?Sized), to: usize) -> Result<(), Error> {
        self.transfer(Some((to, data.view())), None)
    }

    /// Fills `data` from a rank that sends as many values of the same type.
    pub fn receive(&mut self, data: &mut (impl Tensor + ?Sized), from: usize) -> Result<(), Error> {
        self.transfer(None, Some((from, data.view_mut())))
    }

    /// Sends and receives at once. If `to` and `from` are one rank, it must make this call too.
    pub fn send_receive(
        &mut self,
        input: &(impl Tensor + ?Sized),
        to: usize,
        output: &mut (impl Tensor + ?Sized),
        from: usize,
    ) -> Result<(), Error> {
        self.transfer(Some((to, input.view())), Some((from, output.view_mut())))
    }

    fn collective(
        &mut self,
        collective: Collective,
        input: Option<View<&[u8]>>,
        output: View<&mut [u8]>,
    ) -> Result<(), Error> {
        let call = self.checked_call(collective, input.as_ref(), &output)?;
        self.control.check(&call)?;
        match (input.map(|input| input.place), output.place) {
            (None, Place::Host(data)) => self.on_host(call, collective, None, data),
            (Some(Place::Host(input)), Place::Host(output)) => {
                self.on_host(call, collective, Some(input), output)
            }
            (None, Place::Gpu(data)) => self.gpu()?.collective(call, collective, None, data),
            (Some(Place::Gpu(input)), Place::Gpu(output)) if input.stream == output.stream => {
                self.gpu()?.collective(call, collective, Some(input), output)
            }
            _ => Err(mixed_memory_error()),
        }
    }

    fn on_host(
        &mut self,
        call: Call,
        collective: Collective,
        input: Option<&[u8]>,
        output: &mut [u8],
    ) -> Result<(), Error> {
        let mut channel = self.data_plane.channel(call);
        host::collective(&mut channel, &self.trees, &mut self.scratch, collective, input, output)
    }

    /// The call that these arguments make, if they fit `collective`.
    fn checked_call(
        &self,
        collective: Collective,
        input: Option<&View<&[u8]>>,
        output: &View<&mut [u8]>,
    ) -> Result<Call, Error> {
        if let Some(root) = collective.root() {
            check_rank("root", root, self.size())?;
        }
        let count = match input {
            None => self.block_len_in_place(collective, output.len),
            Some(input) => self.block_len(collective, input, output),
        };
        let count = count.map_err(|problem| Error::Argument(format!("{collective}: {problem}")))?;
        Ok(Call { action: Action::Collective(collective), data_type: output.data_type, count })
    }

    /// The elements in one block of an array of `len` that is worked on in place.
    #[inline]
    fn block_len_in_place(&self, collective: Collective, len: usize) -> Result<usize, String> {
        match collective.blocks_in_place(self.size()) {
            1 => Ok(len),
            blocks if len.is_multiple_of(blocks) => Ok(len / blocks),
            blocks => Err(format!("{len} values do not make {blocks} equal blocks; pad them")),
        }
    }

    /// The elements in one block, if the input and the output agree on it and on their type.
    #[inline]
    fn block_len(
        &self,
        collective: Collective,
        input: &View<&[u8]>,
        output: &View<&mut [u8]>,
    ) -> Result<usize, String> {
        if input.data_type != output.data_type {
            return Err(format!(
                "the input is {} and the output {}; use one type",
                input.data_type, output.data_type
            ));
        }
        let (input_blocks, output_blocks) = collective.blocks(self.rank(), self.size());
        let block_len = if input_blocks == 1 {
            input.len
        } else if output_blocks == 1 {
            output.len
        } else {
            input.len / self.size()
        };
        check_len("input", input.len, input_blocks, block_len)?;
        check_len("output", output.len, output_blocks, block_len)?;
        Ok(block_len)
    }

    /// A send, a receive, or both at once. Each half is the other rank and the memory.
    fn transfer(
        &mut self,
        outgoing: Option<(usize, View<&[u8]>)>,
        incoming: Option<(usize, View<&mut [u8]>)>,
    ) -> Result<(), Error> {
        let both_ways =
            matches!((&outgoing, &incoming), (Some((to, _)), Some((from, _))) if to == from);
        let send = match outgoing {
            Some((to, view)) => Half::new(Action::Send { to, both_ways }, view),
            None => Half::ABSENT,
        };
        let receive = match incoming {
            Some((from, view)) => Half::new(Action::Receive { from, both_ways }, view),
            None => Half::ABSENT,
        };
        self.check_partners(send.call, receive.call, both_ways)?;
        let call = send.call.or(receive.call).expect("a transfer sends or receives");
        self.control.check(&call)?;

        if send.on_gpu.is_none() && receive.on_gpu.is_none() {
            let mut channel = self.data_plane.channel(call);
            return host::transfer(&mut channel, send.on_host, receive.on_host);
        }
        if send.on_host.is_some() || receive.on_host.is_some() {
            return Err(mixed_memory_error());
        }
        if let Some((_, input)) = send.on_gpu
            && let Some((_, output)) = receive.on_gpu
            && input.stream != output.stream
        {
            return Err(mixed_memory_error());
        }
        self.gpu()?.transfer(send.on_gpu, receive.on_gpu)
    }

    #[inline]
    fn check_partners(
        &self,
        send: Option<Call>,
        receive: Option<Call>,
        both_ways: bool,
    ) -> Result<(), Error> {
        let may_reach_itself = match (send, receive) {
            (Some(send), Some(receive)) => both_ways && send.fits(&receive),
            _ => false,
        };
        for call in [send, receive].into_iter().flatten() {
            let partner = call.partner().expect("a send or receive has a partner");
            check_rank("other rank", partner, self.size())?;
            if partner == self.rank() && !may_reach_itself {
                let fix =
                    "a rank reaches itself only in one send-receive of as many values both ways";
                return Err(Error::Argument(format!("{call}: {fix}")));
            }
        }
        Ok(())
    }
}

/// Checks that an array of `len` has `blocks` blocks. With 0 blocks, this rank does not use it.
#[inline]
fn check_len(name: &str, len: usize, blocks: usize, block_len: usize) -> Result<(), String> {
    if blocks == 0 || block_len.checked_mul(blocks) == Some(len) {
        return Ok(());
    }
    let mut problem = format!("the {name} has {len} values; it needs {block_len}");
    if blocks > 1 {
        problem += &format!(" for each of {blocks} ranks");
    }
    Err(problem)
}

/// The sending or the receiving half of a transfer, sorted by where its memory is.
struct Half<Bytes> {
    call: Option<Call>,
    on_host: Option<(Call, Bytes)>,
    on_gpu: Option<(Call, GpuSpan)>,
}

impl<Bytes> Half<Bytes> {
    const ABSENT: Self = Self { call: None, on_host: None, on_gpu: None };

    fn new(action: Action, view: View<Bytes>) -> Self {
        let call = Call { action, data_type: view.data_type, count: view.len };
        let mut half = Self { call: Some(call), on_host: None, on_gpu: None };
        match view.place {
            Place::Host(bytes) => half.on_host = Some((call, bytes)),
            Place::Gpu(span) => half.on_gpu = Some((call, span)),
        }
        half
    }
}

fn mixed_memory_error() -> Error {
    let problem = "the input and the output must both be on the host, or on one GPU stream";
    Error::Argument(problem.into())
}
