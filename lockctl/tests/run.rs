use std::path::Path;
use std::process::{Command, Output};

use lockattr_tests::{Deployment, Process, Proxy, Server, Topology, has_waiters, is_free, until};

fn run(url: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lockctl"));
    command.env("LOCKATTR_URL", url).arg("run").args(arguments);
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
    let go = |arguments: &[&str]| outcome(&mut run(&server.url(), arguments));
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
    let mut holder = Process::spawn(&mut run(&server.url(), &["k", "--", "sh", "-c", script]));
    holder.say("tea");
    assert_eq!(holder.line(), "got tea");
    let mut waiter =
        Process::spawn(&mut run(&server.url(), &["k", "--wait", "forever", "--", "true"]));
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
    let mut lockctl =
        Process::spawn(&mut run(&server.url(), &["k", "--ttl", "2s", "--", "sh", "-c", STUBBORN]));
    let child = lockctl.line();
    assert!(is_alive(&child) && server.client().force_release("k").await.unwrap());
    assert_eq!((lockctl.line(), lockctl.wait().code()), ("term".into(), Some(76)));
    until("the child is gone", || !is_alive(&child));
}

#[tokio::test]
async fn cut_off_it_stops_them_before_a_rival_can_enter() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let mut lockctl =
        Process::spawn(&mut run(&proxy.url(), &["k", "--ttl", "4s", "--", "sh", "-c", STUBBORN]));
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
    let mut lockctl = Process::spawn(&mut run(&server.url(), &["k", "--", "sh", "-c", &script]));
    let child = lockctl.line();
    lockctl.kill();
    until("the child is gone", || !is_alive(&child));
}

/// A shell at a terminal, in which `$L` runs a command under the lock.
fn at_a_terminal(server: &Server, script: &str) -> Process {
    let lockctl = format!("{} run k --url {} --", env!("CARGO_BIN_EXE_lockctl"), server.url());
    let mut command = Command::new("script");
    command.args(["-qec", &format!("stty -echo; {script}"), "/dev/null"]);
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
