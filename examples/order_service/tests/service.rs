use std::process::Command;

use lockattr_tests::{Process, Proxy, Server, Trap, eventually, has_waiters};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

const ORDERS: [&str; 2] = [
    r#"{"items":[{"sku":"tea","qty":1},{"sku":"cup","qty":1}]}"#,
    r#"{"items":[{"sku":"cup","qty":1},{"sku":"tea","qty":1}]}"#,
];

fn start(server: &Server) -> (Process, String) {
    start_at(&server.url())
}

fn start_at(url: &str) -> (Process, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_order_service"));
    let process = Process::spawn(command.args(["--url", url, "--listen", "127.0.0.1:0"]));
    let address = process.line().replace("listening on ", "");
    (process, address)
}

async fn send(address: &str, route: &str, body: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    let headers = format!(
        "host: shop\r\nconnection: close\r\ncontent-type: application/json\r\ncontent-length: {}",
        body.len()
    );
    stream
        .write_all(format!("{route} HTTP/1.1\r\n{headers}\r\n\r\n{body}").as_bytes())
        .await
        .unwrap();
    stream
}

async fn status(mut stream: TcpStream) -> u16 {
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    response.split(' ').nth(1).unwrap().parse().unwrap()
}

#[tokio::test]
async fn two_instances_never_oversell_while_callers_hang_up() {
    let server = Server::start();
    let instances = [start(&server), start(&server)];
    for sku in ["tea", "cup"] {
        assert_eq!(
            status(send(&instances[0].1, &format!("PUT /stock/{sku}"), "200").await).await,
            200
        );
    }
    let buyer = |number: usize| {
        let address = instances[number % 2].1.clone();
        async move {
            let mut confirmed = 0;
            for round in number as u64.. {
                let stream = send(&address, "POST /orders", ORDERS[number / 2 % 2]).await;
                if round % 2 == 0 {
                    // Hangs up at a different point of the request each time.
                    tokio::time::sleep(lockattr_tests::ms(round / 2 % 16)).await;
                    continue;
                }
                match status(stream).await {
                    201 => confirmed += 1,
                    422 => break,
                    other => assert_eq!(other, 409),
                }
            }
            confirmed
        }
    };
    let confirmed: u32 =
        (0..12).map(buyer).collect::<JoinSet<_>>().join_all().await.into_iter().sum();
    assert!((1..=200).contains(&confirmed));
    for item in ["item:tea", "item:cup"] {
        assert_eq!(server.query::<(u32, u32)>(&["HMGET", item, "units", "sold"]), (0, 200));
    }
    eventually!("no lock is left", !server.keys().iter().any(|key| key.starts_with("stock:")));
}

#[tokio::test]
async fn an_order_that_has_started_survives_a_hang_up() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let (_service, address) = start_at(&proxy.url());
    assert_eq!(status(send(&address, "PUT /stock/tea", "5").await).await, 200);
    proxy.set_trap("item:tea", Trap::DelayReply(lockattr_tests::ms(300)));
    let caller = send(&address, "POST /orders", r#"{"items":[{"sku":"tea","qty":2}]}"#).await;
    eventually!("the order has read the stock", proxy.is_trap_sprung());
    drop(caller);
    eventually!("it is placed", server.query::<u32>(&["HGET", "item:tea", "units"]) == 3);
}

#[tokio::test]
async fn failures_have_their_status_and_shutdown_is_graceful() {
    let mut server = Server::start();
    let ((mut stopping, address), (_other, other_address)) = (start(&server), start(&server));
    assert_eq!(status(send(&address, "POST /orders", r#"{"items":[]}"#).await).await, 400);

    let client = server.client();
    let _held = client.lock("stock:tea").acquire().await.unwrap();
    let waiting = send(&address, "POST /orders", ORDERS[0]).await;
    has_waiters(&client, "stock:tea", 1).await;
    stopping.terminate();
    assert_eq!(status(waiting).await, 409);
    assert!(stopping.wait().success());
    assert_eq!(server.keys(), ["stock:tea"]);

    server.kill();
    assert_eq!(status(send(&other_address, "POST /orders", ORDERS[0]).await).await, 503);
}
