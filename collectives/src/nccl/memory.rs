//! The GPU memory behind a [`Buffer`](crate::Buffer).

use std::sync::Arc;

use super::cuda::{Device, DevicePointer};
use super::watch::Deadline;
use crate::Error;
use crate::tensor::GpuSpan;

/// Memory of our own on a GPU, worked on through that device's own stream.
pub(crate) struct GpuMemory {
    device: Arc<Device>,
    address: DevicePointer,
    bytes: usize,
    deadline: Deadline,
}

impl GpuMemory {
    pub(super) fn new(
        device: &Arc<Device>,
        bytes: usize,
        deadline: Deadline,
    ) -> Result<Self, Error> {
        let _current = device.enter()?;
        let address = device.allocate(bytes)?;
        Ok(Self { device: Arc::clone(device), address, bytes, deadline })
    }

    pub fn span(&self) -> GpuSpan {
        GpuSpan { address: self.address, stream: self.device.own_stream() }
    }

    pub fn upload(&mut self, data: &[u8]) -> Result<(), Error> {
        assert_eq!(data.len(), self.bytes);
        let _current = self.device.enter()?;
        // SAFETY: the memory is as long as `data`.
        unsafe { self.device.upload(self.address, data) }
    }

    pub fn download(&self, data: &mut [u8]) -> Result<(), Error> {
        assert_eq!(data.len(), self.bytes);
        let _current = self.device.enter()?;
        // SAFETY: the memory is as long as `data`.
        unsafe { self.device.download(self.address, data) }
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        let Ok(_current) = self.device.enter() else { return };
        // A failed wait has ended the clique, which reports it.
        let _ = self.deadline.keep(|| self.device.synchronize(self.device.own_stream()));
        // SAFETY: the memory is ours, and nothing is queued on it any more.
        unsafe { self.device.free(self.address) };
    }
}
