//! Our child processes: the command, the guard, and any orphans that the system hands to us.

use std::convert::Infallible;
use std::fs;
use std::iter::from_fn;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::sys::signal::killpg;
use nix::unistd::Pid;
use rustix::process::{WaitOptions, wait};

use super::signals::Signals;

/// Makes us the parent of the command's orphans, so that their ends wake us and leave no zombies.
pub fn adopt_orphans() {
    // Without it, `is_empty` still finds their ends, a little later.
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_child_subreaper(true);
}

/// Reaps every child that has ended. Gives those, and the ones that have newly stopped.
pub fn reap() -> Vec<(Pid, ExitStatus)> {
    // The `waitpid` of nix loses the status of a child that a real-time signal has killed.
    from_fn(|| wait(WaitOptions::NOHANG | WaitOptions::UNTRACED).ok()?)
        .map(|(id, status)| {
            (Pid::from_raw(id.as_raw_nonzero().get()), ExitStatus::from_raw(status.as_raw()))
        })
        .collect()
}

/// For the time before the command starts, in which process 1 is handed orphans too.
pub async fn keep_reaping(mut sigchld: Signals) -> Infallible {
    loop {
        reap();
        sigchld.next().await;
    }
}

/// Whether nothing in `group` can run any more. A member that we may not signal still counts.
pub fn is_empty(group: Pid) -> bool {
    killpg(group, None) == Err(Errno::ESRCH) || has_only_zombies(group)
}

/// A zombie stays in its group for as long as its parent, which may have left, does not reap it.
#[cfg(target_os = "linux")]
fn has_only_zombies(group: Pid) -> bool {
    use nix::sys::wait::{Id, WaitPidFlag, waitid};

    // We hear of our own children's ends, so the usual case needs no scan.
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    if waitid(Id::PGid(group), peek) != Err(Errno::ECHILD) {
        return false;
    }
    // A scan can miss the child of a member that forks and exits meanwhile, so two must agree.
    members(group).is_some_and(|first| {
        !first.is_empty() && first.iter().all(Member::is_zombie) && members(group) == Some(first)
    })
}

#[cfg(not(target_os = "linux"))]
fn has_only_zombies(_: Pid) -> bool {
    false
}

pub fn has_stopped_member(group: Pid) -> bool {
    members(group).is_some_and(|members| members.iter().any(|member| member.state == "T"))
}

#[derive(PartialEq)]
struct Member {
    path: PathBuf,
    state: String,
    has_one_thread: bool,
}

#[cfg(target_os = "linux")]
impl Member {
    /// A process also shows as a zombie when only its main thread has ended.
    fn is_zombie(&self) -> bool {
        self.state == "Z" && self.has_one_thread
    }
}

/// `None` if `/proc` cannot tell.
fn members(group: Pid) -> Option<Vec<Member>> {
    // The `/proc` of another PID namespace numbers processes differently.
    if fs::read_link("/proc/self").ok()?.to_str()? != std::process::id().to_string() {
        return None;
    }
    let (group, mut members) = (group.to_string(), Vec::new());
    for entry in fs::read_dir("/proc").ok()? {
        let path = entry.ok()?.path();
        let Ok(stat) = fs::read(path.join("stat")) else { continue };
        // The program's name comes first, in brackets, and may hold any bytes.
        let stat = String::from_utf8_lossy(&stat);
        let Some((_, fields)) = stat.rsplit_once(") ") else { continue };
        let field = |index| fields.split(' ').nth(index);
        let (state, its_group, threads) = (field(0)?, field(2)?, field(17)?);
        if its_group == group {
            members.push(Member { path, state: state.into(), has_one_thread: threads == "1" });
        }
    }
    Some(members)
}
