//! As much of the CUDA driver as it takes to give NCCL a device, a stream and memory.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr::null;
use std::sync::OnceLock;

use super::{function, load_forever, text};
use crate::Error;
use crate::link::ForkDetector;

type Status = c_int;
// Handles are pointers that only the driver follows.
type Context = usize;
pub(super) type Stream = usize;
pub(super) type DevicePointer = u64;

const SUCCESS: Status = 0;
const NOT_READY: Status = 600;
/// With this flag, our stream does not wait for the program's work on the default stream.
const STREAM_NON_BLOCKING: c_uint = 1;
const NOT_CAPTURING: c_int = 0;

pub(crate) struct Cuda {
    init: unsafe extern "C" fn(c_uint) -> Status,
    error_string: unsafe extern "C" fn(Status, *mut *const c_char) -> Status,
    device_count: unsafe extern "C" fn(*mut c_int) -> Status,
    device: unsafe extern "C" fn(*mut c_int, c_int) -> Status,
    retain_context: unsafe extern "C" fn(*mut Context, c_int) -> Status,
    push_context: unsafe extern "C" fn(Context) -> Status,
    pop_context: unsafe extern "C" fn(*mut Context) -> Status,
    create_stream: unsafe extern "C" fn(*mut Stream, c_uint) -> Status,
    query_stream: unsafe extern "C" fn(Stream) -> Status,
    /// Only programs that capture CUDA graphs need this call.
    capture_status: Option<unsafe extern "C" fn(Stream, *mut c_int) -> Status>,
    destroy_stream: unsafe extern "C" fn(Stream) -> Status,
    allocate: unsafe extern "C" fn(*mut DevicePointer, usize) -> Status,
    free: unsafe extern "C" fn(DevicePointer) -> Status,
    upload: unsafe extern "C" fn(DevicePointer, *const c_void, usize, Stream) -> Status,
    download: unsafe extern "C" fn(*mut c_void, DevicePointer, usize, Stream) -> Status,
    copy: unsafe extern "C" fn(DevicePointer, DevicePointer, usize, Stream) -> Status,
    allocate_on_stream: unsafe extern "C" fn(*mut DevicePointer, usize, Stream) -> Status,
    free_on_stream: unsafe extern "C" fn(DevicePointer, Stream) -> Status,
    synchronize_stream: unsafe extern "C" fn(Stream) -> Status,
    synchronize_context: unsafe extern "C" fn() -> Status,
}

impl Cuda {
    /// Loads and starts the driver, once.
    pub fn load() -> Result<&'static Self, Error> {
        static LOADED: OnceLock<Result<Cuda, Error>> = OnceLock::new();
        LOADED.get_or_init(Self::start).as_ref().map_err(Clone::clone)
    }

    fn start() -> Result<Self, Error> {
        let cuda = Self::open()
            .map_err(|problem| Error::Library { library: "the CUDA driver", problem })?;
        // SAFETY: it takes only flags, which must be 0.
        cuda.check("cuInit", unsafe { (cuda.init)(0) })?;
        Ok(cuda)
    }

    fn open() -> Result<Self, String> {
        let library = load_forever(Path::new("libcuda.so.1"))?;
        // SAFETY: the signatures are those of `cuda.h`, and the library is never unloaded.
        unsafe {
            Ok(Self {
                init: function(library, "cuInit")?,
                error_string: function(library, "cuGetErrorString")?,
                device_count: function(library, "cuDeviceGetCount")?,
                device: function(library, "cuDeviceGet")?,
                retain_context: function(library, "cuDevicePrimaryCtxRetain")?,
                push_context: function(library, "cuCtxPushCurrent_v2")?,
                pop_context: function(library, "cuCtxPopCurrent_v2")?,
                create_stream: function(library, "cuStreamCreate")?,
                query_stream: function(library, "cuStreamQuery")?,
                capture_status: function(library, "cuStreamIsCapturing").ok(),
                destroy_stream: function(library, "cuStreamDestroy_v2")?,
                allocate: function(library, "cuMemAlloc_v2")?,
                free: function(library, "cuMemFree_v2")?,
                upload: function(library, "cuMemcpyHtoDAsync_v2")?,
                download: function(library, "cuMemcpyDtoHAsync_v2")?,
                copy: function(library, "cuMemcpyDtoDAsync_v2")?,
                allocate_on_stream: function(library, "cuMemAllocAsync")?,
                free_on_stream: function(library, "cuMemFreeAsync")?,
                synchronize_stream: function(library, "cuStreamSynchronize")?,
                synchronize_context: function(library, "cuCtxSynchronize")?,
            })
        }
    }

    /// The GPUs that this process can see.
    pub fn device_count(&self) -> Result<usize, Error> {
        let mut count = 0;
        // SAFETY: the driver writes one int.
        self.check("cuDeviceGetCount", unsafe { (self.device_count)(&mut count) })?;
        Ok(count as usize)
    }

    fn check(&self, call: &'static str, status: Status) -> Result<(), Error> {
        if status == SUCCESS {
            return Ok(());
        }
        let mut message = null();
        // SAFETY: the driver writes null or the address of a static C string.
        let message = unsafe {
            (self.error_string)(status, &mut message);
            text(message)
        };
        Err(Error::Gpu { call, problem: format!("{message} (CUDA error {status})") })
    }
}

/// While it lives, our context is the thread's current one. Then the program gets its own back.
pub(super) struct Current(&'static Cuda);

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: it undoes the push that made `self`, and the driver writes one handle.
        unsafe { (self.0.pop_context)(&mut 0) };
    }
}

/// One GPU with a stream of our own.
pub(super) struct Device {
    cuda: &'static Cuda,
    /// The primary context, which a framework in this process may share, so it is never released.
    context: Context,
    stream: Stream,
    fork_detector: ForkDetector,
}

impl Device {
    /// `ordinal` counts among the GPUs that the grant made visible.
    pub fn open(ordinal: usize) -> Result<Self, Error> {
        let cuda = Cuda::load()?;
        let mut device = Self { cuda, context: 0, stream: 0, fork_detector: ForkDetector::new() };
        let ordinal = c_int::try_from(ordinal).unwrap_or(c_int::MAX);
        let mut handle = 0;
        // SAFETY: the driver writes one handle.
        cuda.check("cuDeviceGet", unsafe { (cuda.device)(&mut handle, ordinal) })?;
        // SAFETY: the handle is the driver's own, and the driver writes one context.
        let status = unsafe { (cuda.retain_context)(&mut device.context, handle) };
        cuda.check("cuDevicePrimaryCtxRetain", status)?;
        let _current = device.enter()?;
        // SAFETY: a context is current, and the driver writes one stream.
        let status = unsafe { (cuda.create_stream)(&mut device.stream, STREAM_NON_BLOCKING) };
        cuda.check("cuStreamCreate", status)?;
        Ok(device)
    }

    pub fn own_stream(&self) -> Stream {
        self.stream
    }

    /// Makes the GPU's context current, which the calls on streams and memory below need.
    #[inline]
    pub fn enter(&self) -> Result<Current, Error> {
        if self.fork_detector.is_forked() {
            return Err(Error::Forked);
        }
        // SAFETY: the context is retained for the life of the process.
        self.cuda.check("cuCtxPushCurrent", unsafe { (self.cuda.push_context)(self.context) })?;
        Ok(Current(self.cuda))
    }

    /// Whether what is queued on `stream` goes into a CUDA graph, and does not run now.
    #[inline]
    pub fn is_capturing(&self, stream: Stream) -> bool {
        let Some(capture_status) = self.cuda.capture_status else { return false };
        if stream == self.stream {
            return false;
        }
        let mut capture = NOT_CAPTURING;
        // SAFETY: a tensor vouches that the stream lives, and the driver writes one enum. If the
        // stream is bad, NCCL says so next.
        let status = unsafe { capture_status(stream, &mut capture) };
        status == SUCCESS && capture != NOT_CAPTURING
    }

    pub fn is_idle(&self, stream: Stream) -> Result<bool, Error> {
        // SAFETY: the stream is ours, or a tensor vouches that it lives.
        match unsafe { (self.cuda.query_stream)(stream) } {
            NOT_READY => Ok(false),
            status => self.cuda.check("cuStreamQuery", status).map(|()| true),
        }
    }

    pub fn synchronize(&self, stream: Stream) -> Result<(), Error> {
        // SAFETY: the stream is ours, or a tensor vouches that it lives.
        self.cuda.check("cuStreamSynchronize", unsafe { (self.cuda.synchronize_stream)(stream) })
    }

    /// Waits for every stream, so it needs none of them to be still alive.
    pub fn synchronize_all(&self) -> Result<(), Error> {
        let _current = self.enter()?;
        // SAFETY: it takes nothing but the current context.
        self.cuda.check("cuCtxSynchronize", unsafe { (self.cuda.synchronize_context)() })
    }

    /// Queues a copy between two ranges of this GPU's memory.
    pub fn copy(
        &self,
        to: DevicePointer,
        from: DevicePointer,
        bytes: usize,
        stream: Stream,
    ) -> Result<(), Error> {
        // SAFETY: the one caller passes parts of a checked tensor and of its own scratch memory.
        self.cuda.check("cuMemcpyDtoDAsync", unsafe { (self.cuda.copy)(to, from, bytes, stream) })
    }

    /// Lends `work` memory that lasts until `stream` has done what `work` queues.
    pub fn with_scratch(
        &self,
        bytes: usize,
        stream: Stream,
        work: impl FnOnce(DevicePointer) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut scratch = 0;
        // SAFETY: the driver writes one address, and a tensor vouches for the stream.
        let status = unsafe { (self.cuda.allocate_on_stream)(&mut scratch, bytes, stream) };
        self.cuda.check("cuMemAllocAsync", status)?;
        let outcome = work(scratch);
        // SAFETY: it was allocated above, and is freed after all that uses it on the stream.
        let status = unsafe { (self.cuda.free_on_stream)(scratch, stream) };
        outcome?;
        self.cuda.check("cuMemFreeAsync", status)
    }

    pub fn allocate(&self, bytes: usize) -> Result<DevicePointer, Error> {
        let mut address = 0;
        // SAFETY: the driver writes one address. It refuses a size of 0.
        let status = unsafe { (self.cuda.allocate)(&mut address, bytes.max(1)) };
        self.cuda.check("cuMemAlloc", status)?;
        Ok(address)
    }

    /// # Safety
    /// `address` must come from `allocate`, and nothing may be queued on it or use it later.
    pub unsafe fn free(&self, address: DevicePointer) {
        // SAFETY: the caller vouches for the address.
        unsafe { (self.cuda.free)(address) };
    }

    /// Copies `data` to the GPU through our own stream, and waits for the copy.
    ///
    /// # Safety
    /// `to` must have room for `data`.
    pub unsafe fn upload(&self, to: DevicePointer, data: &[u8]) -> Result<(), Error> {
        if !data.is_empty() {
            let from = data.as_ptr().cast();
            // SAFETY: the caller vouches for `to`, and `data` outlives the wait below.
            let status = unsafe { (self.cuda.upload)(to, from, data.len(), self.stream) };
            self.cuda.check("cuMemcpyHtoDAsync", status)?;
        }
        self.synchronize(self.stream)
    }

    /// Fills `data` from the GPU through our own stream, and waits for the copy.
    ///
    /// # Safety
    /// `from` must hold as many bytes as `data`.
    pub unsafe fn download(&self, from: DevicePointer, data: &mut [u8]) -> Result<(), Error> {
        if !data.is_empty() {
            let to = data.as_mut_ptr().cast();
            // SAFETY: the caller vouches for `from`, and `data` outlives the wait below.
            let status = unsafe { (self.cuda.download)(to, from, data.len(), self.stream) };
            self.cuda.check("cuMemcpyDtoHAsync", status)?;
        }
        self.synchronize(self.stream)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.stream == 0 {
            return;
        }
        let Ok(_current) = self.enter() else { return };
        // SAFETY: the stream is ours and is not used again.
        unsafe { (self.cuda.destroy_stream)(self.stream) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nccl::header_check::assert_header_agrees;

    #[test]
    #[ignore = "needs NVIDIA's headers; tests/nccl/run installs them"]
    fn our_types_and_numbers_are_those_of_cuda_h() {
        let facts = [
            ("sizeof(CUresult)", size_of::<Status>() as i64),
            ("sizeof(CUcontext)", size_of::<Context>() as i64),
            ("sizeof(CUstream)", size_of::<Stream>() as i64),
            ("sizeof(CUdeviceptr)", size_of::<DevicePointer>() as i64),
            ("sizeof(CUdevice)", size_of::<c_int>() as i64),
            ("sizeof(CUstreamCaptureStatus)", size_of::<c_int>() as i64),
            ("CUDA_SUCCESS", SUCCESS.into()),
            ("CUDA_ERROR_NOT_READY", NOT_READY.into()),
            ("CU_STREAM_NON_BLOCKING", STREAM_NON_BLOCKING.into()),
            ("CU_STREAM_CAPTURE_STATUS_NONE", NOT_CAPTURING.into()),
        ];
        assert_header_agrees("cuda.h", &facts);
    }
}
