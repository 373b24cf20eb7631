//! Lines stepped by hand, with no I/O and no clock. The test plays the server.

mod failures;
mod hand_over;
mod polling;
mod surroundings;
mod ticket;

use lockattr_tests::ms;

use super::*;
use crate::backend::remote::store::{Batch, Report};
use crate::types::error::{ErrorKind, LockError};
use crate::types::info::Holder;
use crate::types::options::{Limit, Wait};
use crate::types::receipt::Receipt;
use crate::types::telemetry::Site;
use crate::types::token::{self, Identity};

const QUEUE: Abilities =
    Abilities { has_queue: true, has_wake_ups: true, grants_need_renewal: false };
const NO_QUEUE: Abilities = Abilities { has_queue: false, ..QUEUE };
const TERMS: Terms = Terms { ttl: Duration::from_secs(30), limit: Limit::EXCLUSIVE, renewed: true };

fn plain(_: &mut Bid) {}

fn reading(bid: &mut Bid) {
    bid.terms.limit = Limit::READ;
}

fn held_by_rival(limit: Limit, time_left: Duration) -> Report {
    let holder = Holder::new(Some("lockattr2:b:1,5:1:h:f"), Some(time_left), limit);
    Report { holder: Some(holder), ..Report::default() }
}

struct Rig {
    line: Line,
    now: Instant,
}

impl Rig {
    fn new(abilities: Abilities) -> Self {
        let identity = Identity { client: "a".into(), process: 1, host: "h".into(), clock: || 0 };
        let now = Instant::now() + ms(60_000);
        Self { line: Line::new(abilities, Arc::new(Mint::new(identity)), now), now }
    }

    /// Callers have joined 1 ms apart, and the first has entered with this token. No rival waits.
    fn holding<const N: usize>(
        abilities: Abilities,
        set: fn(&mut Bid),
    ) -> (Self, [Position; N], Token) {
        let mut rig = Self::new(abilities);
        let callers = [(); N].map(|()| rig.join(set));
        rig.exchange(if abilities.has_queue && N > 1 { "gq" } else { "g" });
        let token = rig.enter(callers[0]).token;
        (rig, callers, token)
    }

    fn bid(&self) -> Bid {
        Bid {
            key: "k".into(),
            token: Token::from_text("own"),
            label: None,
            is_batched: false,
            terms: TERMS,
            site: Site { function: "buy", template: "k" },
            began: self.now,
            arrived: self.now,
            holds_a_key: false,
            wait: Wait::Forever,
            deadline: None,
            retry: ms(100),
            delayed_by: None,
        }
    }

    /// It takes 1 ms.
    fn join(&mut self, set: impl FnOnce(&mut Bid)) -> Position {
        let mut bid = self.bid();
        set(&mut bid);
        let position = Position::new(bid.arrived);
        self.line.join(position, &bid, &mut Evidence::default(), self.now).unwrap();
        self.now += ms(1);
        position
    }

    fn leave(&mut self, position: Position) {
        self.line.leave(position, Watchers::default, self.now);
    }

    /// Each of these callers gives up after 100 ms, and a rival has the next turn.
    fn give_up_behind_rivals(&mut self, callers: usize) {
        for _ in 0..callers {
            let caller = self.join(plain);
            self.now += ms(99);
            self.leave(caller);
            self.line.callers.note_rival_turn();
        }
    }

    /// The request that is due now, if any. The driver would have been woken for it.
    fn request(&mut self) -> Option<Batch> {
        let due = self.line.next_step(self.now);
        let batch = self.line.step(self.now)?.send?;
        assert!(due.is_some_and(|due| due <= self.now));
        Some(batch)
    }

    /// Lets time pass until the next request, and gives the ms that took.
    fn until_request(&mut self) -> (u128, Batch) {
        let start = self.now;
        self.now = self.now.max(self.line.next_step(self.now).expect("nothing is planned"));
        let batch = self.request().expect("no request comes");
        ((self.now - start).as_millis(), batch)
    }

    /// `letters` are those of `Report::of_letters`.
    fn report(&mut self, letters: &str, report: Report) {
        let holdings = letters.matches(['0', '1']).count();
        let Report { were_held, answers, .. } =
            Report::of_letters(letters, holdings, letters.len() - holdings).unwrap();
        self.line.reported(&Report { were_held, answers, ..report }, self.now);
    }

    /// Answers the next request.
    fn exchange(&mut self, letters: &str) -> Batch {
        let (_, batch) = self.until_request();
        assert_eq!(batch.holdings() + batch.asks.len(), letters.len(), "{batch}");
        self.report(letters, Report::default());
        batch
    }

    /// Grants the ticket that `batch` set, as a wake-up does.
    fn award(&mut self, batch: &Batch, after: Duration, rival_age: Duration) {
        let (serial, stamp) = (batch.asks[0].token.serial, batch.queue.as_ref().unwrap().stamp);
        self.line.awarded(Award { serial, stamp, after, rival_age }, self.now);
    }

    fn fail(&mut self, kind: ErrorKind, left: Option<Receipt>) {
        self.line.failed(Failure { error: Some(LockError::new(kind, "down")), left }, self.now);
    }

    fn collect(&mut self, position: Position) -> Option<Result<Offer>> {
        self.line.collect(position, Waker::noop(), self.now)
    }

    fn enter(&mut self, position: Position) -> Offer {
        self.collect(position).expect("it still waits").unwrap()
    }

    fn hand_over(&mut self, token: &Token) -> bool {
        self.line.hand_over(token.serial, TERMS.ttl, self.now + TERMS.ttl, self.now)
    }

    fn release(&mut self, token: &Token) {
        assert!(self.line.end_turn(token.serial, self.now));
        self.line.releaser.add(PendingRelease::new(token.clone(), TERMS.ttl, None), self.now);
    }

    fn is_finished(&mut self) -> bool {
        self.line.step(self.now + ms(100)).is_none()
    }
}

fn asked(batch: &Batch) -> Vec<u64> {
    batch.asks.iter().map(|ask| ask.token.serial).collect()
}

fn released(batch: &Batch) -> Vec<u64> {
    batch.releases.iter().map(|release| release.token.serial).collect()
}

fn ages(batch: &Batch) -> Vec<u128> {
    batch.asks.iter().map(|ask| ask.age.as_millis()).collect()
}
