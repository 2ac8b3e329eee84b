//! Builds the fake libraries of `tests/fakes` under the real ones' names.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

/// Each is the source file and the name of the library.
pub const NVML: (&str, &str) = ("nvml.c", "libnvidia-ml.so.1");
pub const OLD_NVML: (&str, &str) = ("old_nvml.c", NVML.1);
pub const CUDA: (&str, &str) = ("cuda.c", "libcuda.so.1");
pub const NCCL: (&str, &str) = ("nccl.c", "libnccl.so.2");
pub const OLD_NCCL: (&str, &str) = ("old_nccl.c", NCCL.1);

pub const IMEX_CHANNEL: &str = "dev/nvidia-caps-imex-channels/channel0";

pub struct Fakes {
    folder: TempDir,
    uuid_suffix: String,
}

impl Fakes {
    /// `NCCL` needs `CUDA` before it.
    pub fn build(libraries: &[(&str, &str)]) -> Self {
        let fakes = Self { folder: TempDir::new().unwrap(), uuid_suffix: String::new() };
        fs::create_dir_all(fakes.path(IMEX_CHANNEL).parent().unwrap()).unwrap();
        fs::write(fakes.path(IMEX_CHANNEL), "").unwrap();
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fakes");
        for &(source, name) in libraries {
            let mut cc = Command::new("cc");
            cc.args(["-shared", "-fPIC", "-O1", "-pthread", "-Wall", "-Wextra", "-Werror"]);
            cc.arg(format!("-Wl,-soname,{name}")).arg("-o").arg(fakes.path(name));
            cc.arg(sources.join(source));
            if name == NCCL.1 {
                cc.arg(fakes.path(CUDA.1));
            }
            assert!(cc.status().expect("the fakes need a C compiler").success());
        }
        fakes
    }

    /// Gives the GPUs UUIDs of their own, so that locking them holds up no other test.
    pub fn with_own_uuids(mut self) -> Self {
        self.uuid_suffix = format!("-{:x}", fastrand::u64(..));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Stages a state of the fake NVML, as `tests/fakes/nvml.c` lists them.
    pub fn stage(&self, name: &str, content: &str) {
        // The file appears whole, since the fake may read it at any moment.
        let draft = self.path("draft");
        fs::write(&draft, content).unwrap();
        fs::rename(draft, self.path(name)).unwrap();
    }

    pub fn unstage(&self, name: &str) {
        fs::remove_file(self.path(name)).unwrap();
    }

    /// The binary, finding these libraries in place of the machine's own.
    pub fn tightknit(&self, arguments: &str, machine: &str) -> Command {
        let mut command = super::tightknit(arguments);
        command
            .env("LD_LIBRARY_PATH", self.folder.path())
            .env("FAKE_DIR", self.folder.path())
            .env("FAKE_MACHINE", machine)
            .env("FAKE_UUID_SUFFIX", &self.uuid_suffix)
            .env("TIGHTKNIT_SYSFS", self.path("sys"))
            .env("TIGHTKNIT_PROCFS", self.path("proc"))
            .env("TIGHTKNIT_DEVFS", self.path("dev"));
        command
    }
}
