//! Builds the fake libraries of `tests/fakes` under the real ones' names.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

pub const NVML: (&str, &str) = ("nvml.c", "libnvidia-ml.so.1");
pub const OLD_NVML: (&str, &str) = ("old_nvml.c", NVML.1);
pub const CUDA: (&str, &str) = ("cuda.c", "libcuda.so.1");
pub const NCCL: (&str, &str) = ("nccl.c", "libnccl.so.2");

pub const OLD_NCCL: (&str, &str) = ("old_nccl.c", NCCL.1);

pub struct Fakes(TempDir);

impl Fakes {
    /// `NCCL` needs `CUDA` before it.
    pub fn build(libraries: &[(&str, &str)]) -> Self {
        let fakes = Self(TempDir::new().unwrap());
        for &(source, name) in libraries {
            let mut cc = Command::new("cc");
            cc.args([
                "-shared",
                "-fPIC",
                "-O1",
                "-pthread",
                "-Wall",
                "-Wextra",
                "-Werror",
                &format!("-Wl,-soname,{name}"),
                "-o",
            ]);
            cc.arg(fakes.path(name))
                .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fakes").join(source));
            cc.args((name == NCCL.1).then(|| fakes.path(CUDA.1)));
            assert!(cc.status().expect("the fakes need a C compiler").success());
        }
        fakes
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The binary, finding these libraries in place of the machine's own.
    pub fn tightknit(&self, arguments: &str, machine: &str) -> Command {
        let mut command = super::tightknit(arguments);
        command
            .env("LD_LIBRARY_PATH", self.0.path())
            .env("FAKE_DIR", self.0.path())
            .env("FAKE_MACHINE", machine)
            .env("TIGHTKNIT_SYSFS", self.path("sys"));
        command
    }
}
