//! `tightknit backup`: saves the state of a running service to a file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::failure::Failure;
use crate::{input, output, service};

#[derive(clap::Args)]
pub struct Args {
    /// Where to write the backup, readable only by you since it has the cliques' secrets; `-` is
    /// standard output
    file: PathBuf,
    /// The service [default: $TIGHTKNIT_URL, or else http://127.0.0.1:7450]
    #[arg(long, value_name = "URL")]
    service: Option<String>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let backup = service::client(args.service.as_deref())?.backup()?;
    let path = args.file.as_path();
    let cannot_write = |error| Failure::failed(format!("cannot write {}: {error}", path.display()));
    if input::is_standard_stream(path) {
        return io::stdout().write_all(&backup).map_err(cannot_write);
    }
    write_atomically(path, &backup).map_err(cannot_write)?;
    output::line(format!("Wrote {} bytes to {}.", backup.len(), path.display()))
}

/// Writes a draft and renames it, so that an older backup stays until the new one is on disk.
fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A pipe or a device is written to, and not replaced.
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return fs::write(path, bytes);
    }
    let draft_path = path.with_added_extension(format!("{}.new", std::process::id()));
    let draft = File::options().write(true).create_new(true).mode(0o600).open(&draft_path)?;
    let outcome = write_and_sync(draft, bytes).and_then(|()| fs::rename(&draft_path, path));
    if outcome.is_err() {
        let _ = fs::remove_file(&draft_path);
    }
    outcome
}

fn write_and_sync(mut file: File, bytes: &[u8]) -> io::Result<()> {
    file.write_all(bytes)?;
    file.sync_all()
}
