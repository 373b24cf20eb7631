//! Drawing fences from the counter, whose one row serves all keys.
//!
//! A row stays locked until its commit is on disk, so fences would queue there, a flush for each.
//! The draw therefore commits without waiting. The batch behind it then sees the draw, and its own
//! commit puts both on disk, since the log is written in order. No fence is given out before that.

use futures_util::future::try_join;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Error, Row, Statement};

use super::wire::LOCKED;
use crate::backend::Fence;
use crate::types::key::Key;
use crate::types::token::Token;

const CONFIRMED: &str = " held";

/// The time in µs, as on Redis, so that fences still rise after a move from there.
const DRAW: &str = "INSERT INTO lockattr.counter AS c (fence)
    SELECT floor(date_part('epoch', clock_timestamp()) * 1000000) + $1 - 1
    FROM set_config('synchronous_commit', 'off', true) AS unflushed, set_config('lock_timeout', $2, true) AS patience
    ON CONFLICT (one) DO UPDATE SET fence = greatest(c.fence + $1, excluded.fence) RETURNING fence";

/// Runs a batch, reads the counter, and says which of some tokens hold their keys. Behind a pooler, a crash
/// could have undone the draw unseen. If the counter shows the draw, those tokens were seen after it.
pub(super) const RUN_AND_READ: &str = "SELECT lockattr.run_batch($1, $2, $3, $4, $5), coalesce((SELECT fence FROM lockattr.counter), 0), ARRAY(
    SELECT coalesce(
        (SELECT due FROM lockattr.locks WHERE id = sha256(held.key) AND sole = held.token),
        (SELECT max(expiry) FROM lockattr.holders AS h WHERE id = sha256(held.key)
            AND h.token BETWEEN split_part(held.token, ',', 1) AND split_part(held.token, ',', 1) || ',~'), 0) > lockattr.now()
    FROM unnest($6, $7) WITH ORDINALITY AS held (key, token, n) ORDER BY n)";

/// Those of `RUN_AND_READ`'s parameters that `lockattr.run_batch` does not take.
pub(super) const HELD_TYPES: [Type; 2] = [Type::BYTEA_ARRAY, Type::TEXT_ARRAY];

/// The cheapest requests that write, and leave nothing behind.
pub(super) const WRITES: [&str; 2] = ["seize fence 60000", "release fence 0"];

/// Prepares `DRAW` and `RUN_AND_READ`. The first parameters of the second have these `types`.
pub(super) async fn prepare(
    client: &Client,
    types: &[Type],
) -> Result<(Statement, Statement), Error> {
    let draw = client.prepare_typed(DRAW, &[Type::INT8, Type::TEXT]);
    try_join(draw, client.prepare_typed(RUN_AND_READ, &[types, &HELD_TYPES].concat())).await
}

/// The last of `count` new fences. It waits for the row as `lockattr.run_batch` does.
pub(super) async fn draw(
    client: &Client,
    prepared: Option<&Statement>,
    count: usize,
    is_patient: bool,
) -> Result<i64, Error> {
    let (count, wait) = (count as i64, if is_patient { "150ms" } else { "1ms" });
    let row = match prepared {
        Some(draw) => client.query_one(draw, &[&count, &wait]).await,
        None => client.query_typed_one(DRAW, &[(&count, Type::INT8), (&wait, Type::TEXT)]).await,
    };
    row?.try_get(0)
}

/// Gives the answers to the requests that follow `WRITES` in the batch, and then one for each
/// fence. Fences that are not known to be on disk must be drawn again.
pub(super) fn answers(
    drawn: Result<i64, Error>,
    batch: &Row,
    fences: &[Vec<(Key, Token)>],
) -> Result<Vec<String>, Error> {
    let (answers, seen): (Vec<String>, i64) = (batch.try_get(0)?, batch.try_get(1)?);
    let mut answers = answers.into_iter();
    let is_committed =
        [answers.next(), answers.next()].iter().all(|answer| answer.as_deref() == Some("1"));
    // The server reports a timeout that races with the row's release as a cancellation.
    let timeouts = [SqlState::LOCK_NOT_AVAILABLE, SqlState::QUERY_CANCELED];
    let last = match drawn {
        Err(error) if error.code().is_some_and(|code| timeouts.contains(code)) => None,
        drawn => Some(drawn?).filter(|last| is_committed && *last <= seen),
    };
    let mut are_held = batch.try_get::<_, Vec<bool>>(2)?.into_iter();
    let fence = |(back, holdings): (i64, &Vec<_>)| {
        let held = are_held.by_ref().take(holdings.len()).filter(|is_held| *is_held).count();
        let mark = if held > 0 && held == holdings.len() { CONFIRMED } else { "" };
        last.map_or(LOCKED.into(), |last| format!("{}{mark}", last - back))
    };
    Ok(answers.chain((0..fences.len() as i64).rev().zip(fences).map(fence)).collect())
}

/// Reads one of those answers for a fence.
pub(super) fn read(answer: &str) -> Option<Fence> {
    let number = answer.trim_end_matches(CONFIRMED).parse().ok()?;
    Some(Fence { number, is_confirmed: answer.ends_with(CONFIRMED) })
}
