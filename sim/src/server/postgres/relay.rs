//! Carries bytes between the simulated network and the real server, and loses some.

use std::cell::RefMut;
use std::io;
use std::time::Duration;

use simulated_system::reached;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::sleep;
use turmoil::net::{TcpListener, TcpStream};

use super::instance::NOTIFIED;
use super::session::{Message, Session, fields, number};
use super::{Connection, Database};
use crate::server::{Server, Shared, TICK};

pub const PORT: u16 = 5432;

/// About what a short statement takes, without the flush.
const STATEMENT_COST: Duration = Duration::from_micros(200);

const LOCK_NOT_AVAILABLE: &str = "C55P03";

/// Ends the real connection with the simulated one, even if the host crashes.
struct Relay<'a> {
    server: &'a Shared,
    id: u64,
    outbox: UnboundedSender<Message>,
}

pub async fn listen(server: Shared) -> turmoil::Result {
    let listener = TcpListener::bind(("0.0.0.0", PORT)).await?;
    for id in 0.. {
        let (server, (stream, _)) = (server.clone(), listener.accept().await?);
        tokio::task::spawn_local(async move { drop(serve(&server, stream, id).await) });
    }
    Ok(())
}

/// The length of the messages up to the first that the server answers. The first of a connection has no tag.
fn request_length(input: &[u8], is_first: bool) -> Option<usize> {
    let mut at = 0;
    loop {
        let (tag, tag_length) = (*input.get(at)?, usize::from(!is_first));
        at += tag_length + number(input.get(at + tag_length..)?)?;
        if is_first || b"QSX".contains(&tag) {
            return (at <= input.len()).then_some(at);
        }
    }
}

/// The next request, or a whole transaction once all of it has come. One that stayed open could block
/// another client's statement, and with that the simulation.
fn take_requests(input: &mut Vec<u8>, is_first: bool) -> Option<Vec<Vec<u8>>> {
    let (mut requests, mut rest) = (Vec::new(), &input[..]);
    let mut is_open = false;
    while requests.is_empty() || is_open {
        let request;
        (request, rest) = rest.split_at(request_length(rest, is_first)?);
        is_open |= request[5..].starts_with(b"BEGIN");
        is_open &= !request.ends_with(b"COMMIT\0");
        requests.push(request.to_vec());
    }
    *input = rest.to_vec();
    Some(requests)
}

async fn serve(server: &Shared, mut stream: TcpStream, id: u64) -> io::Result<()> {
    let (outbox, mut replies) = unbounded_channel();
    let relay = Relay { server, id, outbox };
    let (mut input, mut is_first, mut is_mute) = (Vec::new(), true, false);
    loop {
        let mut output = Vec::new();
        input.reserve(4096);
        tokio::select! {
            biased;
            Some(notification) = replies.recv() => output = notification,
            length = stream.read_buf(&mut input) => if length? == 0 { return Ok(()) },
        }
        while let Some(requests) = take_requests(&mut input, is_first) {
            while server.borrow().is_busy() {
                sleep(TICK).await;
            }
            match requests[0][0] {
                _ if std::mem::take(&mut is_first) => relay.open(&requests[0]),
                b'X' => return Ok(()),
                _ => relay.run(&requests),
            }
            // A lost reply ends the connection: with a close, or in silence.
            let server = &mut *server.borrow_mut();
            if server.random.f64() < server.faults.lost_replies {
                reached("a statement's reply is lost");
                if server.random.bool() {
                    return Ok(());
                }
                is_mute = true;
            }
        }
        while let Ok(reply) = replies.try_recv() {
            output.extend(reply);
        }
        if !is_mute && !output.is_empty() {
            stream.write_all(&output).await?;
        }
    }
}

impl Relay<'_> {
    fn database(&self) -> RefMut<'_, Database> {
        RefMut::map(self.server.borrow_mut(), |server| server.database.as_mut().unwrap())
    }

    fn open(&self, start_up: &[u8]) {
        let mut database = self.database();
        let (mut session, replies) =
            Session::open(&database.socket, start_up).expect("PostgreSQL lets the client in");
        if database.is_pooled {
            session.query("SET application_name = pooler");
        }
        let connection = Connection { session, outbox: self.outbox.clone(), listens: false };
        database.connections.insert(self.id, connection);
        drop(self.outbox.send(replies.concat()));
    }

    fn run(&self, requests: &[Vec<u8>]) {
        let server = &mut *self.server.borrow_mut();
        let clock = server.micros();
        server.busy_until =
            server.busy_until.max(server.elapsed) + STATEMENT_COST + server.faults.flush;
        let Server { database: Some(database), script_error, random, faults, .. } = server else {
            return;
        };
        database.known.clear();
        let own = database.connections.get_mut(&self.id).unwrap();
        let (mut has_notified, is_blocked) = (false, database.blocker.is_some());
        let lost_wake_ups = if database.is_pooled { 1.0 } else { faults.lost_wake_ups };
        let mut pass_on = |outbox: &UnboundedSender<Message>, reply: Message| {
            if reply[0] != b'A' || random.f64() >= lost_wake_ups {
                drop(outbox.send(reply));
            }
        };
        let replies: Vec<_> =
            requests.iter().flat_map(|request| own.session.send(request, clock)).collect();
        let status = replies.last().map(|ready| ready[5]);
        assert_eq!(status, Some(b'I'), "a client leaves no transaction open");
        for reply in replies {
            match reply[0] {
                b'N' if fields(&reply).contains(NOTIFIED) => {
                    has_notified = true;
                    continue;
                }
                b'E' if is_blocked && fields(&reply).contains(LOCK_NOT_AVAILABLE) => {}
                b'E' => *script_error = Some(fields(&reply)),
                b'C' => own.listens |= reply[5..].starts_with(b"LISTEN"),
                _ => {}
            }
            pass_on(&own.outbox, reply);
        }
        // The commit has signalled the listeners, so what they owe is collected now, and never by chance.
        if has_notified {
            for listener in database.connections.values_mut().filter(|other| other.listens) {
                for notification in listener.session.notifications() {
                    reached("a turn is notified");
                    pass_on(&listener.outbox, notification);
                }
            }
        }
    }
}

impl Drop for Relay<'_> {
    fn drop(&mut self) {
        self.database().connections.remove(&self.id);
    }
}
