//! NCCL and the CUDA driver, loaded at run time and bound by hand so that errors are values.
#![allow(unsafe_code)]

mod communicator;
mod cuda;
mod gpu;
#[cfg(test)]
#[path = "../../../tests/support/header_check.rs"]
mod header_check;
mod library;
mod locate;
mod memory;
mod operations;
mod wait;
mod watch;

use std::ffi::{CStr, c_char};

use libloading::Library;

pub(crate) use cuda::Cuda;
pub(crate) use gpu::Gpu;
pub use library::{Nccl, NcclId};
pub(crate) use memory::GpuMemory;

/// Looks a function up.
///
/// # Safety
/// `F` must be the function's C signature, and `library` must never be unloaded.
unsafe fn function<F: Copy>(library: &Library, name: &str) -> Result<F, String> {
    // SAFETY: the caller vouches for the type and for the library's life.
    unsafe { library.get::<F>(name) }
        .map(|symbol| *symbol)
        .map_err(|_| format!("it has no function {name}"))
}

/// Copies a message that a library owns.
///
/// # Safety
/// `message` must be null or a C string.
unsafe fn text(message: *const c_char) -> String {
    if message.is_null() {
        return String::new();
    }
    // SAFETY: it is not null, so the caller vouches that it is a C string.
    unsafe { CStr::from_ptr(message) }.to_string_lossy().trim().to_owned()
}

/// Loads a library for the rest of the process, since NCCL and CUDA keep threads that outlive our
/// handles.
fn load_forever(path: &std::path::Path) -> Result<&'static Library, String> {
    // SAFETY: loading runs the library's initialisers, which is the point of asking for it.
    let library = unsafe { Library::new(path.as_os_str()) }.map_err(|error| {
        std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
    })?;
    Ok(Box::leak(Box::new(library)))
}
