//! Runs scripts in Lua 5.1, with Redis's conversions between its values and replies.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use mlua::{Function, Lua, Value, Variadic};

use super::Server;
use super::resp::{Bytes, Reply};

/// As in Redis, a script may neither make a global nor read one that is missing.
const PRELUDE: &str = r"
    local pcall_ = ...
    redis = { pcall = pcall_, REDIS_VERSION_NUM = 0x070000 }
    function redis.call(...)
        local reply = pcall_(...)
        if type(reply) == 'table' and reply.err then error(reply.err, 0) end
        return reply
    end
    function redis.error_reply(text) return { err = text } end
    KEYS, ARGV = {}, {}
    local function refuse(_, name) error('no global ' .. name) end
    setmetatable(_G, { __index = refuse, __newindex = refuse })
";

thread_local! {
    static LUA: Lua = start().expect("Lua should start");
    static COMPILED: RefCell<HashMap<Bytes, Function>> = RefCell::default();
    /// The server whose script is running.
    static RUNNING: RefCell<Option<Rc<RefCell<Server>>>> = const { RefCell::new(None) };
}

fn start() -> mlua::Result<Lua> {
    let lua = Lua::new();
    let pcall = lua.create_function(|lua, values: Variadic<Value>| {
        let word = |value: &Value| match value {
            Value::String(text) => text.as_bytes().to_vec(),
            Value::Integer(number) => number.to_string().into(),
            other => {
                other.as_f64().expect("an argument is a string or a number").to_string().into()
            }
        };
        let words: Vec<Bytes> = values.iter().map(word).collect();
        let reply = RUNNING.with_borrow(|server| {
            server.as_ref().expect("a script is running").borrow_mut().run(&words)
        });
        to_lua(lua, reply)
    })?;
    lua.load(PRELUDE).call::<()>(pcall)?;
    Ok(lua)
}

fn to_lua(lua: &Lua, reply: Reply) -> mlua::Result<Value> {
    Ok(match reply {
        Reply::Nil => Value::Boolean(false),
        Reply::Int(number) => Value::Integer(number),
        Reply::Bulk(bytes) => Value::String(lua.create_string(bytes)?),
        Reply::Status(text) => Value::Table(lua.create_table_from([("ok", text)])?),
        Reply::Error(text) => Value::Table(lua.create_table_from([("err", text)])?),
        Reply::Array(items) | Reply::Push(items) | Reply::Map(items) => {
            let items = items
                .into_iter()
                .map(|item| to_lua(lua, item))
                .collect::<mlua::Result<Vec<_>>>()?;
            Value::Table(lua.create_sequence_from(items)?)
        }
    })
}

fn from_lua(value: Value) -> Reply {
    match value {
        Value::Boolean(true) => Reply::Int(1),
        Value::Integer(number) => Reply::Int(number),
        Value::Number(number) => Reply::Int(number as i64),
        Value::String(text) => Reply::Bulk(text.as_bytes().to_vec()),
        Value::Table(table) => match (table.raw_get("err"), table.raw_get("ok")) {
            (Ok(error), _) => Reply::Error(error),
            (_, Ok(Value::String(_))) => Reply::Status("OK"),
            _ => Reply::Array(table.sequence_values().flatten().map(from_lua).collect()),
        },
        _ => Reply::Nil,
    }
}

/// Gives the script's hash.
pub fn compile(source: &[u8]) -> Bytes {
    let hash: Bytes = redis::Script::new(&String::from_utf8_lossy(source)).get_hash().into();
    let compile = || {
        LUA.with(|lua| {
            lua.load(source).set_name("script").into_function().expect("the script should compile")
        })
    };
    COMPILED.with_borrow_mut(|compiled| {
        compiled.entry(hash.clone()).or_insert_with(compile);
    });
    hash
}

pub fn run(
    server: &Rc<RefCell<Server>>,
    hash: &[u8],
    keys: &[Bytes],
    arguments: &[Bytes],
) -> Reply {
    RUNNING.set(Some(server.clone()));
    let result = LUA.with(|lua| {
        for (name, words) in [("KEYS", keys), ("ARGV", arguments)] {
            lua.globals().raw_set(
                name,
                to_lua(lua, Reply::Array(words.iter().cloned().map(Reply::Bulk).collect()))?,
            )?;
        }
        COMPILED.with_borrow(|compiled| compiled[hash].clone()).call(())
    });
    RUNNING.take();
    result.map_or_else(|error| Reply::Error(format!("ERR {error}")), from_lua)
}
