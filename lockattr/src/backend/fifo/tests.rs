use lockattr_tests::ms;

use super::*;

/// A caller joins every 10 ms and gives up after 100 ms, while a rival has a turn every 10 ms.
/// Each caller is the ms at which it joined.
fn flooded(start: Instant, length: u64) -> Fifo<u64> {
    let (mut fifo, mut positions) = (Fifo::default(), Vec::new());
    for at in (0..=length).step_by(10) {
        positions.push(Position::new(start + ms(at)));
        fifo.join(positions[positions.len() - 1], at, false).unwrap();
        if positions.len() > 10 {
            fifo.give_up(positions.remove(0), start + ms(at));
        }
        fifo.note_rival_turn();
    }
    fifo
}

fn order(fifo: &Fifo<u64>, now: Instant) -> Vec<u64> {
    fifo.by_turn(now).map(|(_, caller)| *caller).collect()
}

#[test]
fn order_is_exact_until_sixteen_turns_have_met_a_departure() {
    let start = Instant::now();
    assert!(order(&flooded(start, 240), start + ms(240)).is_sorted());
    let skipping = order(&flooded(start, 250), start + ms(250));
    assert_eq!(skipping, [200, 210, 220, 230, 240, 250, 190, 180, 170, 160]);
}

#[test]
fn a_line_that_hears_of_few_turns_counts_departures_but_one_turn_is_no_overload() {
    let (mut fifo, now) = (Fifo::default(), Instant::now());
    let is_overloaded_after_a_turn = |departures| {
        for _ in 0..departures {
            let position = Position::new(now);
            fifo.join(position, (), false).unwrap();
            fifo.give_up(position, now + ms(100));
        }
        fifo.note_rival_turn();
        fifo.patience(now + ms(100)).is_some()
    };
    assert_eq!([1000, 7, 1].map(is_overloaded_after_a_turn), [false, false, true]);
}

#[test]
fn a_patient_caller_and_one_that_holds_a_key_are_never_skipped() {
    let start = Instant::now();
    let mut fifo = flooded(start, 500);
    fifo.join(Position::new(start + ms(425)), 425, true).unwrap();
    fifo.join(Position::new(start + ms(300)), 300, false).unwrap();
    let order = order(&fifo, start + ms(500));
    assert_eq!((&order[..3], order.len()), (&[300, 425, 450][..], fifo.len()));
}

#[test]
fn overload_ends_a_second_after_the_last_departure() {
    let start = Instant::now();
    let fifo = flooded(start, 500);
    assert_eq!([1499, 1500].map(|at| fifo.patience(start + ms(at))), [Some(ms(100)), None]);
}

#[test]
fn a_queue_that_only_shrinks_is_not_overloaded() {
    let (mut fifo, now) = (Fifo::default(), Instant::now());
    let positions: Vec<_> = (0..100).map(|_| Position::new(now)).collect();
    positions.iter().for_each(|position| fifo.join(*position, (), false).unwrap());
    for position in positions {
        fifo.give_up(position, now + ms(100));
        fifo.note_rival_turn();
    }
    assert_eq!(fifo.patience(now + ms(100)), None);
}

#[test]
fn the_caller_past_the_limit_is_refused_and_the_others_stay() {
    let (mut fifo, now) = (Fifo::default(), Instant::now());
    (0..MAX_CALLERS).for_each(|_| fifo.join(Position::new(now), (), false).unwrap());
    let error = fifo.join(Position::new(now), (), false).unwrap_err();
    assert!(error.kind() == ErrorKind::Busy && error.to_string().contains("250000"), "{error}");
    assert_eq!(fifo.len(), MAX_CALLERS);
}

/// A call on several keys, or a nested one, can join ahead of a caller whose request is in flight.
#[test]
fn nobody_counts_as_skipped_without_overload() {
    let start = Instant::now();
    let skipped = |length| {
        let now = start + ms(length);
        flooded(start, length).skipped_by(Position::new(now), now)
    };
    assert_eq!([240, 250].map(skipped), [None, Some(start + ms(160))]);
}
