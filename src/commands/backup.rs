//! `backup` and `restore`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use tightknit_api::Error;

use super::storage::StorageArgs;
use crate::failure::Failure;
use crate::output::{self, counted};
use crate::{input, service};

const MAX_BACKUP_BYTES: usize = 4 << 30;

#[derive(clap::Args)]
pub struct BackupArgs {
    /// Where to write it, readable only by you since it has the cliques' secrets; `-` is standard output
    file: PathBuf,
    /// The service [default: $TIGHTKNIT_URL, or else http://127.0.0.1:7450]
    #[arg(long, value_name = "URL")]
    service: Option<String>,
}

#[derive(clap::Args)]
#[command(
    after_help = "Later grants may still be running, so each node takes no job until its agent reports or `nodes confirm` vouches for it."
)]
pub struct RestoreArgs {
    /// What `backup` wrote; `-` is standard input
    file: PathBuf,
    /// Write over a store that has state
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    storage: StorageArgs,
}

pub fn backup(BackupArgs { file, service }: BackupArgs) -> Result<(), Failure> {
    let backup = service::client(service.as_deref())?.backup()?;
    let is_stream = file == Path::new("-");
    let written =
        if is_stream { io::stdout().write_all(&backup) } else { write_whole(&file, &backup) };
    written
        .map_err(|error| Failure::failed(format!("cannot write {}: {error}", file.display())))?;
    if is_stream {
        Ok(())
    } else {
        output::line(format!("Wrote {} bytes to {}.", backup.len(), file.display()))
    }
}

/// An older backup under the same name stays until the new one is on disk.
fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if path.metadata().is_ok_and(|old| !old.is_file()) {
        return fs::write(path, bytes);
    }
    let draft = path.with_added_extension(format!("{}.new", std::process::id()));
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let written = file
        .write_all(bytes)
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| drop(fs::remove_file(&draft)))
}

pub fn restore(RestoreArgs { file, replace, storage }: RestoreArgs) -> Result<(), Failure> {
    let nodes = tightknit_api::restore(
        &storage.storage()?,
        &input::read_up_to(&file, MAX_BACKUP_BYTES)?,
        replace,
    );
    let nodes = nodes.map_err(|error| {
        if let Error::Settings(_) = error {
            input::in_file(&file, error)
        } else {
            Failure::bad_input(error)
        }
    })?;
    output::line(format!(
        "Restored {}. Each takes no job until its agent reports, or `tightknit nodes confirm` vouches for it.",
        counted(nodes, "node")
    ))
}
