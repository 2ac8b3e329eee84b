//! The token file: reading it, and adding a token to it.
//!
//! The file holds only hashes. A token is 256 random bits, so a plain SHA-256 is enough.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::json;
use tightknit_client::shared::{random_token, read_credentials};
use tightknit_topology::shared::{self, Located, SizeLimits};

use super::caller::Identity;
use super::role::Role;
use crate::error::Error;

const MAX_NAME_BYTES: usize = 253;
const LIMITS: SizeLimits = SizeLimits::values(1_000_000);

/// One entry of the file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: Located,
    role: Role,
    queues: Option<Vec<String>>,
    sha256: Located,
}

/// The contents of the token file.
pub(crate) struct Tokens {
    by_hash: HashMap<[u8; 32], Arc<Identity>>,
}

impl Tokens {
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::parse(&read(path)?).map_err(|problem| file_error(path, problem))
    }

    fn parse(file: &[u8]) -> Result<Self, String> {
        let entries: Option<Vec<Entry>> =
            shared::document(file, &LIMITS).map_err(|error| error.to_string())?;
        let mut by_hash = HashMap::new();
        for Entry { name, role, queues, sha256 } in entries.unwrap_or_default() {
            let at_entry = |problem: &str| format!("{}: {problem}", name.place(String::new));
            let mut hash = [0; 32];
            if hex::decode_to_slice(sha256.text().trim(), &mut hash).is_err() {
                // The value is not quoted back, since it may be a token that was pasted by mistake.
                let problem = "`sha256` must be 64 hexadecimal digits; `tightknit token` writes it";
                return Err(at_entry(problem));
            }
            check_entry(name.text(), role, queues.as_deref()).map_err(at_entry)?;
            if by_hash.contains_key(&hash) {
                return Err(at_entry("this token is listed twice; keep one"));
            }
            let queues = queues.unwrap_or_else(|| vec!["default".into()]);
            by_hash.insert(hash, Arc::new(Identity { name: name.text().into(), role, queues }));
        }
        Ok(Self { by_hash })
    }

    /// The holder of a token, if the file lists the token.
    pub fn identify(&self, token: &str) -> Option<Arc<Identity>> {
        let hash = digest(&SHA256, token.as_bytes());
        self.by_hash.get(hash.as_ref()).cloned()
    }
}

/// Makes a token, adds its hash to the file at `path`, and returns the token. A user with no
/// `queues` gets the queue `default`.
pub fn issue_token(
    path: &Path,
    name: &str,
    role: Role,
    queues: &[String],
) -> Result<String, Error> {
    let queues = if queues.is_empty() { None } else { Some(queues) };
    check_entry(name, role, queues).map_err(|problem| Error::Settings(problem.into()))?;
    let io_error = |error: std::io::Error| file_error(path, error);
    let token = new_token().map_err(io_error)?;

    let opened = File::options().append(true).create(true).mode(0o640).open(path);
    let mut file = opened.map_err(io_error)?;
    file.lock().map_err(io_error)?;
    let old_content = read(path)?;
    Tokens::parse(&old_content).map_err(|problem| file_error(path, problem))?;

    let mut addition = entry_line(name, role, queues, &token);
    if !old_content.is_empty() && !old_content.ends_with(b"\n") {
        addition.insert(0, '\n');
    }
    let new_content = [&old_content, addition.as_bytes()].concat();
    if Tokens::parse(&new_content).is_err() {
        let problem =
            "a line cannot be added; save it in UTF-8, with each entry starting a line with `- `";
        return Err(file_error(path, problem));
    }
    file.write_all(addition.as_bytes()).map_err(io_error)?;
    file.sync_all().map_err(io_error)?;
    Ok(token)
}

fn new_token() -> std::io::Result<String> {
    Ok(format!("tk_{}{}", random_token()?, random_token()?))
}

/// One entry as a line of YAML. Texts are written as JSON, which quotes them safely.
fn entry_line(name: &str, role: Role, queues: Option<&[String]>, token: &str) -> String {
    let queues = match queues {
        Some(queues) => format!("queues: {}, ", json!(queues)),
        None => String::new(),
    };
    let hash = hex::encode(digest(&SHA256, token.as_bytes()));
    format!("- {{name: {}, role: {role}, {queues}sha256: \"{hash}\"}}\n", json!(name))
}

fn check_entry(name: &str, role: Role, queues: Option<&[String]>) -> Result<(), &'static str> {
    let is_one_word = !name.contains(|c: char| c.is_control() || c.is_whitespace());
    if !is_one_word || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Err("a token's name must be one word of at most 253 bytes");
    }
    if queues.is_some() && role != Role::User {
        return Err("only a user is bound to queues; leave them out");
    }
    Ok(())
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    read_credentials(path).map_err(|error| Error::Settings(error.to_string()))
}

fn file_error(path: &Path, problem: impl Display) -> Error {
    Error::Settings(format!("{}: {problem}", path.display()))
}
