use std::path::Path;
use std::process::{Command, Output};

use lockattr::ErrorKind;
use lockattr_tests::{
    Deployment, Process, Proxy, Server, Topology, has_waiters, is_free, kind, ms, until,
};

/// Runs `words` with no signal ignored. The tests may have inherited some, as under `nohup` or `&`.
fn program(words: &[&str]) -> Command {
    let mut command = Command::new("env");
    command.arg("--default-signal").args(words);
    command
}

fn run(url: &str, arguments: &[&str]) -> Command {
    run_through(&[], url, arguments)
}

fn run_through(wrapper: &[&str], url: &str, arguments: &[&str]) -> Command {
    let mut command = program(wrapper);
    command.env("LOCKATTR_URL", url).args([env!("CARGO_BIN_EXE_lockctl"), "run"]).args(arguments);
    command
}

fn outcome(command: &mut Command) -> (i32, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    (status.code().unwrap(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

/// A shell and its child, which both ignore SIGTERM. It prints the child's id, and "term" on that signal.
const STUBBORN: &str =
    "(trap '' TERM; exec sleep 600) & trap 'echo term' TERM; echo $!; while :; do sleep 0.05; done";

fn is_alive(process: &str) -> bool {
    std::fs::read_to_string(Path::new("/proc").join(process).join("stat"))
        .is_ok_and(|stat| !stat.contains(") Z "))
}

#[tokio::test]
async fn the_status_tells_what_happened() {
    let server = Server::start();
    let go = |arguments: &[&str]| outcome(&mut run(&server.unprefixed_url(), arguments));
    assert_eq!(
        go(&["k", "--", "printf", "%s|", "a b", "$HOME", "--json", "*"]),
        (0, "a b|$HOME|--json|*|".into())
    );
    assert_eq!(go(&["k", "--ttl", "1m 30s", "--", "sh", "-c", "exit 7"]).0, 7);
    assert_eq!(go(&["k", "--", "sh", "-c", "kill -9 $$"]).0, 137);
    assert_eq!([go(&["k", "--", "no-such-program"]).0, go(&["k", "--", "/"]).0], [127, 126]);
    assert!(
        matches!(go(&["k", "--ttl", "10", "--", "true"]), (2, text) if text.contains("no unit"))
    );
    assert!(is_free(&server.client(), "k").await);

    let _reader = server.client().lock("k").read().label("report").acquire().await.unwrap();
    assert_eq!(go(&["k", "--read", "--", "true"]).0, 0);
    assert!(
        matches!(go(&["k", "--wait", "0s", "--", "true"]), (75, text) if text.contains("report"))
    );
    assert_eq!([0, 1].map(|_| go(&["tick", "--min-hold", "1h", "--", "true"]).0), [0, 75]);
}

#[test]
fn commands_exclude_each_other_and_get_rising_fences() {
    for topology in [Topology::Single, Topology::Quorum, Topology::Postgres, Topology::PgBouncer] {
        let (deployment, folder) = (Deployment::start(topology), tempfile::tempdir().unwrap());
        let script = "read n < count; sleep 0.02; echo $((n + 1)) > count; echo ${LOCKATTR_FENCE-none} >> fences";
        std::fs::write(folder.path().join("count"), "0\n").unwrap();
        let start = |_| {
            let mut command = run("", &["k", "--wait", "forever"]);
            command
                .args(deployment.urls().iter().flat_map(|url| ["--url", url]))
                .args(["--", "sh", "-c", script]);
            Process::spawn(command.env("LOCKATTR_FENCE", "stale").current_dir(folder.path()))
        };
        assert!([0; 6].map(start).iter_mut().all(|process| process.wait().success()));
        let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
        assert_eq!(read("count"), "6\n");
        match topology {
            Topology::Quorum => assert_eq!(read("fences"), "none\n".repeat(6)),
            _ => assert!(
                read("fences")
                    .lines()
                    .map(|fence| fence.parse::<i64>().unwrap())
                    .is_sorted_by(|a, b| a < b)
            ),
        }
    }
}

#[tokio::test]
async fn streams_and_signals_pass_through() {
    let server = Server::start();
    let script = "trap 'exit 9' TERM; read line; echo got $line; while :; do sleep 0.05; done";
    let mut holder =
        Process::spawn(&mut run(&server.unprefixed_url(), &["k", "--", "sh", "-c", script]));
    holder.say("tea");
    assert_eq!(holder.line(), "got tea");
    let mut waiter = Process::spawn(&mut run(
        &server.unprefixed_url(),
        &["k", "--wait", "forever", "--", "true"],
    ));
    has_waiters(&server.client(), "k", 1).await;
    waiter.terminate();
    assert_eq!(waiter.wait().code(), Some(143));
    holder.terminate();
    assert_eq!(holder.wait().code(), Some(9));
    assert!(is_free(&server.client(), "k").await);
}

#[tokio::test]
async fn a_loss_stops_the_command_and_its_children() {
    let server = Server::start();
    let mut lockctl = Process::spawn(&mut run(
        &server.unprefixed_url(),
        &["k", "--ttl", "2s", "--", "sh", "-c", STUBBORN],
    ));
    let child = lockctl.line();
    assert!(is_alive(&child) && server.client().force_release("k").await.unwrap());
    assert_eq!((lockctl.line(), lockctl.wait().code()), ("term".into(), Some(76)));
    assert!(!is_alive(&child));
}

#[tokio::test]
async fn cut_off_it_stops_them_before_a_rival_can_enter() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let mut lockctl = Process::spawn(&mut run(
        &proxy.url(),
        &["k", "--prefix", "", "--ttl", "4s", "--", "sh", "-c", STUBBORN],
    ));
    let child = lockctl.line();
    proxy.set_silent(true);
    server
        .client()
        .lock("k")
        .wait_forever()
        .run(async { assert!(!is_alive(&child)) })
        .await
        .unwrap();
    assert_eq!((lockctl.line(), lockctl.wait().code()), ("term".into(), Some(76)));
}

#[test]
fn the_command_does_not_outlive_a_killed_lockctl() {
    let server = Server::start();
    let script = format!("sleep 0.2; {STUBBORN}");
    let mut lockctl =
        Process::spawn(&mut run(&server.unprefixed_url(), &["k", "--", "sh", "-c", &script]));
    let child = lockctl.line();
    lockctl.kill();
    until("the child is gone", || !is_alive(&child));
}

async fn stays_held(server: &Server, millis: u64) {
    assert_eq!(kind(server.client().lock("k").wait(ms(millis)).acquire().await), ErrorKind::Busy);
}

#[tokio::test]
async fn the_lock_is_renewed_while_a_worker_drains_after_its_shell_has_died() {
    let server = Server::start();
    let worker = "trap 'echo draining; read x; exit' TERM; echo up; while :; do sleep 0.05; done";
    let arguments = ["k", "--ttl", "4s", "--", "sh", "-c", r#"sh -c "$0"; echo done"#, worker];
    let mut lockctl = Process::spawn(&mut run(&server.unprefixed_url(), &arguments));
    assert_eq!(lockctl.line(), "up");
    lockctl.terminate();
    assert_eq!(lockctl.line(), "draining");
    stays_held(&server, 5000).await;
    lockctl.say("drained");
    assert_eq!(lockctl.wait().code(), Some(143));
    assert!(is_free(&server.client(), "k").await);
}

/// Runs a shell that starts `child` and exits with 7. Gives the child's id once that shell is gone.
fn leave_behind(server: &Server, flags: &[&str], child: &str) -> (Process, String) {
    let script = format!("exec 3<&0; ({child}) & echo $$; echo $!; exit 7");
    let lockctl =
        Process::spawn(run(&server.unprefixed_url(), flags).args(["k", "--", "sh", "-c", &script]));
    let (shell, child) = (lockctl.line(), lockctl.line());
    until("the shell is gone", || !is_alive(&shell));
    (lockctl, child)
}

#[tokio::test]
async fn a_child_that_is_left_behind_keeps_the_lock_and_gets_signals() {
    let server = Server::start();
    let (mut lockctl, child) = leave_behind(&server, &[], "read x <&3");
    stays_held(&server, 500).await;
    lockctl.terminate();
    assert_eq!(lockctl.wait().code(), Some(7));
    assert!(!is_alive(&child) && is_free(&server.client(), "k").await);
}

#[tokio::test]
async fn a_child_that_is_left_behind_ends_with_the_lock_or_with_lockctl() {
    let (server, stubborn) = (Server::start(), "trap '' TERM; read x <&3");
    let (mut lockctl, child) = leave_behind(&server, &["--ttl", "4s"], stubborn);
    assert!(server.client().force_release("k").await.unwrap());
    assert_eq!((lockctl.wait().code(), is_alive(&child)), (Some(76), false));

    let (mut lockctl, child) = leave_behind(&server, &[], "exec sleep 600");
    stays_held(&server, 500).await;
    lockctl.kill();
    until("the child is gone", || !is_alive(&child));
}

#[tokio::test]
async fn neither_a_zombie_nor_a_process_that_left_the_group_keeps_the_lock() {
    let server = Server::start();
    // The reader stays in the group. Its parent leaves, and never reaps it.
    let (mut lockctl, parent) =
        leave_behind(&server, &[], "read x <&3 & exec setsid sleep 120 2>&-");
    stays_held(&server, 500).await;
    lockctl.say("end");
    assert_eq!(lockctl.wait().code(), Some(7));
    assert!(is_alive(&parent) && is_free(&server.client(), "k").await);
    assert_eq!(outcome(&mut program(&["sh", "-c", "kill $0", &parent])).0, 0);
}

#[test]
fn a_command_that_a_signal_kills_gives_the_status_that_flock_gives() {
    let (server, file) = (Server::start(), tempfile::NamedTempFile::new().unwrap());
    for signal in [1, 9, 13, 15, 34, 40, 64] {
        let command = ["sh", "-c", &format!("kill -{signal} $$")];
        let flock = outcome(program(&["flock"]).arg(file.path()).args(command));
        assert_eq!(flock.0, 128 + signal);
        assert_eq!(outcome(run(&server.unprefixed_url(), &["k", "--"]).args(command)), flock);
    }
}

#[test]
fn ignored_signals_stay_ignored_as_under_flock() {
    let (server, file) = (Server::start(), tempfile::NamedTempFile::new().unwrap());
    for names in ["HUP", "INT,QUIT", "TERM,USR1,USR2,TSTP,ALRM,RTMIN", "CHLD"] {
        let ignore = format!("--ignore-signal={names}");
        let ignored = |command: &mut Command| {
            let (status, line) = outcome(command.args(["grep", "SigIgn", "/proc/self/status"]));
            let mask = u64::from_str_radix(line["SigIgn:".len()..].trim(), 16).unwrap();
            // Signals 32 and 33 are the C library's own.
            (status, mask & !(0b11 << 31))
        };
        assert_eq!(
            ignored(&mut run_through(&[&ignore], &server.unprefixed_url(), &["k", "--"])),
            ignored(program(&[&ignore, "flock"]).arg(file.path())),
            "{names}"
        );
    }
    let interrupted = ["k", "--", "env", "--default-signal", "sh", "-c", "kill -INT $$"];
    let mut lockctl = run_through(&["--ignore-signal=INT"], &server.unprefixed_url(), &interrupted);
    assert_eq!(outcome(&mut lockctl).0, 130);
}

#[tokio::test]
async fn under_nohup_a_hangup_ends_neither_the_wait_nor_the_command() {
    let server = Server::start();
    let holder = server.client().lock("k").acquire().await.unwrap();
    let arguments = ["k", "--wait", "forever", "--", "sh", "-c", "kill -HUP $PPID $$; exit 7"];
    let mut lockctl =
        Process::spawn(&mut run_through(&["nohup"], &server.unprefixed_url(), &arguments));
    has_waiters(&server.client(), "k", 1).await;
    assert_eq!(outcome(&mut program(&["sh", "-c", &format!("kill -HUP {}", lockctl.id())])).0, 0);
    holder.release().await.unwrap();
    assert_eq!(lockctl.wait().code(), Some(7));
}

/// The user namespace lets any user make the PID namespace.
const AS_PROCESS_1: [&str; 6] =
    ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"];

#[tokio::test]
async fn as_process_1_it_reaps_orphans_and_reports_signals() {
    let server = Server::start();
    let start = |script| {
        let arguments = ["k", "--", "sh", "-c", script];
        Process::spawn(&mut run_through(&AS_PROCESS_1, &server.unprefixed_url(), &arguments))
    };
    for (script, status) in
        [("kill -INT $$", 130), ("kill -40 $$", 168), ("kill -TERM 1; exec sleep 600", 143)]
    {
        assert_eq!(start(script).wait().code(), Some(status), "{script}");
    }
    // A zombie can still be signalled, so each loop ends only when the orphan has been reaped.
    let mut lockctl = start(
        "echo $PPID; for how in env setsid; do for signal in 15 40; do
            orphan=$($how sleep 600 >&- & echo $!); kill -$signal $orphan
            while kill -0 $orphan 2>&-; do sleep 0.02; done
        done; done; exit 7",
    );
    assert_eq!((lockctl.line(), lockctl.wait().code()), ("1".into(), Some(7)));
    assert!(is_free(&server.client(), "k").await);
}

#[tokio::test]
async fn it_reaps_while_it_waits_for_the_lock() {
    let server = Server::start();
    let _holder = server.client().lock("k").acquire().await.unwrap();
    let entry_point = ["sh", "-c", r#"exec 3<&0; read x <&3 & echo $!; exec "$@""#, "sh"];
    let arguments = ["k", "--wait", "forever", "--", "true"];
    let mut lockctl =
        Process::spawn(&mut run_through(&entry_point, &server.unprefixed_url(), &arguments));
    let child = Path::new("/proc").join(lockctl.line());
    has_waiters(&server.client(), "k", 1).await;
    lockctl.say("end");
    until("the child is reaped", || !child.exists());
}

#[test]
fn a_cooldown_follows_only_a_success() {
    for topology in [Topology::Single, Topology::Quorum, Topology::Postgres] {
        let deployment = Deployment::start(topology);
        let go = |script| {
            let mut command = run("", &["k", "--cooldown", "1 hour"]);
            command.args(deployment.urls().iter().flat_map(|url| ["--url", url]));
            outcome(command.args(["--", "sh", "-c", script]))
        };
        let ends = ["exit 3", "kill -9 $$", "true", "true"].map(go);
        assert_eq!(ends.each_ref().map(|end| end.0), [3, 137, 0, 75], "{ends:?}");
        assert!(!ends[3].1.contains("after waiting"), "{ends:?}");
    }
}

#[tokio::test]
async fn max_hold_stops_the_group_before_it_releases_and_starts_no_cooldown() {
    let server = Server::start();
    let script = "(trap '' TERM; exec sleep 600) & trap 'echo term; exit 0' TERM; echo $!; wait";
    let flags = ["k", "--ttl", "4s", "--max-hold", "2 s", "--cooldown", "1h", "--"];
    let mut lockctl =
        Process::spawn(run(&server.unprefixed_url(), &flags).args(["sh", "-c", script]));
    let child = lockctl.line();
    let rival = server.client().lock("k").wait(lockattr_tests::PATIENCE);
    rival.run(async { assert!(!is_alive(&child)) }).await.unwrap();
    assert_eq!((lockctl.line(), lockctl.wait().code()), ("term".into(), Some(124)));
    assert_eq!(
        outcome(&mut run(&server.unprefixed_url(), &["k", "--max-hold", "1h30m", "--", "true"])).0,
        0
    );
}

#[test]
fn bad_times_are_refused_before_the_command_runs() {
    let server = Server::start();
    for (flags, cause) in [
        (&["--cooldown", "10"][..], "no unit"),
        (&["--cooldown", "31d"], "30 days"),
        (&["--max-hold", "0s"], "at least 1 ms"),
        (&["--max-hold", "1m", "--min-hold", "1h"], "longer than"),
    ] {
        let (status, text) =
            outcome(run(&server.unprefixed_url(), flags).args(["k", "--", "echo", "RAN"]));
        assert!(status == 2 && text.contains(cause) && !text.contains("RAN"), "{text}");
    }
}

#[test]
fn the_label_names_the_holder_to_a_rival() {
    let server = Server::start();
    let rival = [env!("CARGO_BIN_EXE_lockctl"), "run", "k", "--wait", "0s", "--", "true"];
    for (flags, label) in [(&[][..], "lockctl"), (&["--label", "deploy 7: é"], "deploy 7: é")] {
        let (status, text) =
            outcome(run(&server.unprefixed_url(), flags).args(["k", "--"]).args(rival));
        assert!(status == 75 && text.contains(&format!("as \"{label}\"")), "{text}");
    }
}

/// A shell at a terminal, in which `$L` runs a command under the lock.
fn at_a_terminal(server: &Server, script: &str) -> Process {
    let lockctl =
        format!("{} run k --url {} --", env!("CARGO_BIN_EXE_lockctl"), server.unprefixed_url());
    let mut command = program(&["script", "-qec", &format!("stty -echo; {script}"), "/dev/null"]);
    Process::spawn(command.env("L", lockctl).env("SHELL", "/bin/bash"))
}

#[test]
fn the_command_and_a_pager_can_both_use_the_terminal() {
    let server = Server::start();
    let command = "echo up >&2; read x </dev/tty; echo $x; while echo; do sleep 0.05; done";
    let pager = "read x; echo command $x; read x </dev/tty; echo pager $x";
    let mut shell = at_a_terminal(
        &server,
        &format!("set -m; echo | $L sh -c '{command}' | sh -c '{pager}'; echo end $?"),
    );
    assert_eq!(shell.line().trim(), "up");
    shell.say("\x1atea");
    assert_eq!(shell.line().trim(), "command tea");
    shell.say("milk");
    assert_eq!([shell.line().trim(), shell.line().trim()], ["pager milk", "end 0"]);
}

#[tokio::test]
async fn an_interrupt_at_the_terminal_ends_the_calling_script_too() {
    let server = Server::start();
    for first in ["true", "stty -echo"] {
        let mut shell = at_a_terminal(
            &server,
            &format!("$L sh -c '{first}; echo up; exec sleep 600'; echo went on"),
        );
        assert_eq!(shell.line().trim(), "up");
        shell.say("\x03");
        assert_eq!(shell.wait().code(), Some(130));
        assert!(is_free(&server.client(), "k").await);
    }
}

/// An interactive shell ignores these signals inside `$(...)`.
#[test]
fn the_command_gets_the_terminal_where_job_control_signals_were_ignored() {
    let server = Server::start();
    let mut shell =
        at_a_terminal(&server, "trap '' TSTP TTIN TTOU; $L sh -c 'echo up; read x; echo got $x'");
    assert_eq!(shell.line().trim(), "up");
    shell.say("tea");
    assert_eq!(shell.line().trim(), "got tea");
}

#[test]
fn a_child_of_a_program_that_ignores_job_control_gets_the_terminal() {
    let server = Server::start();
    let mut shell = at_a_terminal(&server, "echo up; $L timeout --foreground 60 head -n1");
    assert_eq!(shell.line().trim(), "up");
    shell.say("tea");
    assert_eq!(shell.line().trim(), "tea");
    assert!(shell.wait().success());
}

#[tokio::test]
async fn the_guard_starts_though_lockctl_was_replaced_during_the_wait() {
    let (server, folder) = (Server::start(), tempfile::tempdir().unwrap());
    let copy = folder.path().join("lockctl");
    std::fs::copy(env!("CARGO_BIN_EXE_lockctl"), &copy).unwrap();
    let holder = server.client().lock("k").acquire().await.unwrap();
    let script = format!("sleep 0.2; {STUBBORN}");
    let mut standby = program(&[copy.to_str().unwrap(), "run", "k", "--wait", "forever"]);
    let mut standby = Process::spawn(standby.args([
        "--url",
        &server.unprefixed_url(),
        "--",
        "sh",
        "-c",
        &script,
    ]));
    has_waiters(&server.client(), "k", 1).await;
    std::fs::remove_file(&copy).unwrap();
    holder.release().await.unwrap();
    let child = standby.line();
    standby.kill();
    until("the child is gone", || !is_alive(&child));
}

#[tokio::test]
async fn without_a_guard_the_command_does_not_start() {
    let server = Server::start();
    let hide_proc = r#"mount -t tmpfs none /proc && exec "$@""#;
    let wrapper = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", hide_proc, "sh"];
    let mut lockctl = run_through(&wrapper, &server.unprefixed_url(), &["k", "--", "echo", "RAN"]);
    let (status, text) = outcome(&mut lockctl);
    assert!(status == 126 && text.contains("guard") && !text.contains("RAN"), "{text}");
    assert!(is_free(&server.client(), "k").await);
}

#[tokio::test]
async fn the_status_is_the_same_if_nobody_reads_the_errors() {
    let server = Server::start();
    let _holder = server.client().lock("held").acquire().await.unwrap();
    for (url, arguments, status) in [
        (&*server.unprefixed_url(), ["held", "--wait=0s", "--", "true"], 75),
        (&*server.unprefixed_url(), ["k", "--wait=0s", "--", "no-such-program"], 127),
        ("postgres://h?sslmode=disable&sslrootcert=system", ["k", "--permits=0", "--", "true"], 2),
    ] {
        let (_, unread) = std::io::pipe().unwrap();
        assert_eq!(run(url, &arguments).stderr(unread).status().unwrap().code(), Some(status));
    }
}
