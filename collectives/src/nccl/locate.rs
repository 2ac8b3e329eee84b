//! Where `libnccl.so.2` may be.
//!
//! A process has one library of that name, whoever loads it first. PyTorch needs the version in
//! the wheel that it was installed with, so a wheel comes before the system's library.

use std::env;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use libloading::os::unix::{Library, RTLD_LAZY};

pub(super) const PATH_VARIABLE: &str = "TIGHTKNIT_NCCL_LIBRARY";
pub(super) const FILE_NAME: &str = "libnccl.so.2";
const PATH_IN_WHEEL: &str = "nvidia/nccl/lib/libnccl.so.2";
const PYTHON_TIMEOUT: Duration = Duration::from_secs(10);

/// The package folders of the Python that this library is loaded into, if it is.
static OWN_PYTHON_FOLDERS: Mutex<Option<Vec<PathBuf>>> = Mutex::new(None);

pub(super) fn set_python_folders(folders: Vec<PathBuf>) {
    *OWN_PYTHON_FOLDERS.lock().unwrap_or_else(PoisonError::into_inner) = Some(folders);
}

/// The libraries to try, in order.
pub(super) fn candidates() -> Vec<PathBuf> {
    if let Some(path) = env::var_os(PATH_VARIABLE).filter(|path| !path.is_empty()) {
        return vec![path.into()];
    }
    let mut candidates = Vec::new();
    if !is_loaded() {
        candidates.extend(find_wheel());
    }
    // The bare name gives the library that is loaded already, or else the system's.
    candidates.push(FILE_NAME.into());
    candidates
}

fn is_loaded() -> bool {
    // SAFETY: with RTLD_NOLOAD nothing is loaded, so no initialiser runs.
    unsafe { Library::open(Some(FILE_NAME), RTLD_LAZY | nix::libc::RTLD_NOLOAD) }.is_ok()
}

fn find_wheel() -> Option<PathBuf> {
    if let Some(folders) = &*OWN_PYTHON_FOLDERS.lock().unwrap_or_else(PoisonError::into_inner) {
        return wheel_in(folders);
    }
    // Starting a Python takes time, so the variables that name one are tried first.
    wheel_in(&folders_from_variables())
        .or_else(|| wheel_in(&ask_python("python3")?))
        .or_else(|| wheel_in(&ask_python("python")?))
}

fn wheel_in(folders: &[PathBuf]) -> Option<PathBuf> {
    // A relative folder would let the working directory supply code.
    let absolute = folders.iter().filter(|folder| folder.is_absolute());
    absolute.map(|folder| folder.join(PATH_IN_WHEEL)).find(|path| path.is_file())
}

/// Package folders in Python's own order: `PYTHONPATH`, then the active environment.
fn folders_from_variables() -> Vec<PathBuf> {
    let mut folders = Vec::new();
    if let Some(path) = env::var_os("PYTHONPATH") {
        folders.extend(env::split_paths(&path));
    }
    for variable in ["VIRTUAL_ENV", "CONDA_PREFIX"] {
        if let Some(prefix) = env::var_os(variable) {
            folders.extend(site_packages(Path::new(&prefix)));
        }
    }
    folders
}

fn site_packages(prefix: &Path) -> Vec<PathBuf> {
    let Ok(versions) = fs::read_dir(prefix.join("lib")) else { return Vec::new() };
    let mut folders: Vec<PathBuf> =
        versions.flatten().map(|version| version.path().join("site-packages")).collect();
    folders.sort();
    folders
}

/// Asks a Python on `PATH` where it finds packages.
fn ask_python(python: &str) -> Option<Vec<PathBuf>> {
    let mut command = Command::new(python);
    command.args(["-c", "import sys; print('\\n'.join(sys.path))"]);
    command.stdin(Stdio::null()).stderr(Stdio::null()).stdout(Stdio::piped());
    let mut child = command.spawn().ok()?;
    // The child is polled, because a library must not take SIGCHLD from the program that loads it.
    let deadline = Instant::now() + PYTHON_TIMEOUT;
    while child.try_wait().ok()?.is_none() {
        if Instant::now() >= deadline {
            child.kill().ok()?;
            child.wait().ok()?;
            return None;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let mut folders = String::new();
    child.stdout?.read_to_string(&mut folders).ok()?;
    Some(folders.lines().map(PathBuf::from).collect())
}
