//! A server's connections.

use std::sync::OnceLock;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::sleep;
use turmoil::net::{TcpListener, TcpStream};

use super::resp::{self, Bytes, Reply, number};
use super::{Shared, TICK, lua};

pub const PORT: u16 = 6379;

pub async fn listen(server: Shared) -> turmoil::Result {
    server.borrow_mut().forget_connections();
    let listener = TcpListener::bind(("0.0.0.0", PORT)).await?;
    for id in 0.. {
        let (server, (stream, _)) = (server.clone(), listener.accept().await?);
        tokio::task::spawn_local(async move {
            let _ = serve(&server, stream, id).await;
            server.borrow_mut().subscribers.retain(|(_, connection), _| *connection != id);
        });
    }
    Ok(())
}

async fn serve(server: &Shared, mut stream: TcpStream, id: u64) -> std::io::Result<()> {
    let (outbox, mut replies) = unbounded_channel();
    let mut connection = Connection { server, id, outbox, offset: 0 };
    let (mut input, mut is_mute) = (Bytes::new(), false);
    loop {
        let mut output = Bytes::new();
        input.reserve(4096);
        tokio::select! {
            biased;
            Some(push) = replies.recv() => push.write(&mut output),
            length = stream.read_buf(&mut input) => if length? == 0 { return Ok(()) },
        }
        let mut done = 0;
        while let Some((words, length)) = resp::request(&input[done..]) {
            done += length;
            let reply = connection.answer(&words).await;
            let server = &mut *server.borrow_mut();
            show(server.elapsed, connection.id, &words, &reply);
            if server.random.f64() < server.faults.stray_replies && words[0] != b"HELLO" {
                let _ = connection
                    .outbox
                    .send(Reply::Array(["message", "channel", "text"].map(Reply::text).into()));
            }
            let _ = connection.outbox.send(reply);
            // A lost reply ends the connection: with a close, or in silence.
            if server.random.f64() < server.faults.lost_replies {
                if server.random.bool() {
                    return Ok(());
                }
                is_mute = true;
            }
        }
        input.drain(..done);
        while let Ok(reply) = replies.try_recv() {
            reply.write(&mut output);
        }
        if !is_mute && !output.is_empty() {
            stream.write_all(&output).await?;
        }
    }
}

/// The stored name of a key whose requests are printed.
pub static SHOWN_KEY: OnceLock<String> = OnceLock::new();

fn show(now: Duration, connection: u64, words: &[Bytes], reply: &Reply) {
    if SHOWN_KEY.get().is_some_and(|key| words.iter().any(|word| word == key.as_bytes())) {
        let mut answer = Bytes::new();
        reply.write(&mut answer);
        let request = words.join(&b' ');
        let (request, answer) = (request.escape_ascii(), answer.escape_ascii());
        println!("{:>7} ms  on connection {connection}: {request} gives {answer}", now.as_millis());
    }
}

/// Any command that needs no connection.
pub(super) fn execute(server: &Shared, words: &[Bytes]) -> Reply {
    let hash = match words[0].to_ascii_lowercase().as_slice() {
        b"eval" => {
            let hash = lua::compile(&words[1]);
            server.borrow_mut().scripts.insert(hash.clone());
            hash
        }
        b"evalsha" if server.borrow().scripts.contains(&words[1]) => words[1].clone(),
        b"evalsha" => return Reply::Error("NOSCRIPT No matching script.".into()),
        _ => return server.borrow_mut().run(words),
    };
    let (keys, arguments) = words[3..].split_at(number(&words[2]).unwrap_or(0) as usize);
    if keys.len() > 1 && server.borrow().is_sharded {
        return Reply::Error("CROSSSLOT Keys in request don't hash to the same slot".into());
    }
    let reply = lua::run(server, &hash, keys, arguments);
    if let Reply::Error(error) = &reply
        && !error.contains("READONLY")
    {
        server.borrow_mut().script_error = Some(error.clone());
    }
    reply
}

struct Connection<'a> {
    server: &'a Shared,
    id: u64,
    outbox: UnboundedSender<Reply>,
    /// Of its last write.
    offset: u64,
}

impl Connection<'_> {
    async fn answer(&mut self, words: &[Bytes]) -> Reply {
        while self.server.borrow().is_busy() {
            sleep(TICK).await;
        }
        match (words[0].as_slice(), &words[1..]) {
            _ if self.server.borrow().faults.failing_key.iter().any(|key| words.contains(key)) => {
                Reply::Error("ERR this key is out of reach".into())
            }
            (b"SUBSCRIBE", [channel]) => {
                self.server
                    .borrow_mut()
                    .subscribers
                    .insert((channel.clone(), self.id), self.outbox.clone());
                Reply::Push(vec![
                    Reply::text("subscribe"),
                    Reply::Bulk(channel.clone()),
                    Reply::Int(1),
                ])
            }
            (b"WAIT", [wanted, patience]) => {
                let acknowledgements = || {
                    self.server
                        .borrow()
                        .replicas
                        .iter()
                        .filter(|replica| {
                            replica.is_connected && replica.acknowledged >= self.offset
                        })
                        .count() as i64
                };
                for _ in (0..number(patience).unwrap_or(0))
                    .take_while(|_| Some(acknowledgements()) < number(wanted))
                {
                    sleep(TICK).await;
                }
                Reply::Int(acknowledgements())
            }
            _ => {
                let reply = execute(self.server, words);
                let mut server = self.server.borrow_mut();
                if !server.data.written.is_empty() {
                    let flush = server.faults.flush;
                    server.busy_until += flush;
                    server.log_writes();
                    self.offset = server.offset;
                }
                reply
            }
        }
    }
}
