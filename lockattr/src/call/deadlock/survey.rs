//! One look at the waits that can be reached from some notes. A request that fails only hides edges.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::future::join_all;

use super::note::{Board, Note};
use crate::backend::Backend;
use crate::types::error::Result;
use crate::types::info::{Holder, LockInfo};
use crate::types::key::{Key, Prefix};

/// Bounds the requests of one survey to a few batches.
const MAX_KEYS: usize = 1024;

/// Each key of a survey may lead to another client.
const MAX_BOARDS: usize = 1024;

/// The client that looks.
pub(crate) struct Surveyor {
    pub(super) backend: Arc<dyn Backend>,
    pub(super) prefix: Prefix,
    pub(super) client: Arc<str>,
}

impl Surveyor {
    pub(crate) fn new(backend: Arc<dyn Backend>, prefix: Prefix, client: Arc<str>) -> Self {
        Self { backend, prefix, client }
    }
}

#[derive(Default)]
pub(super) struct Survey {
    /// In their order.
    pub(super) notes: Vec<Arc<Note>>,
    pub(super) locks: BTreeMap<Key, LockInfo>,
    /// Of the other clients.
    pub(super) boards: BTreeMap<String, Board>,
}

impl Survey {
    /// Waits that end before all of `own` are left out, since cycles through them are not ours to break.
    pub(super) async fn from(surveyor: &Surveyor, own: Vec<Arc<Note>>) -> Self {
        let (mut survey, mut notes) = (Self::default(), BTreeSet::from_iter(own.iter().cloned()));
        let (first, mut frontier) = (notes.first().cloned(), own);
        while !frontier.is_empty() {
            let keys = survey.inspect(surveyor, &frontier).await;
            // Each token with the first key that it lies on.
            let mut holders = BTreeMap::new();
            for key in keys.iter().rev() {
                let origins = survey.locks[key].holders().iter().filter_map(Holder::origin);
                holders.extend(origins.map(|origin| ((origin.client, origin.serial), key)));
            }
            let clients: BTreeSet<_> = holders.keys().map(|(client, _)| *client).collect();
            let is_new = |client: &&str| {
                **client != *surveyor.client && !survey.boards.contains_key(*client)
            };
            let new = clients
                .iter()
                .copied()
                .filter(is_new)
                .take(MAX_BOARDS - survey.boards.len())
                .collect();
            survey.boards.extend(read(surveyor, new).await);

            frontier = Vec::new();
            for (client, board) in
                clients.iter().filter_map(|client| survey.boards.get_key_value(*client))
            {
                let is_reached = |note: &Note| {
                    note.holds.iter().any(|(last, serial)| {
                        holders.get(&(client, *serial)).is_some_and(|key| *key <= last)
                    })
                };
                let reached = board
                    .notes
                    .iter()
                    .filter(|note| Some(*note) > first.as_ref() && is_reached(note));
                frontier.extend(reached.filter(|note| notes.insert(Arc::clone(note))).cloned());
            }
        }
        Self { notes: notes.into_iter().collect(), ..survey }
    }

    pub(super) async fn of_all(surveyor: &Surveyor) -> Result<Self> {
        let (mut survey, start) = (Self::default(), Board::name(&surveyor.prefix, ""));
        let Some(boards) = surveyor.backend.queries().boards() else { return Ok(survey) };
        let names = BTreeSet::from_iter(boards.names(&start).await?);
        let boards =
            read(surveyor, names.iter().filter_map(|name| name.strip_prefix(&*start)).collect())
                .await;
        let mut notes: Vec<_> = boards.into_values().flat_map(|board| board.notes).collect();
        notes.sort();
        survey.inspect(surveyor, &notes).await;
        Ok(Self { notes, ..survey })
    }

    /// Gives the keys that are new.
    async fn inspect(&mut self, surveyor: &Surveyor, notes: &[Arc<Note>]) -> BTreeSet<Key> {
        let mut keys = BTreeSet::new();
        for key in notes.iter().flat_map(|note| &note.wants) {
            if !self.locks.contains_key(key) && self.locks.len() + keys.len() < MAX_KEYS {
                keys.insert(key.clone());
            }
        }
        let locks = join_all(keys.iter().map(|key| surveyor.backend.inspect(key))).await;
        let locks =
            locks.into_iter().map(|lock| lock.ok().flatten().unwrap_or_else(LockInfo::free));
        self.locks.extend(keys.iter().cloned().zip(locks));
        keys
    }

    /// About how many requests' worth of work it gave the server.
    pub(super) fn cost(&self) -> usize {
        let entries = |lock: &LockInfo| lock.holders().len() + lock.queue().len();
        self.locks.values().map(|lock| 1 + entries(lock) / 8).sum::<usize>() + self.boards.len() / 8
    }
}

/// A board that is missing or cannot be read is empty, with version 0.
pub(super) async fn read(surveyor: &Surveyor, clients: Vec<&str>) -> BTreeMap<String, Board> {
    let Some(boards) = surveyor.backend.queries().boards() else { return BTreeMap::new() };
    let texts =
        join_all(clients.iter().map(|client| boards.read(&Board::name(&surveyor.prefix, client))))
            .await;
    let parse = |text: Result<Option<String>>| Board::parse(&text.ok()??);
    clients
        .into_iter()
        .map(str::to_owned)
        .zip(texts.into_iter().map(|text| parse(text).unwrap_or_default()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::info::Waiter;
    use crate::types::options::Limit;

    #[test]
    fn a_survey_costs_its_keys_and_an_eighth_for_each_entry_and_board() {
        let holders = vec![Holder::new(None, None, Limit::READ); 16];
        let queue = vec![Waiter::new("", Limit::READ); 8];
        let locks = [
            ("free".into(), LockInfo::free()),
            ("k".into(), LockInfo { holders, queue, ..LockInfo::free() }),
        ];
        let boards = (0..40).map(|client| (client.to_string(), Board::default())).collect();
        assert_eq!(Survey { notes: Vec::new(), locks: locks.into(), boards }.cost(), 2 + 3 + 5);
    }
}
