//! Holds the simulated server to a real one, on random commands sent directly and from a script.

use redis::{ConnectionLike, Value};

use super::Server;
use super::listen::execute;
use super::resp::{Bytes, Reply};

/// Errors by their code only, and a time left by its thousands of seconds.
fn comparable(reply: Reply) -> Reply {
    match reply {
        Reply::Error(text) => Reply::Error(text.split(' ').next().unwrap().into()),
        Reply::Int(left) if left > 900_000 => Reply::Int((left + 500_000) / 1_000_000 * 1_000_000),
        reply => reply,
    }
}

fn reply(value: Value) -> Reply {
    match value {
        Value::Nil => Reply::Nil,
        Value::Okay => Reply::Status("OK"),
        Value::Int(number) => Reply::Int(number),
        Value::BulkString(bytes) => Reply::Bulk(bytes),
        Value::Array(items) => Reply::Array(items.into_iter().map(reply).collect()),
        Value::ServerError(error) => Reply::Error(error.code().into()),
        other => panic!("{other:?}"),
    }
}

#[test]
fn it_answers_as_redis_does() {
    let (real, simulated) = (lockattr_tests::Server::start(), Server::new(0, 0.0));
    let (mut connection, mut random) = (real.connect().unwrap(), fastrand::Rng::with_seed(1));
    let commands = [
        "get K",
        "mget K K",
        "set K T",
        "set K T nx px S",
        "set K T px S",
        "del K",
        "del K K",
        "zadd K P M",
        "zadd K P M P M",
        "zrem K M M",
        "zscore K M",
        "zcount K P P",
        "zrange K 0 P withscores",
        "zrange K -1 -1 withscores",
        "zrange K P P byscore limit 0 O withscores",
        "zrange K P P byscore rev limit 0 1 withscores",
        "pexpire K S",
        "pttl K",
        "incr K",
        "hset K f T",
        "hdel K f",
        "hlen K",
        "hgetall K",
    ];
    for _ in 0..20_000 {
        let shape = random.choice(commands).unwrap();
        let word = |word| match word {
            "K" => format!("k{}", random.u8(..3)),
            "T" => random.u32(1..1000).to_string(),
            "S" => (random.i32(0..4) * 1_000_000).to_string(),
            "O" => random.i32(-1..3).to_string(),
            "M" => format!("m{}", random.u8(..5)),
            "P" => random.u8(..4).to_string(),
            word => word.into(),
        };
        let mut words: Vec<String> = shape.split(' ').map(word).collect();
        if random.bool() {
            words.splice(..0, ["EVAL", "return redis.pcall(unpack(ARGV))", "0"].map(String::from));
        }
        // Redis refuses a number with a leading zero or sign, and no script writes one.
        if shape == "incr K"
            && real
                .try_query::<Bytes>(&["GET", words.last().unwrap()])
                .is_ok_and(|text| text.len() > 5 || text.starts_with(b"0"))
        {
            continue;
        }
        let expected = connection.req_command(redis::cmd(&words[0]).arg(&words[1..])).unwrap();
        let bytes: Vec<Bytes> = words.iter().map(|word| word.clone().into()).collect();
        assert_eq!(
            comparable(execute(&simulated, &bytes)),
            comparable(reply(expected)),
            "{words:?}"
        );
    }
}
