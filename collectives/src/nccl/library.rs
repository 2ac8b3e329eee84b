//! The NCCL calls that we use, as `nccl.h` declares them.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::Library;

use super::cuda::{DevicePointer, Stream};
use super::locate::{self, FILE_NAME, PATH_VARIABLE};
use super::{function, load_forever, text};
use crate::Error;

pub(super) type Status = c_int;
pub(super) type Comm = *mut c_void;
/// Input, output, count, type, and an operator or a root.
type Exchange =
    unsafe extern "C" fn(DevicePointer, DevicePointer, usize, c_int, c_int, Comm, Stream) -> Status;
/// Data, count, type and peer.
type Transfer = unsafe extern "C" fn(DevicePointer, usize, c_int, c_int, Comm, Stream) -> Status;

pub(super) const SUCCESS: Status = 0;
pub(super) const IN_PROGRESS: Status = 7;
/// 2.14.0, the first version that can start without blocking.
const OLDEST_VERSION: c_int = 21400;
const CONFIG_MAGIC: c_uint = 0xCAFE_BEEF;
const CONFIG_UNSET: c_int = c_int::MIN;

/// What lets the ranks of one generation find each other in NCCL. Treat it as a secret.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct NcclId([u8; 128]);

impl NcclId {
    /// The bytes of NCCL's `ncclUniqueId`.
    pub fn as_bytes(&self) -> &[u8; 128] {
        &self.0
    }

    pub(crate) fn from_hex(text: &str) -> Option<Self> {
        hex::decode(text).ok()?.try_into().ok().map(Self)
    }
}

impl fmt::Debug for NcclId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("NcclId(..)")
    }
}

/// `ncclConfig_t` as of 2.14. Later versions go by `size` and `version` and default the rest.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// Padding in 2.14, and a field in later versions, to which this value means "not set".
    unset: c_int,
}

impl Config {
    /// For a communicator whose calls return once their work is queued.
    pub fn blocking() -> Self {
        Self { blocking: 1, ..Self::non_blocking() }
    }

    /// For a communicator whose calls return at once, and go on in a thread of NCCL's.
    pub fn non_blocking() -> Self {
        Self {
            size: size_of::<Self>(),
            magic: CONFIG_MAGIC,
            version: OLDEST_VERSION as c_uint,
            blocking: 0,
            unset: CONFIG_UNSET,
        }
    }
}

/// The NCCL library of this process.
#[derive(Debug)]
pub struct Nccl {
    path: PathBuf,
    version: c_int,
    get_unique_id: unsafe extern "C" fn(*mut NcclId) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    last_error: unsafe extern "C" fn(Comm) -> *const c_char,
    pub(super) init_rank:
        unsafe extern "C" fn(*mut Comm, c_int, NcclId, c_int, *mut Config) -> Status,
    pub(super) async_error: unsafe extern "C" fn(Comm, *mut Status) -> Status,
    pub(super) split:
        Option<unsafe extern "C" fn(Comm, c_int, c_int, *mut Comm, *mut Config) -> Status>,
    pub(super) revoke: Option<unsafe extern "C" fn(Comm, c_int) -> Status>,
    pub(super) all_reduce: Exchange,
    pub(super) reduce: unsafe extern "C" fn(
        DevicePointer,
        DevicePointer,
        usize,
        c_int,
        c_int,
        c_int,
        Comm,
        Stream,
    ) -> Status,
    pub(super) broadcast: Exchange,
    pub(super) all_gather:
        unsafe extern "C" fn(DevicePointer, DevicePointer, usize, c_int, Comm, Stream) -> Status,
    pub(super) reduce_scatter: Exchange,
    pub(super) send: Transfer,
    pub(super) receive: Transfer,
    pub(super) group_start: unsafe extern "C" fn() -> Status,
    pub(super) group_end: unsafe extern "C" fn() -> Status,
    pub(super) abort: unsafe extern "C" fn(Comm) -> Status,
}

impl Nccl {
    /// Loads `libnccl.so.2`, once. It takes `TIGHTKNIT_NCCL_LIBRARY` if that is set, or else the
    /// first of: the library that the process has loaded already, an installed `nvidia-nccl` wheel,
    /// and the system's library. It needs no GPU.
    pub fn load() -> Result<&'static Self, Error> {
        static LOADED: OnceLock<Result<Nccl, Error>> = OnceLock::new();
        LOADED.get_or_init(Self::search).as_ref().map_err(Clone::clone)
    }

    /// Has [`load`](Self::load) look for a wheel in these package folders alone. The Python package
    /// passes those of its own interpreter.
    pub fn set_python_folders(folders: Vec<PathBuf>) {
        locate::set_python_folders(folders);
    }

    fn search() -> Result<Self, Error> {
        let mut faults = Vec::new();
        for path in locate::candidates() {
            match Self::open(&path) {
                Ok(nccl) => {
                    line_buffer_c_stdout();
                    return Ok(nccl);
                }
                Err(fault) => faults.push(fault),
            }
        }
        let problem = format!(
            "{}; run `pip install nvidia-nccl-cu12` (or -cu13), or set {PATH_VARIABLE} to a \
             {FILE_NAME}",
            faults.join("; ")
        );
        Err(Error::Library { library: "NCCL", problem })
    }

    fn open(path: &Path) -> Result<Self, String> {
        let library = load_forever(path)?;
        Self::bind(library, path).map_err(|fault| format!("{}: {fault}", path.display()))
    }

    fn bind(library: &'static Library, path: &Path) -> Result<Self, String> {
        let mut version = 0;
        // SAFETY: the signature is that of `nccl.h`, and NCCL writes one int.
        unsafe {
            let get_version: unsafe extern "C" fn(*mut c_int) -> Status =
                function(library, "ncclGetVersion")?;
            get_version(&mut version);
        }
        if version < OLDEST_VERSION {
            return Err("it is older than NCCL 2.14".to_owned());
        }
        // SAFETY: the signatures are those of `nccl.h`, and the library is never unloaded.
        unsafe {
            Ok(Self {
                path: path.into(),
                version,
                get_unique_id: function(library, "ncclGetUniqueId")?,
                error_string: function(library, "ncclGetErrorString")?,
                last_error: function(library, "ncclGetLastError")?,
                init_rank: function(library, "ncclCommInitRankConfig")?,
                async_error: function(library, "ncclCommGetAsyncError")?,
                split: function(library, "ncclCommSplit").ok(),
                revoke: function(library, "ncclCommRevoke").ok(),
                all_reduce: function(library, "ncclAllReduce")?,
                reduce: function(library, "ncclReduce")?,
                broadcast: function(library, "ncclBroadcast")?,
                all_gather: function(library, "ncclAllGather")?,
                reduce_scatter: function(library, "ncclReduceScatter")?,
                send: function(library, "ncclSend")?,
                receive: function(library, "ncclRecv")?,
                group_start: function(library, "ncclGroupStart")?,
                group_end: function(library, "ncclGroupEnd")?,
                abort: function(library, "ncclCommAbort")?,
            })
        }
    }

    /// The name or path that it was loaded by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its version, such as `2.30.7`.
    pub fn version(&self) -> String {
        format!("{}.{}.{}", self.version / 10_000, self.version / 100 % 100, self.version % 100)
    }

    /// Makes an id. Each keeps a thread and a socket in this process until its ranks have used it.
    pub fn unique_id(&self) -> Result<NcclId, Error> {
        let mut id = NcclId([0; 128]);
        // SAFETY: NCCL writes the 128 bytes of one id.
        let status = unsafe { (self.get_unique_id)(&mut id) };
        self.is_done("ncclGetUniqueId", status)?;
        Ok(id)
    }

    /// Whether a call has finished, as opposed to being in progress.
    pub(super) fn is_done(&self, call: &'static str, status: Status) -> Result<bool, Error> {
        if let SUCCESS | IN_PROGRESS = status {
            return Ok(status == SUCCESS);
        }
        // SAFETY: it returns a static C string.
        let kind = unsafe { text((self.error_string)(status)) };
        // SAFETY: it returns a static C string, and ignores the communicator.
        let detail = unsafe { text((self.last_error)(std::ptr::null_mut())) };
        let problem = if detail.is_empty() { kind } else { format!("{kind}: {detail}") };
        Err(Error::Gpu { call, problem })
    }
}

/// Makes C's `stdout`, to which NCCL logs, write each line as it comes. On a pipe it would write
/// in blocks, so the program's own output would land in the middle of a line, and a rank that is
/// killed would lose the end of its log.
fn line_buffer_c_stdout() {
    unsafe extern "C" {
        static stdout: *mut nix::libc::FILE;
    }
    // SAFETY: `stdout` is the C library's own stream, which both calls lock. With a null buffer,
    // only the mode changes.
    unsafe {
        nix::libc::fflush(stdout);
        nix::libc::setvbuf(stdout, std::ptr::null_mut(), nix::libc::_IOLBF, 0);
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;
    use crate::nccl::header_check::assert_header_agrees;
    use crate::{DataType, ReduceOp};

    #[test]
    #[ignore = "needs NVIDIA's headers; tests/nccl/run installs them"]
    fn our_layouts_and_numbers_are_those_of_nccl_h() {
        let facts = [
            ("sizeof(ncclUniqueId)", size_of::<NcclId>() as i64),
            ("sizeof(ncclResult_t)", size_of::<Status>() as i64),
            ("sizeof(ncclComm_t)", size_of::<Comm>() as i64),
            ("sizeof(ncclDataType_t)", size_of::<c_int>() as i64),
            ("sizeof(ncclRedOp_t)", size_of::<c_int>() as i64),
            ("offsetof(ncclConfig_t, size)", offset_of!(Config, size) as i64),
            ("offsetof(ncclConfig_t, magic)", offset_of!(Config, magic) as i64),
            ("offsetof(ncclConfig_t, version)", offset_of!(Config, version) as i64),
            ("offsetof(ncclConfig_t, blocking)", offset_of!(Config, blocking) as i64),
            ("offsetof(ncclConfig_t, cgaClusterSize)", offset_of!(Config, unset) as i64),
            ("offsetof(ncclConfig_t, minCTAs)", size_of::<Config>() as i64),
            ("((ncclConfig_t)NCCL_CONFIG_INITIALIZER).magic", CONFIG_MAGIC.into()),
            ("NCCL_CONFIG_UNDEF_INT", CONFIG_UNSET.into()),
            ("NCCL_VERSION(2, 14, 0)", OLDEST_VERSION.into()),
            ("ncclSuccess", SUCCESS.into()),
            ("ncclInProgress", IN_PROGRESS.into()),
            ("ncclUint8", DataType::U8 as i64),
            ("ncclInt32", DataType::I32 as i64),
            ("ncclInt64", DataType::I64 as i64),
            ("ncclFloat16", DataType::F16 as i64),
            ("ncclFloat32", DataType::F32 as i64),
            ("ncclFloat64", DataType::F64 as i64),
            ("ncclBfloat16", DataType::Bf16 as i64),
            ("ncclSum", ReduceOp::Sum as i64),
            ("ncclProd", ReduceOp::Product as i64),
            ("ncclMax", ReduceOp::Max as i64),
            ("ncclMin", ReduceOp::Min as i64),
            ("ncclAvg", ReduceOp::Average as i64),
        ];
        assert_header_agrees("nccl.h", &facts);
    }
}
