use super::*;
use crate::types::info::Holder;

fn unanswered() -> Option<Receipt> {
    let receipt = Receipt::default();
    receipt.depart();
    Some(receipt)
}

#[test]
fn tokens_in_doubt_are_released_alone_and_again_and_never_asked_with() {
    let mut rig = Rig::new(QUEUE);
    let caller = rig.join(plain);
    let lost = rig.request().unwrap();
    rig.fail(ErrorKind::Unavailable, unanswered());
    let alone = rig.exchange("1");
    assert_eq!(released(&alone), asked(&lost));
    let again = rig.exchange("g");
    assert!(asked(&again) != asked(&lost) && ages(&again) == ages(&lost));
    rig.enter(caller);
    assert!((0..6).all(|_| released(&rig.exchange("0")) == asked(&lost)));
    assert!(rig.is_finished());
}

#[test]
fn a_request_that_never_left_needs_no_release_but_for_its_ticket() {
    let mut rig = Rig::new(QUEUE);
    rig.join(plain);
    rig.request().unwrap();
    rig.fail(ErrorKind::Unavailable, None);
    let queued = rig.exchange("q");
    rig.until_request();
    rig.fail(ErrorKind::Unavailable, None);
    assert_eq!(released(&rig.exchange("0")), asked(&queued));
}

#[test]
fn failures_back_off_even_if_the_releases_between_them_succeed() {
    let mut rig = Rig::new(QUEUE);
    rig.join(plain);
    rig.request().unwrap();
    let pauses = [(); 12].map(|()| {
        let answered = Receipt::default();
        answered.answer();
        rig.fail(ErrorKind::Unavailable, Some(answered));
        let (pause, _) = rig.until_request();
        rig.report("0", Report::default());
        rig.request().unwrap();
        pause
    });
    assert!(pauses[0] == 0 && (75..=100).contains(&pauses[11]), "{pauses:?}");
}

#[test]
fn a_confirmation_that_fails_is_sent_again_and_its_turn_still_hears() {
    let (mut rig, _, first) = Rig::holding::<2>(QUEUE, plain);
    assert!(rig.hand_over(&first));
    let mut verdict = rig.line.await_verdict(first.serial);
    rig.until_request();
    rig.fail(ErrorKind::Unavailable, None);
    assert!(rig.exchange("00").confirm.is_some());
    assert!(!verdict.try_recv().unwrap().unwrap());
}

#[test]
fn a_release_that_is_sent_twice_proves_no_loss() {
    let (mut rig, _, token) = Rig::holding::<2>(QUEUE, plain);
    rig.release(&token);
    let mut verdict = rig.line.await_verdict(token.serial);
    rig.request().unwrap();
    rig.fail(ErrorKind::Unavailable, unanswered());
    rig.exchange("00");
    assert!(verdict.try_recv().unwrap().unwrap());
}

#[test]
fn a_release_whose_request_was_refused_unsent_goes_alone_and_can_prove_a_loss() {
    for kind in [ErrorKind::Unavailable, ErrorKind::Config] {
        let (mut rig, _, token) = Rig::holding::<2>(QUEUE, plain);
        rig.release(&token);
        let mut verdict = rig.line.await_verdict(token.serial);
        rig.request().unwrap();
        rig.fail(kind, None);
        assert!(released(&rig.exchange("00")).contains(&token.serial));
        assert!(!verdict.try_recv().unwrap().unwrap());
    }
}

#[test]
fn a_grant_that_the_line_knows_to_be_lost_is_not_trusted() {
    let mut rig = Rig::new(QUEUE);
    let [first, second] = [(); 2].map(|()| rig.join(plain));
    rig.exchange("gq");
    rig.exchange("g");
    assert!(rig.enter(first).until.is_none() && rig.enter(second).until.is_some());
}

#[test]
fn a_turn_learns_of_a_loss_that_came_just_before_it_began_to_watch() {
    let (mut rig, [_, second], first) = Rig::holding::<2>(QUEUE, plain);
    assert!(rig.hand_over(&first));
    let token = rig.enter(second).token;
    rig.exchange("00");
    assert!(!rig.line.set_owner(token.serial, Weak::<Nobody>::new()));
}

struct Nobody;

impl Owner for Nobody {
    fn revoked(&self, _: &crate::types::key::Key) {}
}

#[test]
fn an_error_that_no_retry_cures_ends_every_wait() {
    let mut rig = Rig::new(QUEUE);
    let callers = [(); 3].map(|()| rig.join(plain));
    rig.request().unwrap();
    rig.fail(ErrorKind::Config, None);
    for caller in callers {
        assert!(rig.collect(caller).unwrap().is_err_and(|error| error.kind() == ErrorKind::Config));
    }
    assert!(rig.is_finished());
}

#[test]
fn in_an_outage_a_request_for_callers_who_have_left_is_withdrawn() {
    let mut rig = Rig::new(QUEUE);
    let caller = rig.join(plain);
    rig.request().unwrap();
    rig.fail(ErrorKind::Unavailable, None);
    rig.request().unwrap();
    assert!(!rig.line.is_asking_for_nobody());
    rig.leave(caller);
    assert!(rig.line.step(rig.now).unwrap().withdraw);
}

#[test]
fn a_wait_ends_as_busy_only_if_the_server_said_so_last() {
    let mut rig = Rig::new(QUEUE);
    let kind =
        |rig: &Rig| rig.line.evidence.error(&rig.bid(), ms(150), None, rig.now).unwrap().kind();
    rig.join(plain);
    rig.exchange("q");
    rig.until_request();
    assert_eq!(kind(&rig), ErrorKind::Busy);
    rig.now += ms(150);
    assert_eq!(kind(&rig), ErrorKind::Unavailable);
    rig.fail(ErrorKind::Unavailable, None);
    rig.exchange("0");
    assert_eq!(kind(&rig), ErrorKind::Unavailable);
    rig.exchange("q");
    assert_eq!(kind(&rig), ErrorKind::Busy);
}

#[test]
fn a_key_that_was_kept_is_not_blamed_once_that_has_ended() {
    let mut rig = Rig::new(QUEUE);
    rig.join(plain);
    rig.request().unwrap();
    let kept = Holder::new(Some("lockattr2:aa:01,5:7:h:f"), Some(ms(100)), Limit::EXCLUSIVE);
    rig.report("q", Report { holder: Some(kept), ..Report::default() });
    let refusal = |after| rig.line.evidence.error(&rig.bid(), ms(150), None, rig.now + ms(after));
    let refusals = [60, 100].map(|after| refusal(after).unwrap());
    assert!(refusals.iter().all(|error| error.kind() == ErrorKind::Busy));
    assert_eq!(refusals.map(|error| error.retry_after()), [Some(ms(40)), None]);
}
