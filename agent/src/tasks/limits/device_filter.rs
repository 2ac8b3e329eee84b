//! Denies device files to a cgroup of version 2, which takes that rule only as a BPF program.
//!
//! The libraries that load such programs need libbpf and libelf, and building us must need only a C
//! compiler. The numbers here are those of the kernel's `linux/bpf.h`.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::libc;

const PROG_LOAD: libc::c_long = 5;
const PROG_ATTACH: libc::c_long = 8;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_TYPE_CGROUP_DEVICE: u32 = 6;
/// The programs of the cgroup's ancestors hold too.
const ALLOW_MULTI: u32 = 2;
const CHARACTER_DEVICE: i32 = 2;

// Where the kernel puts the facts of an access, and the part of the first that is the device's type.
const ACCESS_OFFSET: i16 = 0;
const MAJOR_OFFSET: i16 = 4;
const MINOR_OFFSET: i16 = 8;
const TYPE_MASK: i32 = 0xffff;

#[repr(C)]
struct Instruction {
    code: u8,
    /// The source register in the high four bits, and the destination in the low four.
    registers: u8,
    offset: i16,
    value: i32,
}

/// Register 1 points to the facts of the access, register 2 is our one variable, and register 0 is
/// the result. A jump skips `offset` instructions.
impl Instruction {
    fn load(offset: i16) -> Self {
        Self { code: 0x61, registers: 0x12, offset, value: 0 }
    }

    fn mask(value: i32) -> Self {
        Self { code: 0x57, registers: 0x02, offset: 0, value }
    }

    fn skip_unless_equal(value: i32, offset: i16) -> Self {
        Self { code: 0x55, registers: 0x02, offset, value }
    }

    fn skip_if_equal(value: i32, offset: i16) -> Self {
        Self { code: 0x15, registers: 0x02, offset, value }
    }

    fn answer(is_allowed: bool) -> [Self; 2] {
        let set_result = Self { code: 0xb7, registers: 0, offset: 0, value: is_allowed.into() };
        let exit = Self { code: 0x95, registers: 0, offset: 0, value: 0 };
        [set_result, exit]
    }
}

#[repr(C)]
struct LoadRequest {
    program_type: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
}

#[repr(C)]
struct AttachRequest {
    cgroup: u32,
    program: u32,
    attach_type: u32,
    flags: u32,
}

/// Keeps the processes of a cgroup from the character devices of these numbers, of which there must
/// be at least one. The rule lasts as long as the cgroup.
#[allow(unsafe_code)]
pub(super) fn deny(cgroup: &Path, major: u32, minors: &[u32]) -> io::Result<()> {
    let instructions = program(major, minors);
    let load = LoadRequest {
        program_type: PROG_TYPE_CGROUP_DEVICE,
        instruction_count: instructions.len() as u32,
        instructions: instructions.as_ptr() as u64,
        license: c"Apache-2.0".as_ptr() as u64,
    };
    // SAFETY: the request has the kernel's layout, and what it points to outlives the call.
    let loaded =
        unsafe { libc::syscall(libc::SYS_bpf, PROG_LOAD, &raw const load, size_of_val(&load)) };
    let descriptor = Errno::result(loaded)? as i32;
    // SAFETY: the call has returned a new descriptor, which nothing else owns.
    let program = unsafe { OwnedFd::from_raw_fd(descriptor) };

    let cgroup = File::open(cgroup)?;
    let attach = AttachRequest {
        cgroup: cgroup.as_raw_fd() as u32,
        program: program.as_raw_fd() as u32,
        attach_type: ATTACH_TYPE_CGROUP_DEVICE,
        flags: ALLOW_MULTI,
    };
    // SAFETY: the request has the kernel's layout, and holds only numbers.
    let attached = unsafe {
        libc::syscall(libc::SYS_bpf, PROG_ATTACH, &raw const attach, size_of_val(&attach))
    };
    Errno::result(attached)?;
    Ok(())
}

/// The checks, then the answer that allows, then the one that denies.
fn program(major: u32, minors: &[u32]) -> Vec<Instruction> {
    let count = minors.len() as i16;
    let mut program = vec![
        Instruction::load(ACCESS_OFFSET),
        Instruction::mask(TYPE_MASK),
        Instruction::skip_unless_equal(CHARACTER_DEVICE, count + 3),
        Instruction::load(MAJOR_OFFSET),
        Instruction::skip_unless_equal(major as i32, count + 1),
        Instruction::load(MINOR_OFFSET),
    ];
    for (checks_left, &minor) in (0..count).rev().zip(minors) {
        program.push(Instruction::skip_if_equal(minor as i32, checks_left + 2));
    }
    program.extend(Instruction::answer(true));
    program.extend(Instruction::answer(false));
    program
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;

    /// A machine with version 1 mostly has a hierarchy of version 2 too, without controllers. That
    /// is enough for a filter.
    #[test]
    #[ignore = "needs root; tests/agents/run runs it"]
    fn the_kernel_denies_exactly_the_listed_devices() {
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        let mount = mounts.lines().find(|line| line.contains(" cgroup2 ")).unwrap();
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = own.lines().find_map(|line| line.strip_prefix("0::/")).unwrap();
        let parent = Path::new(mount.split(' ').nth(1).unwrap()).join(own);
        let cgroup = tempfile::tempdir_in(parent).unwrap().keep();

        // These are /dev/zero and /dev/random, and not /dev/null or /dev/urandom.
        let denied = deny(&cgroup, 1, &[5, 8]);
        let script = "echo $$ >\"$0/cgroup.procs\"; for name in null zero random urandom; do \
                      head -c 0 /dev/$name 2>/dev/null && printf '%s ' $name; done";
        let output = Command::new("sh").args(["-c", script]).arg(&cgroup).output().unwrap();
        fs::remove_dir(cgroup).unwrap();
        denied.unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), "null urandom ");
    }
}
