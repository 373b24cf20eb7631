//! When requests go, and what their failures mean.

use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::*;
use crate::backend::remote::{Lines, PendingRelease};

fn sent() -> Option<Receipt> {
    Some(Receipt::default()).filter(Receipt::depart)
}

#[test]
fn check_ins_keep_a_place_alive_and_slow_down_in_a_crowd() {
    let cases = [
        // retry, ttl, crowd, lines, the holder's time left, and the longest pause
        (100, 30_000, 16, 256, 9000, 100),
        (9000, 30_000, 1, 1, 9000, 500),
        (9000, 600, 1, 1, 9000, 200),
        (100, 30_000, 17, 1, 10, 200),
        (100, 30_000, 1, 600, 10, 300),
        (100, 30_000, 1000, 1, 10, 850),
        (100, 30_000, 1, 1, 10, 12),
    ];
    for (retry, ttl, crowd, lines, left, most) in cases {
        let mut rig = Rig::new(QUEUE);
        rig.join(|bid| (bid.retry, bid.terms.ttl) = (ms(retry), ms(ttl)));
        rig.request();
        let holder = Some(Holder::new(None, Some(ms(left)), Limit::EXCLUSIVE));
        let report =
            Report { answers: vec![Answer::Queued], queued: 1, crowd, holder, ..Report::default() };
        rig.line.pace.lines.0 = lines;
        rig.line.reported(report, rig.now);
        let pause = rig.until_request().0;
        assert!((most * 3 / 4..=most).contains(&pause), "{pause} is not about {most}");
    }
}

#[test]
fn failures_back_off_and_only_a_token_that_may_have_arrived_is_kept() {
    let mut rig = Rig::new(QUEUE);
    rig.join(plain);
    let first = asked(&rig.request().unwrap());
    rig.fail(ErrorKind::Unavailable, None);
    let second = asked(&rig.request().unwrap());
    assert_ne!(first, second);
    for most in [5, 10, 20, 40, 80, 100, 100] {
        rig.fail(ErrorKind::Unavailable, sent());
        let (pause, batch) = rig.until_request();
        assert!((most * 3 / 4..=most).contains(&pause) && asked(&batch) == second);
    }
}

#[test]
fn a_single_attempt_is_sent_twice_and_a_lasting_error_ends_every_wait() {
    let mut rig = Rig::new(QUEUE);
    let [a, b] = [once, plain].map(|set| rig.join(set));
    for seen in ["waits", "Unavailable"] {
        rig.until_request();
        rig.fail(ErrorKind::Unavailable, None);
        assert_eq!([rig.look(a), rig.look(b)], [seen, "waits"]);
    }
    rig.until_request();
    rig.fail(ErrorKind::Config, None);
    assert!(rig.look(b) == "Config" && rig.is_finished());
}

#[test]
fn busy_needs_the_server_s_word_and_no_silence_or_failure_since() {
    let mut rig = Rig::new(QUEUE);
    rig.join(plain);
    rig.request();
    assert_eq!(rig.verdict(), "unknown");
    rig.report("q", Report { queued: 1, ..Report::default() });
    rig.until_request();
    for (pause, kind) in [(149, "Busy"), (1, "Unavailable")] {
        rig.now += ms(pause);
        assert_eq!(rig.verdict(), kind);
    }
    rig.fail(ErrorKind::Unavailable, None);
    assert_eq!(rig.verdict(), "Unavailable");
    rig.exchange("", 1);
    assert_eq!(rig.verdict(), "Busy");
}

#[test]
fn a_grant_that_the_replicas_do_not_confirm_is_no_reason_for_busy() {
    let mut rig = Rig::new(Abilities { confirms_grants: true, ..QUEUE });
    let [a, _] = [(); 2].map(|()| rig.join(plain));
    let serial = asked(&rig.exchange("gq", 1))[0];
    assert_eq!([rig.look(a), rig.verdict()], ["waits", "unknown"]);
    rig.request();
    rig.line.confirmed(serial, rig.now, Err(LockError::unavailable("no replica")), rig.now);
    rig.exchange("g", 1);
    assert_eq!(rig.verdict(), "Unavailable");
}

fn release(rig: &mut Rig, doubt: Option<Receipt>) -> oneshot::Receiver<()> {
    let (caller, confirmed) = oneshot::channel();
    let watchers = Watchers { caller: Some(caller), site: Some(SITES[0]), exit_delay: None };
    let release = PendingRelease::new(rig.line.mint.token("", &None), ms(1000), doubt);
    rig.line
        .releaser
        .add(PendingRelease { watchers, keep_until: Some(rig.now + ms(70)), ..release }, rig.now);
    confirmed
}

#[test]
fn a_release_is_repeated_only_while_a_request_may_follow_it() {
    for (answered_after, pauses) in [(9, &[25, 75, 200, 400, 800, 1600][..]), (1, &[25, 75])] {
        let (mut rig, doubt) = (Rig::new(QUEUE), sent());
        let mut confirmed = release(&mut rig, doubt.clone());
        assert_eq!(rig.exchange("", 0).releases[0].keep, ms(70));
        assert!(confirmed.try_recv().is_ok());
        for (repeat, expected) in pauses.iter().enumerate() {
            doubt.iter().filter(|_| repeat == answered_after).for_each(Receipt::answer);
            let (pause, batch) = rig.until_request();
            assert_eq!((pause, batch.releases[0].keep), (*expected, Duration::ZERO));
            rig.report("", Report::default());
        }
        assert!(rig.is_finished());
    }
}

#[test]
fn a_failing_release_warns_once_lets_its_caller_go_and_ends_with_its_token() {
    for (doubt, lasts) in [(None, 1000), (sent(), 60_000)] {
        let mut rig = Rig::new(QUEUE);
        let (start, mut confirmed, mut warnings) = (rig.now, release(&mut rig, doubt), Vec::new());
        while rig.line.has_releases() {
            rig.until_request();
            warnings.push(rig.fail(ErrorKind::Unavailable, None));
            let is_let_go = confirmed.try_recv() == Err(oneshot::error::TryRecvError::Closed);
            assert_eq!(is_let_go, warnings.len() > 1);
        }
        assert!(warnings[0] && !warnings[1..].contains(&true));
        assert!((ms(lasts)..=ms(lasts + 500)).contains(&(rig.now - start)));
    }
}

#[test]
fn in_an_outage_a_first_ask_is_withdrawn_once_its_waiter_has_left() {
    for (has_failed, doubt, is_withdrawn) in
        [(false, None, false), (true, None, true), (true, sent(), false)]
    {
        let mut rig = Rig::new(QUEUE);
        let a = rig.join(plain);
        rig.request();
        if has_failed {
            rig.fail(ErrorKind::Unavailable, doubt);
            rig.request();
        }
        assert!(!rig.line.is_asking_for_nobody());
        rig.leave(a);
        assert_eq!(rig.line.step(rig.now).unwrap().withdraw, is_withdrawn);
    }
}

/// Otherwise its driver would withdraw the same request again and again, until the run had ended.
#[test]
fn with_no_request_in_flight_there_is_none_to_withdraw() {
    let mut rig = Rig::new(QUEUE);
    let a = rig.join(plain);
    rig.request();
    rig.fail(ErrorKind::Unavailable, None);
    rig.leave(a);
    rig.line.run = Some(rig.now + MAX_RUN);
    assert!(!rig.line.step(rig.now).unwrap().withdraw);
}

#[test]
fn only_a_newcomer_with_a_shorter_retry_brings_the_next_poll_forward() {
    for (retry, polls) in [(100, false), (99, true)] {
        let mut rig = Rig::new(NO_QUEUE);
        rig.join(plain);
        rig.exchange("r", 0);
        rig.join(|bid| bid.retry = ms(retry));
        assert_eq!(rig.request().is_some(), polls);
    }
}

#[tokio::test(start_paused = true)]
async fn a_driver_is_woken_only_for_work_that_is_due_before_it_would_wake() {
    let (lines, key, (Rig { line, now }, [a, ..])) =
        (Lines::default(), "k".into(), Rig::queued::<2>());
    let sooner = lines.open(&key, || line, |_, _| ()).1.unwrap();
    for (next_poll, is_woken) in [(60, false), (40, true)] {
        lines.step(&key, QUEUE, |line, _| line.pace.next_poll = now + ms(50));
        lines.change("k", |line, _| line.pace.next_poll = now + ms(next_poll));
        assert_eq!(sooner.notified().now_or_never().is_some(), is_woken);
    }
    assert!(!lines.have_releases());
    lines.change("k", |line, now| line.leave(a, Watchers::default(), now));
    assert!(lines.have_releases());
}
