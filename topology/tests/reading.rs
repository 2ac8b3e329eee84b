//! Matrices and documents: clean, as people mangle them, and broken.

mod support;

use proptest::prelude::*;
use serde_json::json;
use tightknit_topology::{Error, LinkType, MAX_INPUT_BYTES, Topology, parse};

const CLEAN: &str = "\
\tGPU0\tGPU1\tGPU2\tNIC0\tNIC1\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID
GPU0\t X \tNV12\tSYS\tPIX\tSYS\t0-15,32-47\t0\t\tN/A
GPU1\tNV12\t X \tSYS\tNODE\tSYS\t0-15,32-47\t0\t\tN/A
GPU2\tSYS\tSYS\t X \tSYS\tPXB\t16-31,48-63\t1\t\tN/A
NIC0\tPIX\tNODE\tSYS\t X \tSYS
NIC1\tSYS\tSYS\tPXB\tSYS\t X 

Legend:

  X    = Self
  NV#  = Some NVLinks

NIC Legend:

  NIC0: mlx5_0
  NIC1: mlx5_1
";

fn read(input: impl AsRef<[u8]>) -> Topology {
    let reading = parse(input.as_ref())
        .unwrap_or_else(|error| panic!("{error}\n{}", String::from_utf8_lossy(input.as_ref())));
    assert_eq!(reading.warnings, [], "{}", String::from_utf8_lossy(input.as_ref()));
    reading.topology
}

fn warnings(input: &str) -> (Topology, Vec<String>) {
    let reading = parse(input.as_bytes()).unwrap();
    (reading.topology, reading.warnings.iter().map(ToString::to_string).collect())
}

fn each_line(change: impl Fn(usize, &str) -> String) -> String {
    CLEAN.lines().enumerate().map(|(number, line)| change(number, line) + "\n").collect()
}

#[test]
fn a_clean_matrix_reads_whole() {
    let expected = json!({
        "gpus": [
            {"index": 0, "cpu_affinity": "0-15,32-47", "numa": "0"},
            {"index": 1, "cpu_affinity": "0-15,32-47", "numa": "0"},
            {"index": 2, "cpu_affinity": "16-31,48-63", "numa": "1"},
        ],
        "nics": [{"name": "NIC0", "device": "mlx5_0"}, {"name": "NIC1", "device": "mlx5_1"}],
        "links": [["X", "NV12", "SYS"], ["NV12", "X", "SYS"], ["SYS", "SYS", "X"]],
        "nic_links": [["PIX", "NODE", "SYS"], ["SYS", "SYS", "PXB"]],
        "weights": [[0, 4167, 166_667], [4167, 0, 166_667], [166_667, 166_667, 0]],
    });
    assert_eq!(serde_json::to_value(read(CLEAN)).unwrap(), expected);
}

#[test]
fn every_way_of_saving_or_pasting_gives_the_clean_result() {
    let quoted_cells = |line: &str| {
        line.split('\t').map(|cell| format!("\"{cell}\"")).collect::<Vec<_>>().join(",")
    };
    let texts = [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\n\n"),
        CLEAN.replace('\t', " "),
        CLEAN.replace('\t', "\u{A0}"),
        CLEAN.replace('\t', ";"),
        CLEAN.replace('-', "\u{2013}"),
        CLEAN.to_lowercase(),
        CLEAN
            .replace("\tSYS", "SYS")
            .replace("\tNIC1", "NIC1")
            .replace("\tCPU", "CPU")
            .replace("\t\tN/A", "N/A"),
        CLEAN.replacen("\tGPU0", "\t\x1b[4mGPU0", 1).replacen("ID\n", "ID\x1b[0m\n", 1),
        CLEAN.replacen("\tGPU0", "\t^[[4mGPU0", 1).replacen("ID\n", "ID[0m\n", 1),
        format!("\u{FEFF}$ nvidia-smi topo -m\n{CLEAN}$ exit\n"),
        format!("My GPU0 is slow:\n```\n{CLEAN}```\n"),
        format!("gpus: 3\n{CLEAN}"),
        format!("{CLEAN}{CLEAN}"),
        json!({"stdout": CLEAN}).to_string(),
        each_line(|_, line| format!("> {line}")),
        each_line(|_, line| format!("gpu0: {line}")),
        each_line(|_, line| format!("+{line}")),
        each_line(|_, line| format!("job[7]: {}", line.replace('\t', "#011"))),
        CLEAN.replace('\t', ", "),
        each_line(|_, line| format!("[rank0]:| {} |\n[rank0]:|---|", line.replace('\t', " | "))),
        each_line(|_, line| format!("[1,0]<stdout>:{line}")),
        each_line(|number, line| format!("2026-01-02T03:04:{number:02}Z INFO {line}")),
        each_line(|_, line| format!("| {} |", line.replace('\t', " | "))),
        each_line(|_, line| quoted_cells(line)),
    ];
    let utf16 = |bytes: fn(u16) -> [u8; 2], mark: &str| {
        format!("{mark}{CLEAN}").encode_utf16().flat_map(bytes).collect()
    };
    let encodings: [Vec<u8>; 3] = [
        utf16(u16::to_le_bytes, "\u{FEFF}"),
        utf16(u16::to_be_bytes, "\u{FEFF}"),
        utf16(u16::to_le_bytes, ""),
    ];
    for input in texts.into_iter().map(String::into_bytes).chain(encodings) {
        assert_eq!(read(&input), read(CLEAN), "{}", String::from_utf8_lossy(&input));
    }
}

#[test]
fn a_prefix_on_an_empty_line_is_not_a_cell() {
    let plain = "GPU0 GPU1 CPU Affinity\nGPU0 X PIX 0-7\nGPU1 PIX X 0-7\n\nLegend:\n";
    let prefixed = |prefix: fn(usize) -> String| {
        plain
            .lines()
            .zip(8..)
            .map(|(line, at)| format!("{}{line}\n", prefix(at)))
            .collect::<String>()
    };
    assert_eq!(read(prefixed(|_| "0: ".into())), read(plain));
    assert_eq!(read(prefixed(|at| format!("{at:6}\t"))), read(plain));
}

#[test]
fn a_matrix_that_a_terminal_wrapped_gives_the_clean_result() {
    let aligned = |line: &str| {
        line.split('\t').map(|cell| format!("{cell:<7} ")).collect::<String>().trim_end().to_owned()
    };
    for width in 24..100 {
        let wrapped = each_line(|_, line| {
            let pieces: Vec<_> = aligned(line)
                .as_bytes()
                .chunks(width)
                .map(|piece| String::from_utf8_lossy(piece).into_owned())
                .collect();
            pieces.join("\n")
        });
        assert_eq!(read(&wrapped), read(CLEAN), "{wrapped}");
        let prefixed: String = wrapped.lines().map(|line| format!("0: {line}\n")).collect();
        assert_eq!(read(&prefixed), read(CLEAN), "{prefixed}");
    }
}

#[test]
fn a_matrix_cut_anywhere_is_refused_or_loses_only_what_it_says() {
    let clean = read(CLEAN);
    let matrix_end = CLEAN.find("\nNIC0").unwrap();
    for end in 0..matrix_end {
        let Ok(reading) = parse(&CLEAN.as_bytes()[..end]) else { continue };
        assert!(reading.topology.links().eq(clean.links()), "{}", &CLEAN[..end]);
        assert!(
            reading.topology.gpus().eq(clean.gpus()) || !reading.warnings.is_empty(),
            "{}",
            &CLEAN[..end]
        );
    }
}

#[test]
fn the_worse_of_two_cells_stands_with_a_warning() {
    let (topology, warnings) = warnings(&CLEAN.replace("GPU2\tSYS", "GPU2\tNV2"));
    assert_eq!(topology, read(CLEAN));
    assert_eq!(
        warnings,
        ["GPU0 and GPU2 disagree on their link (SYS and NV2); the worse one, SYS, stands"]
    );
}

#[test]
fn glued_affinities_are_never_guessed_silently() {
    let (topology, said) = warnings(&CLEAN.replace("48-63\t1\t\tN/A", "48-631N/A"));
    assert_eq!(topology, read(CLEAN));
    assert!(said[0].starts_with("line 4, column 26: the affinities of GPU2"), "{said:?}");

    let (topology, said) =
        warnings(&CLEAN.replace("\t0\t\tN/A", "0N/A").replace("\t1\t\tN/A", "1N/A"));
    assert!(topology.gpus().all(|gpu| gpu.cpu_affinity.is_none() && gpu.numa.is_none()));
    assert_eq!(said.len(), 3);
}

#[test]
fn stale_weights_in_an_edited_dump_are_pointed_out() {
    let (_, said) = warnings(&read(CLEAN).to_yaml().replace("NV12", "SYS"));
    assert!(said[0].contains("delete `weights`"), "{said:?}");
    let (_, said) = warnings(
        "links: [[X, NV1, SYS], [NV1, X, NV1], [SYS, NV1, X]]\n\
         weights: [[0, 9, 5], [9, 0, 9], [5, 9, 0]]",
    );
    assert!(said[0].starts_with("a PCIe path weighs less than an NVLink"), "{said:?}");
}

#[test]
fn a_short_document_may_be_written_loosely() {
    let expected = read(
        r#"{"gpus": [{"index": 0, "numa": "0"}, {"index": 1, "numa": "1"}],
            "links": [["X", "NV2"], ["NV2", "X"]]}"#,
    );
    for text in [
        "# two GPUs\ngpus: [{numa: 0}, {numa: 1}]\nlinks:\n  - [x, P2PLinkNVLink2]\n  - [nv2, X]\n",
        "```json\n{'gpus': [{'numa': 0}, {'numa': 1},], \
         'links': [['X', 'NV2'], ['NV2', 'X']],}\n```",
    ] {
        assert_eq!(read(text), expected);
    }
}

#[test]
fn broken_input_is_refused_with_its_place_and_cause() {
    let two = |rest: &str| format!(r#"{{"links": [["X", "NV1"], ["NV1", "X"]], {rest}}}"#);
    let many: String = (0..129).map(|index| format!("GPU{index} ")).collect();
    let aliases: String = (1..12)
        .map(|level| format!("  - &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9)))
        .collect();
    for (input, message) in [
        (CLEAN.replacen("NV12", "NV0", 1), "line 2, column 10: unknown link label `NV0`"),
        (
            CLEAN.replacen("GPU1\tNV12", "GPU1\tC2C", 1),
            "line 3, column 6: unknown link label `C2C`",
        ),
        (
            CLEAN.replacen("GPU2\tSYS\tSYS", "GPU2\tFOO\tBAR", 1),
            "line 4, column 6: unknown link label `FOO`",
        ),
        (CLEAN.replacen("GPU1\tNV12\t X ", "GPU1\t X \tNV12", 1), "needs `X` in its own column"),
        (CLEAN.replacen("\tPIX", "", 1), "the row of GPU0 has 4 of the header's 5 links"),
        (
            each_line(|_, line| line.split('\t').take(5).collect::<Vec<_>>().join("\t")),
            "line 6, column 1: this NIC has a row but no column",
        ),
        (CLEAN.replacen("\tNIC1", "", 1), "more links than the header's 4"),
        (CLEAN.replacen("GPU1\tNV12", "GPU2\tNV12", 1), "found the row of GPU2 in place of GPU1's"),
        (CLEAN.split_once('\n').unwrap().1.into(), "the matrix has no header"),
        (format!("{CLEAN}{}", CLEAN.replace("NV12", "NV2")), "differs from the one at line 2"),
        (format!("{many}\nGPU0 X"), "at most 128 GPUs"),
        (r#"{"links": [["X", "NV1"]]}"#.into(), "links[0]: has 2 cells but needs 1"),
        (r#"{"links": [["X", "NV1"], ["#.into(), "bad JSON"),
        ("links: [[X]]\nnic: []\n".into(), "unknown field `nic`"),
        (two(r#""weights": [[0, -1], [-1, 0]]"#), "weights[0][1]: the weight `-1` is negative"),
        (two(r#""gpus": [{}, {"index": 2}]"#), "gpus[1].index: is 2, not 1"),
        (two(r#""gpus": [{"uuid": "GPU-a"}, {"uuid": "GPU-A"}]"#), "two GPUs have the UUID"),
        (two(r#""gpus": [{"uuid": "GPU-a,all"}, {}]"#), "gpus[0].uuid: `GPU-a,all` is not a name"),
        (two(r#""gpus": [{"numa": "1-0"}, {}]"#), "gpus[0].numa: `1-0` is not a list"),
        (format!("links: {}", "[".repeat(1 << 20)), "bad YAML"),
        (format!("links:\n  - &a0 [X]\n{aliases}"), "passes 200000 values"),
    ] {
        let error = parse(input.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(message), "wanted {message:?}, got {error:?}");
    }
    assert_eq!(parse(&vec![b' '; MAX_INPUT_BYTES + 1]), Err(Error::TooLarge));
}

fn any_topology() -> impl Strategy<Value = Topology> {
    let kinds: Vec<LinkType> = LinkType::all().collect();
    let links = prop::collection::vec(prop::sample::select(kinds), 97);
    (prop_oneof![9 => 1usize..12, 1 => Just(128)], links, any::<bool>()).prop_map(
        |(count, links, simulated)| {
            let topology =
                Topology::from_links(count, |a, b| links[(a * count + b) % links.len()]).unwrap();
            if simulated { topology.into_simulated() } else { topology }
        },
    )
}

proptest! {
    #![proptest_config(support::seeded(64))]

    #[test]
    fn every_dump_reads_back(topology in any_topology()) {
        for dump in [topology.to_table(), topology.to_json(), topology.to_yaml()] {
            prop_assert_eq!(&read(dump), &topology);
        }
    }
}
