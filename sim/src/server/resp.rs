//! Requests and replies on the wire, in RESP3.

use std::io::Write;

pub type Bytes = Vec<u8>;

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Nil,
    Int(i64),
    Bulk(Bytes),
    Status(&'static str),
    Error(String),
    Array(Vec<Reply>),
    Push(Vec<Reply>),
    /// Names and values in turn.
    Map(Vec<Reply>),
}

impl Reply {
    pub fn text(text: impl ToString) -> Self {
        Self::Bulk(text.to_string().into())
    }

    pub fn write(&self, out: &mut Bytes) {
        let _ = match self {
            Self::Nil => write!(out, "_\r\n"),
            Self::Int(number) => write!(out, ":{number}\r\n"),
            Self::Status(text) => write!(out, "+{text}\r\n"),
            Self::Error(text) => write!(out, "-{}\r\n", text.replace(['\r', '\n'], " ")),
            Self::Bulk(bytes) => write!(out, "${}\r\n", bytes.len())
                .and(out.write_all(bytes))
                .and(out.write_all(b"\r\n")),
            Self::Array(items) => write!(out, "*{}\r\n", items.len()),
            Self::Push(items) => write!(out, ">{}\r\n", items.len()),
            Self::Map(items) => write!(out, "%{}\r\n", items.len() / 2),
        };
        if let Self::Array(items) | Self::Push(items) | Self::Map(items) = self {
            items.iter().for_each(|item| item.write(out));
        }
    }
}

pub fn number(bytes: &[u8]) -> Option<i64> {
    std::str::from_utf8(bytes).ok()?.parse().ok()
}

/// The first request in `input` and its length, once all of it has arrived.
pub fn request(input: &[u8]) -> Option<(Vec<Bytes>, usize)> {
    let header = |at: usize| {
        let end = at + input.get(at..)?.iter().position(|byte| *byte == b'\n')?;
        Some((number(&input[at + 1..end - 1])? as usize, end + 1))
    };
    let (count, mut at) = header(0)?;
    let mut words = Vec::with_capacity(count);
    for _ in 0..count {
        let (length, start) = header(at)?;
        at = start + length + 2;
        words.push(input.get(start..at)?[..length].to_vec());
    }
    Some((words, at))
}
