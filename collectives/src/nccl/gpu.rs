//! A rank's GPU as the clique uses it: queuing operations, waiting for them, and leaving.

use std::sync::Arc;

use super::GpuMemory;
use super::communicator::Communicator;
use super::cuda::Stream;
use super::operations::{Operations, Transfer};
use super::watch::Watch;
use crate::control::ControlPlane;
use crate::tensor::{Call, GpuSpan};
use crate::{Collective, Error, NcclId};

pub(crate) struct Gpu {
    watch: Watch,
    communicator: Arc<Communicator>,
    control: Arc<ControlPlane>,
    /// The streams that have been given work since the last `synchronize`.
    streams: Vec<Stream>,
}

impl Gpu {
    /// `barrier` must return once every rank has called it.
    pub fn start(
        id: &NcclId,
        ordinal: usize,
        control: &Arc<ControlPlane>,
        barrier: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let blame = |error| control.fail_unless_explained(error, &Call::JOIN);
        let communicator = Communicator::start(id, ordinal, control, barrier).map_err(blame)?;
        let watch = Watch::start(Arc::clone(control), Arc::clone(&communicator)).map_err(blame)?;
        Ok(Self { watch, communicator, control: Arc::clone(control), streams: Vec::new() })
    }

    pub fn allocate(&self, bytes: usize) -> Result<GpuMemory, Error> {
        self.control.check(&"buffer")?;
        GpuMemory::new(&self.communicator.device, bytes, self.watch.deadline())
            .map_err(|error| self.control.fail(error))
    }

    /// With no `input`, `output` is worked on in place. The lengths have been checked.
    pub fn collective(
        &mut self,
        call: Call,
        collective: Collective,
        input: Option<GpuSpan>,
        output: GpuSpan,
    ) -> Result<(), Error> {
        self.queue([call], output.stream, |operations| {
            operations.collective(call, collective, input.map(|span| span.address), output.address)
        })
    }

    pub fn transfer(
        &mut self,
        send: Option<(Call, GpuSpan)>,
        receive: Option<(Call, GpuSpan)>,
    ) -> Result<(), Error> {
        let rank = self.control.rank;
        let stream = send.or(receive).map_or(0, |(_, span)| span.stream);
        let transfers = [
            send.and_then(|(call, span)| Transfer::send(call, span.address)),
            receive.and_then(|(call, span)| Transfer::receive(call, span.address)),
        ];

        // The audit hears only of what involves another rank.
        let audited = |side: Option<(Call, GpuSpan)>| {
            side.map(|(call, _)| call).filter(|call| call.partner() != Some(rank))
        };
        let mut calls = [audited(send), audited(receive)];
        // Two ranks that swap must list their halves so that a send meets a receive.
        if calls[0].is_some_and(|send| send.partner() < Some(rank)) {
            calls.reverse();
        }
        self.queue(calls.into_iter().flatten(), stream, |operations| {
            operations.group(transfers.into_iter().flatten())
        })
    }

    /// Queues `work`, which makes `calls`, on `stream` and under the watch.
    #[inline]
    fn queue(
        &mut self,
        calls: impl IntoIterator<Item = Call>,
        stream: Stream,
        work: impl FnOnce(&Operations) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let device = &self.communicator.device;
        self.watch.during(calls, || {
            let _current = device.enter()?;
            if device.is_capturing(stream) {
                self.watch.mark_captured();
            } else if !self.streams.contains(&stream) {
                self.streams.push(stream);
            }
            work(&Operations::new(&self.communicator, &self.control, stream))
        })
    }

    pub fn synchronize(&mut self) -> Result<(), Error> {
        self.control.check_not_forked()?;
        let device = &self.communicator.device;
        let streams = std::mem::take(&mut self.streams);
        let _current = device.enter()?;
        if self.watch.is_captured() {
            // A graph can be replayed on any stream, so all of them are waited for.
            self.watch.during(None, || device.synchronize_all())?;
        }
        self.watch.until_idle(|| {
            for &stream in &streams {
                if !device.is_idle(stream)? {
                    return Ok(false);
                }
            }
            Ok(true)
        })
    }

    /// Waits for the clique's own stream as a program on bare NCCL would: in the driver, and
    /// without hearing from the other ranks.
    pub fn wait_for_own_stream(&self) -> Result<(), Error> {
        let device = &self.communicator.device;
        self.watch.during(None, || {
            let _current = device.enter()?;
            device.synchronize(device.own_stream())
        })
    }

    /// Queues `calls` sums of `count` `f32` values with nothing of ours between them.
    pub fn queue_bare_sums(
        &mut self,
        input: GpuSpan,
        output: GpuSpan,
        count: usize,
        calls: usize,
    ) -> Result<(), Error> {
        self.queue(None, output.stream, |operations| {
            operations.bare_sums(input.address, output.address, count, calls)
        })
    }

    /// Lets this rank's queued work end, and waits until the other ranks have all that it sent.
    pub fn finish(self) {
        if self.control.fork_detector.is_forked() {
            // The threads and the communicator are the parent's.
            std::mem::forget(self);
            return;
        }
        if self.control.has_failed() {
            return;
        }
        let device = &self.communicator.device;
        if self.watch.during(None, || device.synchronize_all()).is_ok() {
            self.watch.linger();
        }
    }
}
