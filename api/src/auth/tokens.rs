//! The file of tokens. A token is 256 random bits, so a plain SHA-256 is enough to keep it.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use axum::http::{HeaderMap, header};
use serde::{Deserialize, Serialize};
use tightknit_client::shared::{random_token, read_credentials};
use tightknit_topology::shared::{self, Located};

use super::{Authentication, Caller};
use crate::Error;

const MAX_NAME_BYTES: usize = 253;

/// What a token allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// Seeing all but secrets.
    Reader,
    /// That, and allocations of its own name in its own queues.
    User,
    /// Registering and reporting the node of its own name.
    Node,
    /// Everything.
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Reader => "reader",
            Self::User => "user",
            Self::Node => "node",
            Self::Admin => "admin",
        })
    }
}

pub(super) struct Identity {
    pub name: String,
    pub role: Role,
    pub queues: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: Located,
    role: Role,
    queues: Option<Vec<String>>,
    sha256: Located,
}

/// By hash. `None` lets everyone in.
#[derive(Default)]
pub(crate) struct Tokens(Option<HashMap<[u8; 32], Arc<Identity>>>);

impl Tokens {
    pub fn load(path: Option<&Path>) -> Result<Self, Error> {
        let Some(path) = path else { return Ok(Self(None)) };
        Self::parse(&read(path)?).map_err(|problem| in_file(path, problem))
    }

    fn parse(file: &[u8]) -> Result<Self, String> {
        let entries: Option<Vec<Entry>> =
            shared::document(file).map_err(|error| error.to_string())?;
        let mut by_hash = HashMap::new();
        for Entry { name, role, queues, sha256 } in entries.unwrap_or_default() {
            let refuse = |problem: &str| format!("{}: {problem}", name.place(String::new));
            let mut hash = [0; 32];
            // The value is not quoted back, since it may be a token that was pasted by mistake.
            hex::decode_to_slice(sha256.text().trim(), &mut hash).map_err(|_| {
                refuse("`sha256` must be 64 hexadecimal digits; `tightknit token` writes it")
            })?;
            check(name.text(), role, queues.as_deref()).map_err(refuse)?;
            let identity = Identity {
                name: name.text().into(),
                role,
                queues: queues.unwrap_or(vec!["default".into()]),
            };
            if by_hash.insert(hash, Arc::new(identity)).is_some() {
                return Err(refuse("this token is listed twice; keep one"));
            }
        }
        Ok(Self(Some(by_hash)))
    }

    pub fn authenticate(&self, headers: &HeaderMap) -> Authentication {
        let Some(by_hash) = &self.0 else { return Authentication(Ok(Caller(None))) };
        Authentication(match bearer(headers) {
            None => Err("this service needs a token"),
            Some(token) => {
                let identity = by_hash.get(digest(&SHA256, token.as_bytes()).as_ref());
                identity
                    .map(|identity| Caller(Some(Arc::clone(identity))))
                    .ok_or("the token is unknown or revoked")
            }
        })
    }
}

pub(super) fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

fn check(name: &str, role: Role, queues: Option<&[String]>) -> Result<(), &'static str> {
    if !(1..=MAX_NAME_BYTES).contains(&name.len())
        || name.contains(|c: char| c.is_control() || c.is_whitespace())
    {
        Err("a token's name must be one word of at most 253 bytes")
    } else if queues.is_some() && role != Role::User {
        Err("only a user is bound to queues; leave them out")
    } else {
        Ok(())
    }
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    read_credentials(path).map_err(|error| Error::Settings(error.to_string()))
}

fn in_file(path: &Path, problem: impl fmt::Display) -> Error {
    Error::Settings(format!("{}: {problem}", path.display()))
}

/// Makes a token, adds its hash to the file at `path`, and returns it. A user with no `queues` has `default`.
pub fn issue_token(
    path: &Path,
    name: &str,
    role: Role,
    queues: &[String],
) -> Result<String, Error> {
    let queues = Some(queues).filter(|queues| !queues.is_empty());
    check(name, role, queues).map_err(|problem| Error::Settings(problem.into()))?;
    let io = |error: std::io::Error| in_file(path, error);
    let token = format!("tk_{}{}", random_token().map_err(io)?, random_token().map_err(io)?);
    let mut file = File::options().append(true).create(true).mode(0o640).open(path).map_err(io)?;
    file.lock().map_err(io)?;
    let old = read(path)?;
    Tokens::parse(&old).map_err(|problem| in_file(path, problem))?;
    let line = format!(
        "{}- {{name: {}, role: {role}, {}sha256: \"{}\"}}\n",
        if old.last().is_some_and(|&last| last != b'\n') { "\n" } else { "" },
        serde_json::json!(name),
        queues.map(|queues| format!("queues: {}, ", serde_json::json!(queues))).unwrap_or_default(),
        hex::encode(digest(&SHA256, token.as_bytes())),
    );
    Tokens::parse(&[&old, line.as_bytes()].concat()).map_err(|_| {
        in_file(
            path,
            "a line cannot be added; save it in UTF-8, with each entry starting a line with `- `",
        )
    })?;
    file.write_all(line.as_bytes()).and_then(|()| file.sync_all()).map_err(io)?;
    Ok(token)
}
