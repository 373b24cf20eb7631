use super::*;

#[test]
fn many_callers_have_one_ticket_with_the_first_one_s_age() {
    let mut rig = Rig::new(QUEUE);
    (0..1000).for_each(|_| _ = rig.join(plain));
    let batch = rig.exchange("qr");
    assert_eq!((ages(&batch), batch.queue.unwrap().callers), (vec![1000, 999], 1000));
}

#[test]
fn a_line_that_only_waits_asks_under_twice_a_second_or_at_its_retry() {
    let deaf = Abilities { has_wake_ups: false, ..QUEUE };
    for (abilities, pauses) in [(QUEUE, 501..=700), (deaf, 75..=100)] {
        let mut rig = Rig::new(abilities);
        rig.join(plain);
        let first = rig.exchange("q");
        for _ in 0..20 {
            let (pause, batch) = rig.until_request();
            assert!(pauses.contains(&pause) && asked(&batch) == asked(&first), "{pause}");
            rig.report("q", held_by_rival(Limit::EXCLUSIVE, ms(30_000)));
        }
    }
}

#[test]
fn it_asks_when_the_holder_or_the_first_ticket_is_due_to_expire() {
    let behind_a_ticket = Report { rival_time_left: Some(ms(90)), ahead: 5, ..Report::default() };
    for (report, pause) in [(held_by_rival(Limit::EXCLUSIVE, ms(40)), 42), (behind_a_ticket, 102)] {
        let mut rig = Rig::new(QUEUE);
        rig.join(plain);
        rig.request().unwrap();
        rig.report("q", report);
        assert_eq!(rig.until_request().0, pause);
    }
}

#[test]
fn a_ticket_whose_caller_leaves_is_released_and_replaced_at_once() {
    let mut rig = Rig::new(QUEUE);
    let [first, second] = [(); 2].map(|()| rig.join(plain));
    let before = rig.exchange("qr");
    rig.leave(first);
    let (pause, batch) = rig.until_request();
    assert_eq!((pause, released(&batch), ages(&batch)), (2, vec![asked(&before)[0]], vec![3]));
    rig.report("0q", Report::default());
    rig.leave(second);
    assert!(rig.line.has_releases());
    assert_eq!(released(&rig.exchange("0")), asked(&batch));
    assert!(rig.is_finished());
}

#[test]
fn a_wake_up_grants_a_lease_that_counts_from_the_ticket_s_request() {
    let mut rig = Rig::new(QUEUE);
    let caller = rig.join(plain);
    let (batch, sent) = (rig.exchange("q"), rig.now);
    rig.now += ms(400);
    rig.award(&batch, ms(300), ms(0));
    let margin = ms(303 + 2);
    assert_eq!(rig.enter(caller).until, Some(sent + ms(30_300) - margin));
}

#[test]
fn an_award_to_an_older_ticket_is_left_to_the_request_in_flight() {
    let mut rig = Rig::new(QUEUE);
    let caller = rig.join(plain);
    let first = rig.exchange("q");
    rig.until_request();
    rig.award(&first, ms(0), ms(0));
    rig.report("q", Report::default());
    assert!(rig.collect(caller).is_none() && rig.request().is_none());
    // With no request in flight, one has to find out.
    rig.award(&first, ms(0), ms(0));
    assert!(rig.collect(caller).is_none());
    assert_eq!(asked(&rig.request().unwrap()), asked(&first));
}

#[test]
fn an_award_that_overtakes_its_reply_counts_after_it() {
    let mut rig = Rig::new(QUEUE);
    let caller = rig.join(plain);
    let batch = rig.request().unwrap();
    rig.award(&batch, ms(0), ms(0));
    assert!(rig.collect(caller).is_none());
    rig.report("q", Report::default());
    assert!(rig.enter(caller).until.is_some());
}

#[test]
fn a_grant_whose_caller_has_left_goes_to_nobody_else() {
    for is_offered in [false, true] {
        let mut rig = Rig::new(QUEUE);
        let [first, second] = [(); 2].map(|()| rig.join(plain));
        let batch = rig.exchange("qr");
        if is_offered {
            rig.award(&batch, ms(0), ms(0));
        }
        rig.leave(first);
        rig.award(&batch, ms(0), ms(0));
        assert!(rig.collect(second).is_none());
        assert_eq!(released(&rig.exchange("1q")), [asked(&batch)[0]]);
    }
}

#[test]
fn readers_ask_together_and_the_writer_behind_them_becomes_the_ticket() {
    let mut rig = Rig::new(QUEUE);
    let callers = [reading, reading, plain, reading].map(|set| rig.join(set));
    let batch = rig.exchange("ggq");
    assert_eq!(batch.queue.unwrap().barrier, Some(ms(2)));
    assert_eq!(callers.map(|caller| rig.collect(caller).is_some()), [true, true, false, false]);
}

#[test]
fn a_crowd_of_readers_enters_in_batches_that_double() {
    let mut rig = Rig::new(QUEUE);
    (0..1000).for_each(|_| _ = rig.join(reading));
    let sizes = [(); 5].map(|()| {
        let asks = rig.request().unwrap().asks.len();
        rig.report(&"g".repeat(asks), Report::default());
        asks
    });
    assert_eq!(sizes, [17, 35, 71, 143, 257]);
}

#[test]
fn a_writer_that_joins_readers_gives_their_ticket_a_barrier_at_once() {
    let mut rig = Rig::new(QUEUE);
    rig.join(reading);
    assert_eq!(rig.exchange("q").queue.unwrap().barrier, None);
    rig.join(plain);
    let (pause, batch) = rig.until_request();
    assert_eq!((pause, batch.queue.unwrap().barrier), (1, Some(ms(2))));
}

#[test]
fn under_overload_the_ticket_bears_a_younger_caller_and_keeps_its_turn() {
    let (mut rig, mut callers) = (Rig::new(QUEUE), std::collections::VecDeque::new());
    let mut last = Batch::default();
    // One joins each ms, and gives up after 100.
    for _ in 0..300 {
        callers.push_back(rig.join(plain));
        if callers.len() > 100 {
            rig.leave(callers.pop_front().unwrap());
        }
        if let Some(batch) = rig.request() {
            let letters = "0".repeat(batch.holdings()) + &"qr"[..batch.asks.len()];
            rig.report(&letters, Report::default());
            last = batch;
        }
    }
    assert_eq!((ages(&last)[0], last.queue.unwrap().head_start), (50, ms(20)));
}

#[test]
fn each_check_in_wakes_only_the_first_few_callers() {
    let mut rig = Rig::new(QUEUE);
    for _ in 0..100 {
        let caller = rig.join(plain);
        assert!(rig.collect(caller).is_none());
    }
    rig.exchange("qr");
    rig.exchange("qr");
    assert_eq!(rig.line.take_wakers().len(), 8);
}

#[test]
fn callers_who_leave_just_after_their_grant_count_as_overload() {
    let mut rig = Rig::new(QUEUE);
    for _ in 0..20 {
        let caller = rig.join(plain);
        let (_, batch) = rig.until_request();
        rig.report(&format!("{}g", "1".repeat(batch.holdings())), Report::default());
        rig.leave(caller);
    }
    assert!(rig.line.callers.patience(rig.now).is_some());
}

#[test]
fn an_offer_names_the_oldest_caller_that_was_skipped_for_it() {
    for (departures, is_overloaded) in [(1, false), (20, true)] {
        let mut rig = Rig::new(QUEUE);
        rig.give_up_behind_rivals(departures);
        let old = rig.join(plain);
        rig.now += ms(80);
        let young = rig.join(plain);
        rig.exchange("gq");
        let (served, skipped) =
            if is_overloaded { (young, Some(old.arrived)) } else { (old, None) };
        assert_eq!(rig.enter(served).skipped, skipped);
    }
}
