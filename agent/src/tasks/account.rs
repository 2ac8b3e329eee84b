//! The Unix account under which a task's ranks run.

use std::ffi::CString;
use std::io;

use nix::unistd::{Gid, Uid, User, initgroups, setgid, setuid};
use serde::{Deserialize, Serialize};

/// An account with a lower user id belongs to the system.
const FIRST_PERSON_UID: u32 = 1000;

/// The Unix account under which an agent starts ranks.
#[derive(Debug, Clone)]
pub enum Account {
    /// The account of this name, for all tasks. It must not be root.
    Named(String),
    /// The account of this name, for all tasks. It may be root.
    NamedOrRoot(String),
    /// For each task, the account with the name of the token that launched the task. It must not
    /// be a system account.
    Owner,
}

/// An account as the agent has found it, so that a supervisor need not look it up again.
#[derive(Serialize, Deserialize)]
pub(super) struct Identity {
    pub name: String,
    uid: u32,
    gid: u32,
}

impl Identity {
    pub fn of(user: &User) -> Self {
        Self { name: user.name.clone(), uid: user.uid.as_raw(), gid: user.gid.as_raw() }
    }
}

impl Account {
    /// Refuses, when the agent starts, a setting under which every task would fail.
    pub(super) fn check(&self) -> Result<(), String> {
        match self {
            Self::Named(_) | Self::NamedOrRoot(_) => {
                self.user(None)?;
                Ok(())
            }
            Self::Owner if Uid::effective().is_root() => Ok(()),
            Self::Owner => {
                Err("only an agent that runs as root can start ranks as their owners".into())
            }
        }
    }

    /// The user for the ranks of a task, given the name of the token that launched the task.
    pub(super) fn user(&self, owner: Option<&str>) -> Result<User, String> {
        let name = match self {
            Self::Named(name) | Self::NamedOrRoot(name) => name,
            Self::Owner => {
                owner.ok_or("ranks run as their owner here, so the service needs tokens")?
            }
        };
        let Ok(Some(user)) = User::from_name(name) else {
            return Err(format!("this machine has no account {name:?}"));
        };
        if matches!(self, Self::Named(_)) && user.uid.is_root() {
            let problem = "whoever may allocate would get root on this machine; name another \
                           account, or add --allow-root";
            return Err(problem.into());
        }
        if matches!(self, Self::Owner) && user.uid.as_raw() < FIRST_PERSON_UID {
            return Err(format!("{name} is a system account, so no rank runs under it"));
        }
        let agent_uid = Uid::effective();
        if user.uid != agent_uid && !agent_uid.is_root() {
            return Err(format!(
                "only an agent that runs as root or as {name} can start ranks as {name}"
            ));
        }
        Ok(user)
    }
}

/// Switches this process to an account and all its groups for good.
pub(super) fn switch_to(account: &Identity) -> io::Result<()> {
    let uid = Uid::from_raw(account.uid);
    let gid = Gid::from_raw(account.gid);
    if uid != Uid::effective() {
        initgroups(&CString::new(account.name.as_str())?, gid)?;
        setgid(gid)?;
        setuid(uid)?;
    }
    Ok(())
}
