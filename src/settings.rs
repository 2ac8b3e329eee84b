//! The settings of `serve`, `agent` and `audit`: a flag goes before a variable, and that before the file of `--config`.
//!
//! The file's keys are the flags' names, so there is one list of settings, and one check of each value.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgMatches, Command, ValueHint};
use serde_json::Value;
use tightknit_topology::Weights;
use tightknit_topology::shared::{document, excerpt};

use crate::failure::Failure;
use crate::input;

const CONFIGURABLE: [&str; 3] = ["serve", "agent", "audit"];

/// Adds `--config`, and a variable for each flag.
pub fn configurable(command: Command) -> Command {
    CONFIGURABLE
        .into_iter()
        .fold(command, |command, name| command.mut_subcommand(name, with_variables))
}

/// Parses the line of a [`configurable`] command. On `--help` or bad usage it exits, as clap does.
pub fn matches(command: Command) -> Result<ArgMatches, Failure> {
    let first = command.clone().get_matches();
    let Some((name, own)) = first.subcommand().filter(|(name, _)| CONFIGURABLE.contains(name))
    else {
        return Ok(first);
    };
    let Some((path, subcommand)) =
        own.get_one::<PathBuf>("config").zip(command.find_subcommand(name))
    else {
        return Ok(first);
    };
    let settings: Option<BTreeMap<String, Value>> =
        document(&input::read(path)?).map_err(|error| input::in_file(path, error))?;
    let mut subcommand = subcommand.clone();
    for (key, value) in settings.into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        let folder = path.parent().unwrap_or(Path::new(""));
        subcommand = with_default(subcommand, &key, &value, folder)
            .map_err(|problem| input::in_file(path, format!("`{}`: {problem}", excerpt(&key))))?;
    }
    Ok(command.clone().mut_subcommand(name, |_| subcommand).get_matches())
}

fn with_variables(command: Command) -> Command {
    let config = Arg::new("config")
        .long("config")
        .value_name("FILE")
        .value_parser(clap::value_parser!(PathBuf));
    let config = config.help(
        "A YAML file of these settings, as in `log_format: json`; flags and variables go before it",
    );
    command.arg(config).mut_args(|arg| match (arg.get_long(), arg.get_env()) {
        (Some(long), None) => {
            let variable = format!("TIGHTKNIT_{}", long.replace('-', "_").to_uppercase());
            let arg = arg.env(variable).hide_env_values(true);
            if arg.get_action().takes_values() {
                arg
            } else {
                arg.value_parser(BoolishValueParser::new())
            }
        }
        _ => arg,
    })
}

/// Paths are relative to the file's `folder`.
fn with_default(
    command: Command,
    key: &str,
    value: &Value,
    folder: &Path,
) -> Result<Command, String> {
    let settings = || command.get_arguments().filter(|arg| arg.get_id() != "config");
    let arg =
        settings().find(|arg| arg.get_long() == Some(&key.replace('_', "-"))).ok_or_else(|| {
            let known = Vec::from_iter(settings().map(|arg| arg.get_id().as_str()));
            format!("there is no such setting; there are {}", known.join(", "))
        })?;
    let text = |value: &Value| match value {
        Value::String(text)
            if arg.get_value_hint() == ValueHint::AnyPath && Weights::named(text).is_none() =>
        {
            Ok(folder.join(text).display().to_string())
        }
        Value::String(text) => Ok(text.clone()),
        Value::Bool(_) | Value::Number(_) => Ok(value.to_string()),
        _ => Err("give one value, or a list of values"),
    };
    let values = value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice)
        .iter()
        .map(text)
        .collect::<Result<Vec<_>, _>>()?;
    let (id, text) = (arg.get_id().clone(), values.join(","));
    let alone = Arg::new("value")
        .long("value")
        .value_name("VALUE")
        .value_parser(arg.get_value_parser().clone())
        .value_delimiter(arg.get_value_delimiter());
    let alone = if arg.get_action().takes_values() {
        alone
    } else {
        alone.value_parser(clap::value_parser!(bool))
    };
    Command::new("check")
        .arg(alone)
        .try_get_matches_from(["check".into(), format!("--value={text}")])
        .map_err(|error| {
            let message = error.render().to_string().replace(" for '--value <VALUE>'", "");
            Vec::from_iter(
                message
                    .trim_start_matches("error: ")
                    .split("\n\n")
                    .take(1)
                    .flat_map(str::split_whitespace),
            )
            .join(" ")
        })?;
    Ok(command.mut_arg(id, |arg| arg.default_value(text)))
}
