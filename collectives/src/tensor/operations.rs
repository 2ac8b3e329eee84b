//! The tensor operations of a clique: their arguments are checked, then NCCL or the host does them.

use super::memory::View;
use super::{Action, Call, Collective, Place, Tensor};
use crate::error::check_rank;
use crate::{Clique, Error, ReduceOp, host};

macro_rules! shorthands {
    ($($(#[$doc:meta])* $name:ident, $into:ident, $variant:ident$(($($argument:ident: $kind:ty),*))?;)*) => {$(
        $(#[$doc])*
        pub fn $name(
            &mut self,
            data: &mut (impl Tensor + ?Sized),
            $($($argument: $kind),*)?
        ) -> Result<(), Error> {
            self.run(Collective::$variant$(($($argument),*))?, data)
        }

        #[doc = concat!("As [`", stringify!($name), "`](Self::", stringify!($name), "), from `input` to `output`.")]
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
        let call = self.call(collective, input.as_ref(), &output)?;
        self.post.check(&call)?;
        match (input.map(|input| input.place), output.place) {
            (None, Place::Host(data)) => self.on_host(call, collective, None, data),
            (Some(Place::Host(input)), Place::Host(output)) => {
                self.on_host(call, collective, Some(input), output)
            }
            (None, Place::Gpu(data)) => self.gpu()?.collective(call, collective, None, data),
            (Some(Place::Gpu(input)), Place::Gpu(output)) if input.stream == output.stream => {
                self.gpu()?.collective(call, collective, Some(input), output)
            }
            _ => Err(two_places()),
        }
    }

    fn on_host(
        &mut self,
        call: Call,
        collective: Collective,
        input: Option<&[u8]>,
        output: &mut [u8],
    ) -> Result<(), Error> {
        host::collective(
            &mut self.lane.during(call),
            &self.trees,
            &mut self.scratch,
            collective,
            input,
            output,
        )
    }

    fn call(
        &self,
        collective: Collective,
        input: Option<&View<&[u8]>>,
        output: &View<&mut [u8]>,
    ) -> Result<Call, Error> {
        let (rank, size) = (self.rank(), self.size());
        collective.root().map_or(Ok(()), |root| check_rank("root", root, size))?;
        let refuse = |problem: String| Err(Error::Argument(format!("{collective}: {problem}")));
        let count = match input {
            None => match collective.blocks_in_place(size) {
                1 => output.len,
                blocks if output.len.is_multiple_of(blocks) => output.len / blocks,
                _ => {
                    return refuse(format!(
                        "{} values do not make {size} equal blocks; pad them",
                        output.len
                    ));
                }
            },
            Some(input) if input.data_type != output.data_type => {
                let (input, output) = (input.data_type, output.data_type);
                return refuse(format!(
                    "the input is {input} and the output {output}; use one type"
                ));
            }
            Some(input) => {
                let blocks = collective.blocks(rank, size);
                let count = match blocks {
                    (1, _) => input.len,
                    (_, 1) => output.len,
                    _ => input.len / size,
                };
                for (name, len, blocks) in
                    [("input", input.len, blocks.0), ("output", output.len, blocks.1)]
                {
                    if blocks > 0 && Some(len) != count.checked_mul(blocks) {
                        let each = if blocks > 1 {
                            format!(" for each of {size} ranks")
                        } else {
                            String::new()
                        };
                        return refuse(format!(
                            "the {name} has {len} values; it needs {count}{each}"
                        ));
                    }
                }
                count
            }
        };
        Ok(Call { action: Action::Collective(collective), data_type: output.data_type, count })
    }

    fn transfer(
        &mut self,
        outgoing: Option<(usize, View<&[u8]>)>,
        incoming: Option<(usize, View<&mut [u8]>)>,
    ) -> Result<(), Error> {
        let both_ways =
            outgoing.as_ref().map(|side| side.0) == incoming.as_ref().map(|side| side.0);
        let send = outgoing.map(|(to, view)| half(Action::Send { to, both_ways }, view));
        let receive = incoming.map(|(from, view)| half(Action::Receive { from, both_ways }, view));
        let calls = [send.as_ref().map(|side| side.0), receive.as_ref().map(|side| side.0)];
        let is_loop =
            matches!(calls, [Some(send), Some(receive)] if both_ways && send.fits(&receive));
        for call in calls.iter().flatten() {
            let partner = call.partner().expect("a transfer has a partner");
            check_rank("other rank", partner, self.size())?;
            if partner == self.rank() && !is_loop {
                let fix =
                    "a rank reaches itself only in one send-receive of as many values both ways";
                return Err(Error::Argument(format!("{call}: {fix}")));
            }
        }
        let call = calls[0].or(calls[1]).expect("a transfer has a side");
        self.post.check(&call)?;
        match (parted(send), parted(receive)) {
            ((send, None), (receive, None)) => {
                host::transfer(&mut self.lane.during(call), send, receive)
            }
            ((None, Some((_, input))), (None, Some((_, output))))
                if input.stream != output.stream =>
            {
                Err(two_places())
            }
            ((None, send), (None, receive)) => self.gpu()?.transfer(send, receive),
            _ => Err(two_places()),
        }
    }
}

fn half<Bytes>(action: Action, view: View<Bytes>) -> (Call, Place<Bytes>) {
    (Call { action, data_type: view.data_type, count: view.len }, view.place)
}

type Side<Memory> = Option<(Call, Memory)>;

/// The side as one on the host, and as one on the GPU.
fn parted<Bytes>(side: Side<Place<Bytes>>) -> (Side<Bytes>, Side<super::GpuSpan>) {
    match side {
        Some((call, Place::Host(bytes))) => (Some((call, bytes)), None),
        Some((call, Place::Gpu(span))) => (None, Some((call, span))),
        None => (None, None),
    }
}

fn two_places() -> Error {
    Error::Argument(
        "the input and the output must both be on the host, or on one GPU stream".into(),
    )
}
