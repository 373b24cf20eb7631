//! What the parsers' property tests share.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use redis::Value;

/// Every password in the tests has this in each of its parts, and no message may.
pub(super) const SECRET: &str = "qzqz";

pub(super) fn seeded() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { rng_seed, failure_persistence: None, cases: 512, ..ProptestConfig::default() }
}

pub(super) fn encoded(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// A password as people paste it, with the characters that mean something in a URL.
pub(super) fn pasted_password() -> impl Strategy<Value = String> {
    "qzqz([@:/?#&=%,\\[ é]{1,2}qzqz){0,4}"
}

/// Any reply, mostly with the numbers and words that parsers look for.
pub(super) fn any_reply() -> impl Strategy<Value = Value> {
    let text = "[gqr]{0,3}|lockattr1:[0-9a-f:, %]{0,40}|\\PC{0,12}";
    let leaf = prop_oneof![
        Just(Value::Nil),
        Just(Value::Okay),
        prop_oneof![-2..3_i64, any::<i64>()].prop_map(Value::Int),
        text.prop_map(|text| Value::BulkString(text.into())),
        any::<[u8; 3]>().prop_map(|bytes| Value::BulkString(bytes.into())),
    ];
    leaf.prop_recursive(3, 24, 5, |inner| prop::collection::vec(inner, 0..6).prop_map(Value::Array))
}

/// `reply` with one of its parts, chosen by `path`, replaced.
pub(super) fn damaged(mut reply: Value, path: &[usize], part: Value) -> Value {
    let (Value::Array(fields), [step, rest @ ..]) = (&mut reply, path) else { return part };
    let at = step % fields.len().max(1);
    match fields.get_mut(at) {
        Some(field) => *field = damaged(field.clone(), rest, part),
        None => fields.push(part),
    }
    reply
}

pub(super) fn bulk(text: &str) -> Value {
    Value::BulkString(text.into())
}
