//! Lets a variable or the file of `--config` set each flag of `serve`, `agent` and `audit`.
//!
//! A flag overrides a variable, and a variable overrides the file. The file's keys are the flags'
//! names, and its values become the flags' defaults. So there is one list of settings, and one
//! check of each value.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgMatches, Command, ValueHint};
use serde_json::Value;
use tightknit_topology::Weights;
use tightknit_topology::shared::{SizeLimits, document, excerpt};

use crate::failure::Failure;
use crate::input;

const CONFIGURABLE_SUBCOMMANDS: [&str; 3] = ["serve", "agent", "audit"];
const CONFIG_FLAG: &str = "config";
const LIMITS: SizeLimits = SizeLimits::values(10_000);

/// Gives each configurable subcommand `--config`, and a variable for each of its flags.
pub fn make_configurable(mut command: Command) -> Command {
    for name in CONFIGURABLE_SUBCOMMANDS {
        command = command.mut_subcommand(name, |subcommand| {
            subcommand.arg(config_flag()).mut_args(add_variable)
        });
    }
    command
}

fn config_flag() -> Arg {
    let help = "A YAML file of these settings, as in `log_format: json`; flags and variables \
                override it";
    Arg::new(CONFIG_FLAG)
        .long(CONFIG_FLAG)
        .value_name("FILE")
        .value_parser(clap::value_parser!(PathBuf))
        .help(help)
}

/// Lets `TIGHTKNIT_SOME_FLAG` set `--some-flag`, unless the flag has a variable already.
fn add_variable(arg: Arg) -> Arg {
    let Some(flag) = arg.get_long() else { return arg };
    if arg.get_env().is_some() {
        return arg;
    }
    let variable = format!("TIGHTKNIT_{}", flag.replace('-', "_").to_uppercase());
    let arg = arg.env(variable).hide_env_values(true);
    if arg.get_action().takes_values() { arg } else { arg.value_parser(BoolishValueParser::new()) }
}

/// Parses the command line: once to find `--config`, and again with the file's values as defaults.
/// On `--help` or bad usage it exits, as clap does.
pub fn parse_command_line(definition: fn() -> Command) -> Result<ArgMatches, Failure> {
    let matches = definition().get_matches();
    let Some((name, subcommand_matches)) = matches.subcommand() else { return Ok(matches) };
    if !CONFIGURABLE_SUBCOMMANDS.contains(&name) {
        return Ok(matches);
    }
    let Some(path) = subcommand_matches.get_one::<PathBuf>(CONFIG_FLAG) else { return Ok(matches) };
    let command = definition();
    let Some(subcommand) = command.find_subcommand(name) else { return Ok(matches) };
    let configured = apply_file(subcommand.clone(), path)?;
    Ok(command.mut_subcommand(name, |_| configured).get_matches())
}

/// Makes each setting in the file the default of its flag.
fn apply_file(mut subcommand: Command, path: &Path) -> Result<Command, Failure> {
    let bytes = input::read(path)?;
    // An empty file is `None`.
    let settings: Option<BTreeMap<String, Value>> =
        document(&bytes, &LIMITS).map_err(|error| input::bad_file(path, error))?;
    let folder = path.parent().unwrap_or(Path::new(""));
    for (key, value) in settings.unwrap_or_default() {
        if value.is_null() {
            continue;
        }
        subcommand = set_default(subcommand, &key, &value, folder)
            .map_err(|problem| input::bad_file(path, format!("`{}`: {problem}", excerpt(&key))))?;
    }
    Ok(subcommand)
}

fn set_default(
    subcommand: Command,
    key: &str,
    value: &Value,
    folder: &Path,
) -> Result<Command, String> {
    let arg = find_flag(&subcommand, key)?;
    let text = flag_text(arg, value, folder)?;
    check_value(arg, &text)?;
    let id = arg.get_id().clone();
    Ok(subcommand.mut_arg(id, |arg| arg.default_value(text)))
}

fn find_flag<'a>(subcommand: &'a Command, key: &str) -> Result<&'a Arg, String> {
    let flag = key.replace('_', "-");
    let mut known_keys = Vec::new();
    for arg in subcommand.get_arguments() {
        if arg.get_id() == CONFIG_FLAG {
            continue;
        }
        if arg.get_long() == Some(&flag) {
            return Ok(arg);
        }
        known_keys.push(arg.get_id().as_str());
    }
    Err(format!("there is no such setting; there are {}", known_keys.join(", ")))
}

/// A setting's value as it would be written after its flag. A path is taken to be relative to
/// `folder`, which holds the file.
fn flag_text(arg: &Arg, value: &Value, folder: &Path) -> Result<String, String> {
    let items = match value {
        Value::Array(items) => items.as_slice(),
        single => std::slice::from_ref(single),
    };
    let mut texts = Vec::new();
    for item in items {
        texts.push(match item {
            Value::String(text) if is_path(arg, text) => folder.join(text).display().to_string(),
            Value::String(text) => text.clone(),
            Value::Bool(_) | Value::Number(_) => item.to_string(),
            _ => return Err("give one value, or a list of values".into()),
        });
    }
    Ok(texts.join(","))
}

/// The name of a built-in profile is no path, although `--weights` takes paths too.
fn is_path(arg: &Arg, text: &str) -> bool {
    arg.get_value_hint() == ValueHint::AnyPath && Weights::named(text).is_none()
}

/// Runs the flag's own parser on `text`, in a command that has no other flag. The error can then
/// name the file and the key, where clap would name a flag that the user did not give.
fn check_value(arg: &Arg, text: &str) -> Result<(), String> {
    let parser = if arg.get_action().takes_values() {
        arg.get_value_parser().clone()
    } else {
        clap::builder::ValueParser::bool()
    };
    let only_flag = Arg::new("value")
        .long("value")
        .value_name("VALUE")
        .value_parser(parser)
        .value_delimiter(arg.get_value_delimiter());
    let command_line = ["check".to_owned(), format!("--value={text}")];
    match Command::new("check").arg(only_flag).try_get_matches_from(command_line) {
        Ok(_) => Ok(()),
        Err(error) => Err(problem_in(&error)),
    }
}

/// The first paragraph of clap's message on one line, without the flag of [`check_value`].
fn problem_in(error: &clap::Error) -> String {
    let message = error.render().to_string().replace(" for '--value <VALUE>'", "");
    let message = message.trim_start_matches("error: ");
    let first_paragraph = message.split("\n\n").next().unwrap_or_default();
    let words: Vec<&str> = first_paragraph.split_whitespace().collect();
    words.join(" ")
}
