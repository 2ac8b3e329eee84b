//! The first page of `--help`, which lists the commands by who uses them.
//!
//! clap can give headings to flags but not to subcommands, so the list is written here.

use std::fmt::Write;

use clap::Command;

/// Each group's heading, and its commands in the order in which a newcomer needs them.
const GROUPS: [(&str, &[&str]); 6] = [
    ("Run jobs", &["submit", "jobs", "logs", "wait", "cancel", "shell", "run"]),
    ("Hold GPUs for a program of your own", &["allocate", "release", "list", "explain"]),
    (
        "Operate a cluster",
        &[
            "serve", "agent", "nodes", "queues", "token", "usage", "history", "events", "backup",
            "restore",
        ],
    ),
    (
        "Check hardware",
        &["topo", "place", "doctor", "measure", "health", "bench", "rank", "selftest"],
    ),
    ("Work with Kubernetes and YARN", &["kube", "audit", "yarn"]),
    ("Try it without GPUs, and more", &["demo", "simulate", "completions"]),
];

/// Longer lines are hard to read, however wide the terminal is.
const MAX_COLUMNS: usize = 100;

/// Replaces clap's one list of subcommands with [`GROUPS`].
pub fn group_commands(command: Command) -> Command {
    let list = grouped_list(&command);
    let heading = command.get_styles().get_header();
    let template = format!(
        "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n{list}\
         {heading}Options:{heading:#}\n{{options}}{{after-help}}"
    );
    command.help_template(template).max_term_width(MAX_COLUMNS)
}

fn grouped_list(command: &Command) -> String {
    let heading = command.get_styles().get_header();
    let literal = command.get_styles().get_literal();
    let mut list = String::new();
    for (title, names) in GROUPS {
        let _ = writeln!(list, "{heading}{title}:{heading:#}");
        for name in names {
            let about = command.find_subcommand(name).and_then(Command::get_about);
            let about = about.map(ToString::to_string).unwrap_or_default();
            let _ = writeln!(list, "  {literal}{name:11}{literal:#}  {about}");
        }
        list.push('\n');
    }
    list
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_visible_command_is_in_exactly_one_group() {
        let command = crate::definition();
        let visible = command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set());
        let mut visible: Vec<&str> = visible.map(Command::get_name).collect();
        let mut grouped: Vec<&str> = GROUPS.iter().flat_map(|(_, names)| *names).copied().collect();
        visible.sort_unstable();
        grouped.sort_unstable();
        assert_eq!(grouped, visible);
    }

    #[test]
    fn the_first_page_fits_80_columns() {
        let page = crate::definition().render_help().to_string();
        let wide: Vec<&str> = page.lines().filter(|line| line.chars().count() > 80).collect();
        assert_eq!(wide, [""; 0]);
    }
}
