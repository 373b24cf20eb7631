//! One client's waits, and the task that posts and surveys for as long as there are any.
//!
//! A survey takes time, and a board can outlive the waits on it, so a ring may be made of edges that
//! never existed together. A wait or a hold that has ended never returns. So if the same ones are
//! seen again, on boards that were written after the first survey ended, they all existed when it did.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::graph::{Graph, Ring};
use super::note::{Board, Note};
use super::survey::{self, Survey, Surveyor};
use crate::env;
use crate::types::error::{ErrorKind, LockError};
use crate::types::key::Key;
use crate::types::locked;
use crate::types::options::Limit;
use crate::types::time::millis;
use crate::types::token::Token;

/// The time between two posts, and the least between two surveys. To find and confirm a cycle takes about
/// four, which leaves room in the 2 s that the guarantees allow.
const PAUSE: Duration = Duration::from_millis(200);

/// A request costs Redis about a tenth of this, which is then the share that large surveys take.
const PAUSE_PER_REQUEST: Duration = Duration::from_micros(300);

/// A board outlasts a post that times out and is repeated, and a dead client's is soon gone.
const BOARD_TTL: Duration = Duration::from_secs(2);

/// Only the oldest of a client's waits are followed, as many as one survey can look at.
const MAX_NOTES: usize = 1024;

pub(crate) struct Detector {
    pub(super) surveyor: Surveyor,
    waits: Mutex<Waits>,
}

#[derive(Default)]
struct Waits {
    /// By their tokens' serials.
    open: BTreeMap<u64, (Arc<Note>, oneshot::Sender<LockError>)>,
    /// While the task runs: one moment on both clocks, so that the notes are in the order of their deadlines.
    epoch: Option<(Instant, u64)>,
    version: u64,
    /// Those that have retired count until they have cleared the board.
    tasks: usize,
}

/// A ring that has been seen, and the version that each of its boards had after that.
struct Suspicion {
    evidence: BTreeSet<String>,
    versions: BTreeMap<String, u64>,
}

/// Takes a wait out when it ends.
struct Open<'a>(&'a Detector, u64);

impl Drop for Open<'_> {
    fn drop(&mut self) {
        let closed = locked(&self.0.waits).open.remove(&self.1);
        drop(closed);
    }
}

/// The task, which a runtime may also drop.
struct Running {
    detector: Arc<Detector>,
    has_retired: bool,
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut waits = locked(&self.detector.waits);
        waits.tasks -= 1;
        if !self.has_retired {
            waits.epoch = None;
        }
    }
}

impl Detector {
    pub(crate) fn new(surveyor: Surveyor) -> Arc<Self> {
        Arc::new(Self { surveyor, waits: Mutex::default() })
    }

    pub(super) async fn until_chosen(
        self: &Arc<Self>,
        token: Token,
        limit: Limit,
        deadline: Option<Instant>,
        wants: &[Key],
        holds: Vec<(Key, u64)>,
    ) -> Option<LockError> {
        let (choose, chosen) = oneshot::channel();
        let is_first = {
            let mut waits = locked(&self.waits);
            let is_first = waits.epoch.is_none();
            waits.tasks += usize::from(is_first);
            let (then, unix) =
                *waits.epoch.get_or_insert_with(|| (Instant::now(), env::unix_millis()));
            let ends = deadline.map_or(u64::MAX, |deadline| unix + millis(deadline - then));
            let note = Note { ends, token: token.text, limit, holds, wants: wants.into() };
            waits.open.insert(token.serial, (Arc::new(note), choose));
            is_first
        };
        let _open = Open(self, token.serial);
        if is_first {
            let running = Running { detector: self.clone(), has_retired: false };
            self.surveyor.backend.spawn(Box::pin(run(running)));
        }
        env::shielded(chosen).await.ok()
    }

    /// False while the board still shows waits that have all ended.
    pub(crate) fn is_settled(&self) -> bool {
        let waits = locked(&self.waits);
        waits.tasks == 0 || !waits.open.is_empty()
    }

    fn notes(&self) -> Vec<Arc<Note>> {
        locked(&self.waits).open.values().take(MAX_NOTES).map(|(note, _)| note.clone()).collect()
    }

    /// True if no wait is left, and the task is to end.
    fn retires(&self) -> bool {
        let mut waits = locked(&self.waits);
        let is_idle = waits.open.is_empty();
        waits.epoch.take_if(|_| is_idle).is_some()
    }
}

async fn run(mut running: Running) {
    let detector = running.detector.clone();
    let (name, mut suspicions) =
        (Board::name(&detector.surveyor.prefix, &detector.surveyor.client), BTreeMap::new());
    let surveys = async {
        while !detector.retires() {
            let cost = look(&detector, &mut suspicions).await;
            sleep(PAUSE + PAUSE_PER_REQUEST * u32::try_from(cost).unwrap_or(u32::MAX)).await;
        }
    };
    tokio::select! {
        biased;
        never = keep_posting(&detector, &name) => match never {},
        () = surveys => running.has_retired = true,
    }
    if let Some(boards) = detector.surveyor.backend.queries().boards() {
        let _ = boards.post(&name, &Board::default().print(), Duration::from_millis(1)).await;
    }
}

async fn keep_posting(detector: &Detector, name: &Key) -> Infallible {
    while let Some(boards) = detector.surveyor.backend.queries().boards() {
        let version = locked(&detector.waits).version + 1;
        match boards
            .post(name, &Board { version, notes: detector.notes() }.print(), BOARD_TTL)
            .await
        {
            Ok(()) => locked(&detector.waits).version = version,
            Err(error) if error.kind() == ErrorKind::Config => break,
            Err(_) => {}
        }
        sleep(PAUSE).await;
    }
    std::future::pending().await
}

/// One survey, and what follows from it. Gives its cost.
async fn look(detector: &Detector, suspicions: &mut BTreeMap<Arc<str>, Suspicion>) -> usize {
    let survey = Survey::from(&detector.surveyor, detector.notes()).await;
    let is_own = |note: &Note| *note.client() == *detector.surveyor.client;
    let (mut earlier, mut new) = (std::mem::take(suspicions), Vec::new());
    for ring in Graph::new(&survey).rings(is_own) {
        let Some(token) = ring.steps.first().map(|(note, ..)| note.token.clone()) else { continue };
        // The next version may have been written before that was read. The one after it was not.
        let is_fresh = |(client, version): (&String, &u64)| {
            survey.boards.get(client).is_some_and(|board| board.version >= version + 2)
        };
        match earlier.remove(&token).filter(|old| {
            old.evidence == ring.evidence && old.versions.values().all(|version| *version > 0)
        }) {
            Some(old) if old.versions.iter().all(is_fresh) => choose(detector, &token, &ring),
            Some(old) => drop(suspicions.insert(token, old)),
            None => new.push((token, ring)),
        }
    }
    let clients = |ring: &Ring<'_>| -> BTreeSet<&str> {
        ring.members
            .iter()
            .map(|wait| &*survey.notes[*wait])
            .filter(|note| !is_own(note))
            .map(Note::client)
            .collect()
    };
    let all: BTreeSet<_> = new.iter().flat_map(|(_, ring)| clients(ring)).collect();
    let boards = survey::read(&detector.surveyor, all.into_iter().collect()).await;
    for (token, ring) in new {
        let version =
            |client: &str| (client.to_owned(), boards.get(client).map_or(0, |board| board.version));
        let versions = clients(&ring).into_iter().map(version).collect();
        suspicions.insert(token, Suspicion { evidence: ring.evidence, versions });
    }
    survey.cost()
}

fn choose(detector: &Detector, token: &str, ring: &Ring<'_>) {
    let short = |key: &Key| detector.surveyor.prefix.short(key).to_owned();
    let told = ring.steps.iter().map(|(note, key, holder)| {
        format!("{} waits for {:?}, held by {holder}", note.waiter(), short(key))
    });
    let keys = ring.steps.iter().map(|(_, key, _)| short(key)).collect();
    let holder = ring.steps.first().map(|(.., holder)| (*holder).clone());
    let error = LockError::in_cycle(keys, holder, &told.collect::<Vec<_>>().join("; "));
    let chosen = locked(&detector.waits).open.remove(&Token::from_text(token).serial);
    if let Some((_, choose)) = chosen {
        let _ = choose.send(error);
    }
}
