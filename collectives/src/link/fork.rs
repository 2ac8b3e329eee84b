//! Closes a clique's sockets in every forked child.
//!
//! Data loaders fork without `exec`. A child that kept the sockets would hide its rank's death.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use nix::libc;

/// The descriptors to close in a child: a bit for each, up to the kernel's usual ceiling. It is
/// made of atomics because a fork handler may take no lock.
static CLOSE_ON_FORK: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
/// How many words at the start of `CLOSE_ON_FORK` may have a bit set.
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);
/// Rises by one in each forked child.
static FORK_COUNT: AtomicU64 = AtomicU64::new(0);

const WORD_BITS: usize = u64::BITS as usize;

/// Tells the process that made it from that process's forked children.
#[derive(Clone, Copy)]
pub(crate) struct ForkDetector {
    fork_count: u64,
}

impl ForkDetector {
    pub fn new() -> Self {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| {
            // SAFETY: the handler uses only atomics and `close`, which are safe after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(after_fork_in_child)) };
        });
        Self { fork_count: FORK_COUNT.load(Relaxed) }
    }

    /// Whether this process is a fork of the one that made the detector.
    #[inline]
    pub fn is_forked(self) -> bool {
        FORK_COUNT.load(Relaxed) != self.fork_count
    }
}

/// Has every forked child close `descriptor`. In a child, its owner must neither use nor close it.
pub(super) fn close_on_fork(descriptor: RawFd) {
    let index = descriptor as usize / WORD_BITS;
    if let Some(word) = CLOSE_ON_FORK.get(index) {
        WORDS_IN_USE.fetch_max(index + 1, SeqCst);
        word.fetch_or(mask_of(descriptor), SeqCst);
    }
}

/// Undoes `close_on_fork`.
pub(super) fn keep_on_fork(descriptor: RawFd) {
    if let Some(word) = CLOSE_ON_FORK.get(descriptor as usize / WORD_BITS) {
        word.fetch_and(!mask_of(descriptor), SeqCst);
    }
}

fn mask_of(descriptor: RawFd) -> u64 {
    1 << (descriptor as usize % WORD_BITS)
}

extern "C" fn after_fork_in_child() {
    FORK_COUNT.fetch_add(1, SeqCst);
    for (index, word) in CLOSE_ON_FORK[..WORDS_IN_USE.load(SeqCst)].iter().enumerate() {
        let bits = word.swap(0, SeqCst);
        for bit in 0..WORD_BITS {
            let descriptor = (index * WORD_BITS + bit) as RawFd;
            if bits & mask_of(descriptor) != 0 {
                // SAFETY: the descriptor's owner sees that it is forked, and never touches it
                // again.
                unsafe { libc::close(descriptor) };
            }
        }
    }
}
