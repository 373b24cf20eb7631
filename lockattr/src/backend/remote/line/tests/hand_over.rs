use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::*;
use crate::types::key::Key;

fn verdict(verdict: &mut Verdict) -> Option<bool> {
    verdict.try_recv().ok().map(Result::unwrap)
}

#[test]
fn each_turn_has_its_own_token_with_one_id_and_one_reply_answers_them_all() {
    let mut rig = Rig::new(QUEUE);
    let callers = ["a", "b", "c"].map(|label| rig.join(|bid| bid.label = token::label(label)));
    rig.exchange("gq");
    let (mut token, mut verdicts) = (rig.enter(callers[0]).token, Vec::new());
    for (caller, label) in callers[1..].iter().zip(["b", "c"]) {
        assert!(rig.hand_over(&token));
        verdicts.push(rig.line.await_verdict(token.serial));
        let next = rig.enter(*caller);
        assert!(token::id(&next.token.text) == token::id(&token.text) && next.until.is_some());
        assert_eq!(token::origin(&next.token.text).unwrap().label().unwrap(), label);
        token = next.token;
    }
    assert!(verdicts.iter_mut().all(|it| verdict(it).is_none()));
    assert_eq!(rig.exchange("01").confirm.unwrap().text, token.text);
    assert!(verdicts.iter_mut().all(|it| verdict(it) == Some(true)));
}

#[test]
fn a_turn_is_not_answered_by_a_request_that_left_before_it_ended() {
    let (mut rig, callers, first) = Rig::holding::<4>(QUEUE, plain);
    assert!(rig.hand_over(&first));
    let second = rig.enter(callers[1]).token;
    rig.until_request();
    assert!(rig.hand_over(&second));
    let mut late = rig.line.await_verdict(second.serial);
    rig.report("01qr", Report::default());
    assert_eq!(verdict(&mut late), None);
    rig.exchange("00q");
    assert_eq!(verdict(&mut late), Some(false));
}

#[test]
fn a_confirmation_that_finds_the_key_gone_ends_every_turn_since() {
    struct Turn(AtomicBool);
    impl Owner for Turn {
        fn revoked(&self, _: &Key) {
            self.0.store(true, SeqCst);
        }
    }
    let (mut rig, callers, first) = Rig::holding::<4>(QUEUE, plain);
    assert!(rig.hand_over(&first));
    let mut verdicts = vec![rig.line.await_verdict(first.serial)];
    let second = rig.enter(callers[1]).token;
    rig.until_request();
    assert!(rig.hand_over(&second));
    verdicts.push(rig.line.await_verdict(second.serial));
    let (third, running) = (rig.enter(callers[2]).token, Arc::new(Turn(false.into())));
    rig.line.set_owner(third.serial, Arc::<Turn>::downgrade(&running));

    rig.report("00qr", Report::default());
    assert!(verdicts.iter_mut().all(|it| verdict(it) == Some(false)));
    rig.line.step(rig.now).unwrap().revoke.unwrap().upgrade().unwrap().revoked(&"k".into());
    assert!(running.0.load(SeqCst) && !rig.hand_over(&third));
}

#[test]
fn no_turn_starts_on_a_confirmation_that_is_20_ms_old() {
    let hands_over = |after| {
        let (mut rig, _, token) = Rig::holding::<2>(QUEUE, plain);
        rig.now += ms(after);
        rig.hand_over(&token)
    };
    assert_eq!([19, 20].map(hands_over), [true, false]);

    let (mut rig, callers, token) = Rig::holding::<2>(QUEUE, plain);
    assert!(rig.hand_over(&token));
    rig.now += ms(20);
    assert_eq!(rig.enter(callers[1]).until, None, "a caller that is slow to collect must renew");
}

/// How many of 30 callers, 1 ms apart, enter in a row, when a rival arrived just after the third.
fn run_before_a_rival(set: fn(&mut Bid)) -> usize {
    let mut rig = Rig::new(QUEUE);
    let callers = [(); 30].map(|()| rig.join(set));
    rig.request().unwrap();
    rig.report("gq", Report { rival_age: Duration::from_micros(27_500), ..Report::default() });
    let hands_over = |caller: &&Position| {
        let token = rig.enter(**caller).token;
        rig.hand_over(&token)
    };
    callers.iter().take_while(hands_over).count() + 1
}

#[test]
fn a_hand_over_passes_no_rival_but_by_the_tolerance_of_batched_order() {
    assert_eq!(run_before_a_rival(plain), 3);
    assert_eq!(run_before_a_rival(|bid| bid.is_batched = true), 23);
}

#[test]
fn a_caller_that_arrived_after_the_last_reply_goes_through_the_server() {
    let (mut rig, _, token) = Rig::holding::<1>(QUEUE, plain);
    rig.now += ms(1);
    rig.join(plain);
    assert!(!rig.hand_over(&token));
    rig.release(&token);
    let batch = rig.request().unwrap();
    assert_eq!((released(&batch), batch.asks.len()), (vec![token.serial], 1));
}

#[test]
fn a_lease_is_handed_over_only_on_its_own_terms() {
    let others: [fn(&mut Bid); 3] =
        [reading, |bid| bid.terms.ttl = ms(1000), |bid| bid.terms.renewed = false];
    for other in others {
        let mut rig = Rig::new(QUEUE);
        let [first, _] = [plain, other].map(|set| rig.join(set));
        rig.exchange("gq");
        let token = rig.enter(first).token;
        assert!(!rig.hand_over(&token));
    }
    let (mut rig, _, token) = Rig::holding::<2>(QUEUE, |bid| bid.terms.renewed = false);
    assert!(!rig.hand_over(&token), "each turn needs all of its `ttl`");
    let (mut rig, _, token) = Rig::holding::<2>(QUEUE, plain);
    assert!(!rig.line.hand_over(token.serial, TERMS.ttl * 2, rig.now + TERMS.ttl, rig.now));
}

#[test]
fn a_grant_that_replicas_must_have_is_renewed_by_its_caller() {
    let mut rig = Rig::new(Abilities { grants_need_renewal: true, ..QUEUE });
    let caller = rig.join(plain);
    rig.exchange("g");
    assert_eq!(rig.enter(caller).until, None);
}

#[test]
fn a_release_cannot_overtake_a_confirmation() {
    let (mut rig, callers, first) = Rig::holding::<2>(QUEUE, plain);
    assert!(rig.hand_over(&first));
    let last = rig.enter(callers[1]).token;
    rig.until_request();
    assert!(rig.line.end_turn(last.serial, rig.now));

    let (mut rig, _, only) = Rig::holding::<1>(QUEUE, plain);
    assert!(!rig.line.end_turn(only.serial, rig.now), "with no use for the key, it goes directly");
}
