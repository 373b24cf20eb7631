use super::*;

#[test]
fn one_caller_contends_with_a_new_token_each_time() {
    let mut rig = Rig::new(NO_QUEUE);
    (0..5).for_each(|_| _ = rig.join(plain));
    let (first, second) = (rig.exchange("r"), rig.exchange("r"));
    assert!(first.queue.is_none() && asked(&first) != asked(&second));
}

#[test]
fn it_polls_at_its_retry_only_where_no_release_is_announced() {
    let foreign = Report { holder: Some(Holder::new(None, None, Limit(1))), ..Report::default() };
    let rival = || held_by_rival(Limit::EXCLUSIVE, ms(30_000));
    let deaf = Abilities { has_wake_ups: false, ..NO_QUEUE };
    for (abilities, report, pauses) in [
        (NO_QUEUE, rival(), 525..=700),
        (NO_QUEUE, foreign.clone(), 75..=100),
        (QUEUE, foreign, 75..=100),
        (deaf, rival(), 75..=100),
        (deaf, Report { ahead: 64, ..rival() }, 300..=400),
    ] {
        let mut rig = Rig::new(abilities);
        rig.join(plain);
        rig.request().unwrap();
        rig.report("r", report);
        let (pause, _) = rig.until_request();
        assert!(pauses.contains(&pause), "{pause} is not in {pauses:?}");
    }
}

#[test]
fn a_release_that_is_announced_beside_an_attempt_is_not_missed() {
    let mut rig = Rig::new(NO_QUEUE);
    rig.join(plain);
    rig.request().unwrap();
    rig.line.freed(rig.now);
    rig.report("r", Report::default());
    assert!(rig.request().is_some());
}

#[test]
fn a_run_ends_after_100_ms_and_rivals_then_get_to_ask_first() {
    let (mut rig, callers, mut token) = Rig::holding::<20>(NO_QUEUE, plain);
    let mut turns = 1;
    while rig.hand_over(&token) {
        token = rig.enter(callers[turns]).token;
        turns += 1;
        rig.now += ms(10);
        rig.exchange("1");
    }
    assert_eq!(turns, 11);
    rig.release(&token);
    rig.exchange("1");
    rig.line.freed(rig.now);
    assert_eq!(rig.until_request().0, 1);
}

#[test]
fn a_reader_passes_a_writer_of_its_line_only_after_half_a_second_of_reading() {
    let mut rig = Rig::new(NO_QUEUE);
    [plain, reading].into_iter().for_each(|set| _ = rig.join(set));
    let asks = [(); 2].map(|()| {
        let (_, batch) = rig.until_request();
        rig.report(&"r".repeat(batch.asks.len()), held_by_rival(Limit::READ, ms(30_000)));
        batch.asks.len()
    });
    assert_eq!(asks, [1, 2]);
}

#[test]
fn a_split_vote_is_repeated_after_a_random_pause_that_grows() {
    let mut rig = Rig::new(NO_QUEUE);
    rig.join(plain);
    rig.request().unwrap();
    let pauses = [(); 30].map(|()| {
        rig.report("r", Report { is_contested: true, ..Report::default() });
        rig.until_request().0
    });
    assert!(pauses[0] <= 4 && pauses.iter().max() > Some(&100), "{pauses:?}");
}
