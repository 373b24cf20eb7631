//! A loopback TCP proxy that injects faults. It runs on threads, so it outlives any runtime.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::Scope;
use std::time::{Duration, Instant};

use lockattr::Client;

pub struct Proxy {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

/// A fault for the next request that contains some text.
#[derive(Clone, Copy)]
pub enum Trap {
    DelayRequest(Duration),
    DelayReply(Duration),
    /// The server runs the request, and the connection closes in place of the reply.
    DropReply,
    /// As `DropReply`, and the proxy refuses every connection from then on.
    Outage,
    /// The request gets through only as far as the text, as from a client that freezes there.
    Stall,
    /// These bytes go to the client ahead of the reply.
    Inject(&'static str),
}

#[derive(Default)]
struct State {
    target: u16,
    pipes: Vec<Arc<Pipe>>,
    trap: Option<(String, Trap)>,
    delay: Duration,
    silent: bool,
    refusing: bool,
    stopped: bool,
    dials: usize,
}

struct Pipe {
    ends: [TcpStream; 2],
    /// Whether it has gone silent for good, and what awaits its next reply.
    fate: Mutex<(bool, Option<Trap>)>,
}

impl Pipe {
    fn close(&self) {
        for end in &self.ends {
            let _ = end.shutdown(Shutdown::Both);
        }
    }
}

impl Proxy {
    pub fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::new(Mutex::new(State { target, ..State::default() }));
        let shared = state.clone();
        std::thread::spawn(move || accept(&listener, &shared));
        Self { port, state }
    }

    /// A proxy to the loopback server that `url` names, and the URL that goes through it.
    pub fn before(url: &str) -> (Self, String) {
        let (start, rest) = url.split_once("127.0.0.1:").unwrap();
        let (port, end) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let proxy = Self::to(port.parse().unwrap());
        let url = format!("{start}127.0.0.1:{}{end}", proxy.port);
        (proxy, url)
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn client(&self) -> Client {
        crate::unprefixed(self.url()).build().unwrap()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn set_trap(&self, text: &str, trap: Trap) {
        self.state().trap = Some((text.into(), trap));
    }

    /// How many connections have been made to it.
    pub fn dials(&self) -> usize {
        self.state().dials
    }

    pub fn open_connections(&self) -> usize {
        self.state().pipes.iter().filter(|pipe| Arc::strong_count(pipe) > 1).count()
    }

    pub fn is_trap_sprung(&self) -> bool {
        self.state().trap.is_none()
    }

    /// Closes every open connection.
    pub fn cut(&self) {
        self.state().pipes.drain(..).for_each(|pipe| pipe.close());
    }

    /// The open connections stay open and carry nothing. New ones work.
    pub fn strand(&self) {
        self.state().pipes.iter().for_each(|pipe| pipe.fate.lock().unwrap().0 = true);
    }

    /// Accepts connections and drops their traffic. One that has lost bytes stays silent.
    pub fn set_silent(&self, silent: bool) {
        self.state().silent = silent;
    }

    /// Closes every connection, new ones too.
    pub fn set_refusing(&self, refusing: bool) {
        self.state().refusing = refusing;
        if refusing {
            self.cut();
        }
    }

    /// Holds up traffic in each direction, as distance does: bytes do not wait for each other.
    pub fn set_delay(&self, delay: Duration) {
        self.state().delay = delay;
    }

    /// For new connections only.
    pub fn set_target(&self, port: u16) {
        self.state().target = port;
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state().stopped = true;
        self.cut();
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

fn accept(listener: &TcpListener, shared: &Arc<Mutex<State>>) {
    for client in listener.incoming().map_while(Result::ok) {
        let mut state = shared.lock().unwrap();
        if state.stopped {
            return;
        }
        state.dials += 1;
        if !state.refusing
            && let Ok(server) = TcpStream::connect(("127.0.0.1", state.target))
        {
            let pipe = Arc::new(Pipe { ends: [client, server], fate: Mutex::default() });
            state.pipes.retain(|pipe| Arc::strong_count(pipe) > 1);
            state.pipes.push(pipe.clone());
            for from in 0..2 {
                let (pipe, shared) = (pipe.clone(), shared.clone());
                std::thread::spawn(move || {
                    std::thread::scope(|scope| pump(scope, &pipe, from, &shared));
                    pipe.close();
                });
            }
        }
    }
}

/// End 0 is the client's.
fn pump<'a>(scope: &'a Scope<'a, '_>, pipe: &'a Pipe, from: usize, shared: &Mutex<State>) {
    let (mut source, mut sink) = (&pipe.ends[from], &pipe.ends[1 - from]);
    let _ = sink.set_nodelay(true);
    let (mut buffer, mut line) = (vec![0; 64 * 1024], None);
    while let Ok(length @ 1..) = source.read(&mut buffer) {
        let mut bytes = &buffer[..length];
        let (mut state, mut fate) = (shared.lock().unwrap(), pipe.fate.lock().unwrap());
        fate.0 |= state.silent;
        if fate.0 {
            continue;
        }
        let (latency, mut delay) = (state.delay, Duration::ZERO);
        if from == 0 {
            match state.trap.take_if(|(text, _)| String::from_utf8_lossy(bytes).contains(&**text)) {
                Some((_, Trap::DelayRequest(extra))) => delay += extra,
                Some((text, Trap::Stall)) => {
                    let at = bytes.windows(text.len()).position(|part| part == text.as_bytes());
                    (bytes, fate.0) = (&bytes[..at.unwrap()], true);
                }
                Some((_, trap)) => fate.1 = Some(trap),
                None => {}
            }
        } else {
            match fate.1.take() {
                Some(Trap::DelayReply(extra)) => delay += extra,
                Some(Trap::Inject(stray)) => drop(sink.write_all(stray.as_bytes())),
                Some(Trap::Outage) => {
                    state.refusing = true;
                    return state.pipes.drain(..).for_each(|pipe| pipe.close());
                }
                Some(_) => return,
                None => {}
            }
        }
        drop((state, fate));
        std::thread::sleep(delay);
        let is_open = if latency.is_zero() && line.is_none() {
            sink.write_all(bytes).is_ok()
        } else {
            let line = line.get_or_insert_with(|| delay_line(scope, sink));
            line.send((Instant::now() + latency, bytes.to_vec())).is_ok()
        };
        if !is_open {
            return;
        }
    }
}

/// Writes each piece when it is due.
fn delay_line<'a>(scope: &'a Scope<'a, '_>, mut sink: &'a TcpStream) -> Sender<(Instant, Vec<u8>)> {
    let (line, pieces) = channel::<(Instant, Vec<u8>)>();
    scope.spawn(move || {
        pieces.into_iter().try_for_each(|(due, bytes)| {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            sink.write_all(&bytes)
        })
    });
    line
}
