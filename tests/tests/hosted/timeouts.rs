use lockattr::{Client, ErrorKind};
use lockattr_tests::{Postgres, Proxy, eventually, in_full, kind, ms, proxied, soon};

#[tokio::test]
async fn a_url_sets_both_timeouts_and_the_builder_wins() {
    let ((_redis, proxy), postgres) = (proxied(), Postgres::start());
    let other = Proxy::to(postgres.port);
    for (url, proxy) in [(proxy.url(), proxy), (Postgres::url_at(other.port), other)] {
        let builder = |query| Client::builder(format!("{url}?{query}"));
        let times_out = async |client: Client, limit: &str| {
            let error = in_full(&soon(client.inspect("k")).await.unwrap_err());
            assert!(error.contains(&format!("within {limit}")), "{error}");
        };
        let patient = builder("io_timeout=3600").build().unwrap();
        let overruled = builder("io_timeout=3600s").io_timeout(ms(500)).build().unwrap();
        for client in [&patient, &overruled] {
            eventually!("it has connected", client.inspect("k").await.is_ok());
        }
        proxy.strand();
        assert!(tokio::time::timeout(ms(2000), patient.inspect("k")).await.is_err());
        eventually!("it has reconnected", soon(overruled.inspect("k")).await.is_ok());
        proxy.set_silent(true);
        times_out(builder("connect_timeout=0.25").build().unwrap(), "250ms").await;
        let hasty = builder("connect_timeout=3600").connect_timeout(ms(100));
        times_out(hasty.build().unwrap(), "100ms").await;
    }
}

#[test]
fn a_timeout_that_is_unreadable_or_out_of_range_is_refused() {
    for url in ["redis://127.0.0.1", "unix:///no/such.sock", "postgres://127.0.0.1/db"] {
        for name in ["io_timeout", "connect_timeout"] {
            assert!(Client::open(&format!("{url}?{name}=86400s")).is_ok());
            for value in ["soon", "5M", "0ms", "0.5ms", "-1s", "86401", "1e3", "NaN", "1.2.3"] {
                let error = Client::open(&format!("{url}?{name}={value}")).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Config);
                assert!(error.to_string().contains(name), "{error}");
            }
        }
        assert_eq!(kind(Client::open(&format!("{url}?io_timeout=0"))), ErrorKind::Config);
    }
    assert_eq!(kind(Client::open("redis://127.0.0.1?connect_timeout=")), ErrorKind::Config);
    // To libpq these mean that none is set.
    for none in ["0", "-1", ""] {
        Client::open(&format!("postgres://127.0.0.1/db?connect_timeout={none}")).unwrap();
    }
}
