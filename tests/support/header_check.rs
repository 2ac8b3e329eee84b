//! Compares what our bindings assume with NVIDIA's real C headers. The unit tests of the crates
//! that bind NCCL, CUDA and NVML include this file.

use std::fmt::Write as _;
use std::process::Command;

/// Folders with the headers, separated as in `PATH`. `tests/nccl/run` sets it.
const FOLDERS_VARIABLE: &str = "NVIDIA_HEADERS";

/// Has a C program print each expression with `header` included, and compares it with our value.
pub fn assert_header_agrees(header: &str, facts: &[(&str, i64)]) {
    let mut source = format!("#include <stddef.h>\n#include <stdio.h>\n#include <{header}>\n");
    source += "int main(void) {\n";
    for (expression, _) in facts {
        writeln!(source, "printf(\"%lld\\n\", (long long)({expression}));").unwrap();
    }
    source += "}\n";

    let program = std::env::temp_dir().join(format!("tightknit-{header}-{}", std::process::id()));
    let source_file =
        program.with_file_name(format!("tightknit-{}-{header}.c", std::process::id()));
    std::fs::write(&source_file, source).unwrap();
    let folders = std::env::var_os(FOLDERS_VARIABLE).expect("tests/nccl/run names the headers");
    let mut compiler = Command::new("cc");
    for folder in std::env::split_paths(&folders) {
        compiler.arg("-I").arg(folder);
    }
    let compiled = compiler.arg(&source_file).arg("-o").arg(&program).output().unwrap();
    std::fs::remove_file(&source_file).unwrap();
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));

    let output = Command::new(&program).output().unwrap();
    std::fs::remove_file(&program).unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    let values = printed.lines().map(|line| line.parse::<i64>().unwrap());
    let in_header: Vec<(&str, i64)> = facts.iter().map(|fact| fact.0).zip(values).collect();
    assert_eq!(in_header, facts);
}
