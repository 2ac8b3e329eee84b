//! The limits that both the readers and their error messages name.

/// The largest input that any reader takes.
pub const MAX_INPUT_BYTES: usize = 8 << 20;

/// The most NVLinks between two GPUs. Default weights still differ at this count.
pub(crate) const MAX_NVLINKS: u8 = 200;
