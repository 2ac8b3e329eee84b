//! The protocol between the plugin and its helper: one line of reply for each line of request.
//!
//! ```text
//! helper   tightknit-yarn 1 real            the protocol's version, and `real` or `simulated`
//! plugin   7 pack 2 0,1,2,5                 a serial number, the policy, the count, the free ids
//! helper   7 0,1 5 cost 80, proven optimal  that number, the chosen ids, the failed ids, a remark
//! ```
//!
//! `-` is an empty list of ids. If no id is chosen, the remark is the reason. The failed ids are
//! among the free ones.

use std::io::{self, BufRead, Read, Write};

use tightknit_scheduler::{Policy, Request};
use tightknit_topology::shared::excerpt;

use crate::chooser::{Choice, Chooser};
use crate::device::Device;
use crate::error::Error;
use crate::gpu_watcher::GpuWatcher;

const GREETING: &str = "tightknit-yarn 1";
const MAX_REQUEST_BYTES: u64 = 4096;

/// Answers requests until `input` ends. Without `devices`, an id is taken to be an index.
pub fn choose(
    watcher: &GpuWatcher,
    devices: &[Device],
    mut input: impl BufRead,
    mut output: impl Write,
) -> Result<(), Error> {
    let state = watcher.latest();
    let kind = if state.topology.is_simulated() { "simulated" } else { "real" };
    let mut chooser = Chooser::new(state, devices);
    chooser.check_devices()?;
    write_line(&mut output, format!("{GREETING} {kind}"))?;

    while let Some(line) = read_line(&mut input)? {
        let Some((serial, request)) = parse_request(&line) else {
            return Err(Error::BadInput(format!(
                "`{}` is not a request; write a line like `7 pack 2 0,1,2,5`, of at most \
                 {MAX_REQUEST_BYTES} bytes",
                excerpt(line.trim_end())
            )));
        };
        let state = watcher.latest();
        if !chooser.is_for(&state) {
            chooser = Chooser::new(state, devices);
        }
        let choice = chooser.choose(&request)?;
        write_line(&mut output, format!("{serial} {}", format_choice(&choice)))?;
    }
    Ok(())
}

/// The next line with its newline, or `None` at the end. A line that is too long is cut short.
fn read_line(input: &mut impl BufRead) -> io::Result<Option<String>> {
    let mut line = Vec::new();
    input.take(MAX_REQUEST_BYTES).read_until(b'\n', &mut line)?;
    if line.is_empty() {
        return Ok(None);
    }
    Ok(Some(String::from_utf8_lossy(&line).into_owned()))
}

fn write_line(output: &mut impl Write, mut line: String) -> io::Result<()> {
    line.push('\n');
    output.write_all(line.as_bytes())?;
    output.flush()
}

/// The serial number and the request. The request's free set has the NodeManager's ids.
fn parse_request(line: &str) -> Option<(u64, Request)> {
    let words: Vec<&str> = line.strip_suffix('\n')?.split_ascii_whitespace().collect();
    let [serial, policy, count, free] = words.try_into().ok()?;
    let mut request = Request::new(count.parse().ok()?, free.parse().ok()?);
    request.policy = match policy {
        "pack" => Policy::Pack,
        "spread" => Policy::Spread,
        _ => return None,
    };
    Some((serial.parse().ok()?, request))
}

/// A reply without its serial number.
fn format_choice(choice: &Choice) -> String {
    let chosen = format_ids(&choice.chosen_ids);
    let failed = format_ids(&choice.failed_ids);
    format!("{chosen} {failed} {}", choice.remark)
}

fn format_ids(ids: &[usize]) -> String {
    if ids.is_empty() {
        return "-".into();
    }
    let ids: Vec<String> = ids.iter().map(usize::to_string).collect();
    ids.join(",")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tightknit_agent::Gpus;
    use tightknit_scheduler::GpuSet;
    use tightknit_topology::{LinkType, Topology, Weights};

    use super::*;
    use crate::device::PciAddress;
    use crate::gpu_state::GpuState;

    fn devices(count: usize) -> Vec<Device> {
        (0..count).map(|id| format!("{id}=00000000:{id:02X}:00.0").parse().unwrap()).collect()
    }

    fn converse(devices: &[Device], requests: &str) -> Result<String, String> {
        let gpus = Gpus::simulated(Topology::simulated_mesh(), None);
        let watcher = GpuWatcher::start(gpus, Some(Weights::hadoop())).unwrap();
        let mut replies = Vec::new();
        choose(&watcher, devices, requests.as_bytes(), &mut replies)
            .map_err(|error| error.to_string())?;
        Ok(String::from_utf8(replies).unwrap())
    }

    #[test]
    fn each_request_gets_its_line() {
        assert_eq!(
            converse(&[], "7 pack 2 0,1,3\n8 spread 2 0,1,5\n9 pack 3 0,1\n").unwrap(),
            "tightknit-yarn 1 simulated\n\
             7 0,3 - cost 80, proven optimal\n\
             8 0,5 - cost 300, proven optimal\n\
             9 - - too few healthy GPUs: 3 wanted, 2 free, 2 of them healthy\n"
        );
    }

    #[test]
    fn what_makes_no_sense_ends_the_conversation() {
        let endless = format!("1 pack 1 {}0\n", "0,".repeat(4096));
        for (count, requests, cause) in [
            (9, "", "only 8 of the NodeManager's 9 GPUs"),
            (4, "1 pack 1 3,4\n", "GPU 4 is called free"),
            (8, "1 pack 0 3,4\n", "0 GPUs"),
            (8, "1 --help 1 3,4\n", "is not a request"),
            (8, "1 pack 1 3,4", "is not a request"),
            (8, &endless, "at most 4096 bytes"),
        ] {
            let error = converse(&devices(count), requests).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn ids_outlast_the_indices_when_a_gpu_leaves_the_bus() {
        // GPU 1 has left, so the pair that the NodeManager calls 2 and 3 has the indices 1 and 2.
        let link = |a, b| if a + b == 3 { LinkType::SingleSwitch } else { LinkType::CrossSocket };
        let state = GpuState {
            topology: Topology::from_links(3, link).unwrap().with_weights(&Weights::default()),
            addresses: [0, 2, 3].map(|bus| PciAddress::parse(&format!("0:{bus}:0.0"))).into(),
            faults: Default::default(),
        };
        let chooser = Chooser::new(state.into(), &devices(4));
        let answer =
            |count| format_choice(&chooser.choose(&Request::new(count, GpuSet::first(4))).unwrap());
        assert!(answer(2).starts_with("2,3 1 cost"), "{}", answer(2));
        assert!(answer(4).ends_with("3 of them healthy; GPU 1: the driver no longer lists it"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_request_reads_back(
            serial: u64,
            count: usize,
            spread: bool,
            free in prop::collection::vec(0..128usize, 1..128),
        ) {
            let word = if spread { "spread" } else { "pack" };
            let policy = if spread { Policy::Spread } else { Policy::Pack };
            let line = format!("{serial} {word} {count} {}\n", format_ids(&free));
            let (read, request) = parse_request(&line).unwrap();
            prop_assert_eq!((read, request.gpus, request.policy), (serial, count, policy));
            prop_assert_eq!(Some(request.free), GpuSet::from_indices(free));
        }

        #[test]
        fn a_line_with_no_policy_is_refused(line in "([^ps ]{0,6} ){0,5}\\PC{0,3}\n") {
            prop_assert!(parse_request(&line).is_none());
        }
    }
}
