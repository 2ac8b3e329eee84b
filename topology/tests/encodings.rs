//! Input that is not UTF-8: stray bytes are harmless, or are refused with their line.

mod support;

use tightknit_topology::shared::plain_text;
use tightknit_topology::{Domains, Weights, parse};

/// Saves text in Latin-1.
fn latin1(text: &str) -> Vec<u8> {
    text.chars().map(|c| u8::try_from(c).unwrap()).collect()
}

#[test]
fn utf16_keeps_its_letters_and_its_line_count() {
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(plain_text(&utf16("\u{FEFF}Zoë\r\nb\r\n")), "Zoë\nb\n");
    assert_eq!(plain_text(&utf16("a\r\nb\r\n")), "a\nb\n");
}

#[test]
fn stray_bytes_around_and_between_cells_do_not_change_a_paste() {
    for name in ["matrix/tabs.txt", "p2p/bandwidth.txt", "nccl-xml/dump.xml"] {
        let clean = support::sample(name);
        let pasted = format!("Grüße vom Gerät:\n{}", clean.replace(' ', "\u{A0}"));
        let expected = parse(format!("\n{clean}").as_bytes()).unwrap();
        assert_eq!(parse(&latin1(&pasted)).unwrap(), expected, "{name}");
    }
}

#[test]
fn a_no_break_space_may_separate_slurms_keys() {
    let expected = Domains::parse(b"SwitchName=s0 Nodes=a").unwrap();
    assert_eq!(Domains::parse(&latin1("SwitchName=s0\u{A0}Nodes=a")).unwrap(), expected);
}

#[test]
fn stray_bytes_in_comments_are_harmless() {
    assert!(parse(&latin1("# Gerät\nlinks: [[X]] # größer\n")).is_ok());
    assert!(Weights::parse(&latin1("base: hadoop # für uns\n")).is_ok());
    assert!(Domains::parse(&latin1("SwitchName=s0 Nodes=a,b#Gerät\n")).is_ok());
    let xml = format!("<!-- Gerät -->\n{}", support::sample("nccl-xml/dump.xml"));
    assert!(parse(&latin1(&xml)).is_ok());
}

#[test]
fn a_stray_byte_in_a_value_is_refused_with_its_line() {
    let slurm = latin1("SwitchName=café Nodes=a\n");
    for (refusal, line) in [
        (parse(&latin1("links: [[X]]\ngpus: [{model: Tesla®}]\n")).unwrap_err(), "line 2"),
        (parse(&latin1("gpus: [{model: \"No #1 ®\"}]\nlinks: [[X]]\n")).unwrap_err(), "line 1"),
        (Domains::parse(&slurm).unwrap_err(), "line 1"),
    ] {
        let refusal = refusal.to_string();
        assert!(refusal.contains(line) && refusal.contains("save the file as UTF-8"), "{refusal}");
    }
}

#[test]
fn a_replacement_character_in_valid_utf8_is_an_ordinary_character() {
    let reading = parse("links: [[X]]\ngpus: [{model: \"A\u{FFFD}\"}]\n".as_bytes()).unwrap();
    assert_eq!(reading.topology.gpu(0).unwrap().model.as_deref(), Some("A\u{FFFD}"));
}
