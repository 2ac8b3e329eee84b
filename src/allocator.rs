//! The memory allocator, and the settings that keep a service within a limit such as `ulimit -v`.

use std::ffi::c_long;

use libmimalloc_sys::{mi_option_set, mi_option_t};

/// With glibc's allocator, the service's writer spends a third of its time finding free memory.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// `mi_option_arena_max_object_size` in `mimalloc.h`. The bindings have no name for it.
const ARENA_MAX_OBJECT_SIZE: mi_option_t = 45;
/// The largest block that goes in an arena. A larger one is mapped by itself, and unmapped when
/// it is freed.
const MAX_ARENA_BLOCK_KIB: c_long = 4 << 10;

/// Keeps large blocks out of mimalloc's arenas. An arena is never unmapped, and the buffers of one
/// parse leave gaps in it that the next cannot use, so files of 8 MiB could use up 1 GiB.
///
/// Call this before a second thread is started.
#[allow(unsafe_code)]
pub fn map_large_blocks_directly() {
    // SAFETY: `mi_option_set` takes two integers, and no other thread is there to read the option.
    unsafe { mi_option_set(ARENA_MAX_OBJECT_SIZE, MAX_ARENA_BLOCK_KIB) };
}

/// Keeps glibc from mapping 64 MiB for each thread. Our own memory comes from mimalloc, but every
/// thread calls `malloc` as it starts.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
pub fn share_one_malloc_arena() {
    // SAFETY: `mallopt` takes two integers, and locks the allocator while it changes the setting.
    unsafe { nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1) };
}

#[cfg(not(target_env = "gnu"))]
pub fn share_one_malloc_arena() {}
