//! Whose processes the ranks are.

use std::ffi::CString;
use std::io;

use nix::sys::signal::Signal;
use nix::unistd::{Uid, User, getppid, initgroups, setgid, setuid};

/// Below this, an account belongs to the system.
const FIRST_PERSON_UID: u32 = 1000;

/// The Unix account under which an agent starts ranks.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Account {
    /// This one, for all jobs. It may not be root.
    Named(String),
    /// The same, and it may be root.
    NamedOrRoot(String),
    /// The one with the name of the token that launched the job. It may not be a system account.
    Owner,
}

impl Account {
    /// Refuses at the start what would fail for every job.
    pub(super) fn check(&self) -> Result<(), String> {
        match self {
            Self::Owner if !Uid::effective().is_root() => {
                Err("only an agent that runs as root can start ranks as their owners".into())
            }
            Self::Owner => Ok(()),
            _ => self.user(None).map(drop),
        }
    }

    pub(super) fn user(&self, owner: Option<&str>) -> Result<User, String> {
        let name = match self {
            Self::Named(name) | Self::NamedOrRoot(name) => name,
            Self::Owner => {
                owner.ok_or("ranks run as their owner here, so the service needs tokens")?
            }
        };
        let user = User::from_name(name)
            .ok()
            .flatten()
            .ok_or(format!("this machine has no account {name:?}"))?;
        match self {
            Self::Named(_) if user.uid.is_root() => Err("whoever may allocate would get root on this machine; name another account, or add --allow-root".into()),
            Self::Owner if user.uid.as_raw() < FIRST_PERSON_UID => Err(format!("{name} is a system account, so no rank runs under it")),
            _ if user.uid != Uid::effective() && !Uid::effective().is_root() => Err(format!("only an agent that runs as root or as {name} can start ranks as {name}")),
            _ => Ok(user),
        }
    }
}

/// Makes this process the account's for good, with all its groups.
pub(super) fn assume(name: &str) -> io::Result<()> {
    let (user, agent) = (User::from_name(name)?.ok_or(io::ErrorKind::NotFound)?, getppid());
    if user.uid != Uid::effective() {
        initgroups(&CString::new(name)?, user.gid)
            .and_then(|()| setgid(user.gid))
            .and_then(|()| setuid(user.uid))?;
    }
    // The change of account has cleared it.
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    if getppid() == agent { Ok(()) } else { Err(io::Error::other("the agent has gone")) }
}
