//! The traces that are not in the repository.

use std::path::{Path, PathBuf};

/// A file of the public data, if that is at hand.
pub fn read(name: &str) -> Option<Vec<u8>> {
    let beside_repository = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared");
    let root = std::env::var_os("TIGHTKNIT_PUBLIC_DATA");
    let path = root.map_or_else(beside_repository, PathBuf::from).join(name);
    let warn = |error: &std::io::Error| {
        eprintln!("{} is left out: {error}; set TIGHTKNIT_PUBLIC_DATA", path.display());
    };
    std::fs::read(&path).inspect_err(warn).ok()
}
