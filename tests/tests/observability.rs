//! Events and metrics. Both have one global sink, so one test covers each.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use lockattr::{Client, LockError, distributed_lock};
use lockattr_tests::{Crew, Proxy, Server, eventually, has_waiters, ms, unprefixed, until};
use metrics::{
    Counter, CounterFn, Gauge, GaugeFn, Histogram, HistogramFn, Key, KeyName, Metadata,
    SharedString, Unit,
};
use tracing::Instrument;

static LOG: Mutex<String> = Mutex::new(String::new());

struct LogWriter;

impl std::io::Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        LOG.lock().unwrap().push_str(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// The log's lines with both words.
fn logged(level: &str, text: &str) -> usize {
    LOG.lock().unwrap().lines().filter(|line| line.contains(level) && line.contains(text)).count()
}

#[tokio::test]
async fn events_are_quiet_while_all_is_well() {
    #[distributed_lock(key = "<key>", client = client, wait = "0s", on_error = drop)]
    async fn handled(client: &Client, key: &str) {}

    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::DEBUG)
        .with_ansi(false)
        .with_writer(|| LogWriter)
        .init();
    let server = Server::with("requirepass s3cret");
    let proxy = Proxy::to(server.port);
    let client = unprefixed(proxy.url()).credentials("default", "s3cret").build().unwrap();
    let guard = client.lock("calm").acquire().await.unwrap();
    handled(&client, "calm").await;
    assert_eq!(logged("waiting for lock", "calm"), 0);
    tokio::try_join!(guard.run(has_waiters(&client, "calm", 1)), client.lock("calm").run(async {}))
        .unwrap();
    assert_eq!(["lock acquired", "lock released"].map(|event| logged(event, "calm")), [2, 2]);
    assert!(logged("waiting for lock", "calm") > 0);
    assert_eq!(logged("WARN", "") + logged("INFO", ""), 0, "{}", LOG.lock().unwrap());

    let memory = Client::in_memory();
    let unfinished = memory.lock("stuck").run_to_completion(std::future::pending::<()>());
    assert!(tokio::time::timeout(ms(20), unfinished).await.is_err());
    memory.shutdown().await;
    assert_eq!(logged("still running", "stuck"), 1);

    handled(&client, "").await;
    assert_eq!(logged("WARN", "on_error"), 1);
    let guard = client.lock("troubled").ttl(ms(900)).acquire().await.unwrap();
    proxy.set_refusing(true);
    guard.run(std::future::pending::<()>()).await.unwrap_err();
    eventually!("the release has failed", logged("WARN", "release failed") == 1);
    assert_eq!(["renewal failed", "lock lost"].map(|event| logged(event, "troubled")), [1, 1]);
    assert_eq!(logged("", "s3cret"), 0);

    assert_eq!(logged("WARN", "template"), logged("WARN", ""));

    proxy.set_refusing(false);
    let discreet =
        unprefixed(proxy.url()).credentials("default", "s3cret").hide_keys().build().unwrap();
    let guard = discreet.lock("al@example").ttl(ms(900)).acquire().await.unwrap();
    let busy = discreet.lock("al@example").wait(ms(200)).run(async {}).await.unwrap_err();
    assert!(busy.to_string().contains("al@example"));
    handled(&discreet, &"al@example".repeat(500)).await;
    discreet.lock("al@example2").acquire().await.unwrap().release_after(ms(60_000)).await.unwrap();
    assert!(discreet.force_release("al@example2").await.unwrap());
    proxy.set_refusing(true);
    handled(&discreet, "al@example3").await;
    guard.run(std::future::pending::<()>()).await.unwrap_err();
    eventually!("that release has failed", logged("WARN", "release failed") >= 2);
    let roles = [discreet.leader("al@example4"), discreet.shards("al@example5", 2)];
    let roles = roles.map(|role| tokio::spawn(role.run(std::future::pending(), async |_| {})));
    eventually!("each role has warned", logged("WARN", "cannot reach the store") == 2);
    roles.iter().for_each(tokio::task::JoinHandle::abort);
    assert_eq!(
        [logged("WARN", "on_error"), logged("WARN", "lock lost"), logged("", "al@example")],
        [3, 2, 0]
    );

    let lock = memory.lock("job").name("jobs").label("request 7");
    let robbed = lock.clone().run(async {
        memory.force_release("job").await.unwrap();
        std::future::pending::<()>().await
    });
    robbed.instrument(tracing::info_span!("handler")).await.unwrap_err();
    let direct = unprefixed(server.url()).credentials("default", "s3cret").build().unwrap();
    let lock = direct.lock("job").name("jobs").label("request 7").ttl(ms(600));
    let guard = tracing::info_span!("handler").in_scope(|| lock.acquire_blocking()).unwrap();
    direct.force_release("job").await.unwrap();
    let is_whole = |line: &&str| {
        ["lock lost", "handler", "request 7", "jobs"].iter().all(|word| line.contains(word))
    };
    eventually!("both are logged", LOG.lock().unwrap().lines().filter(is_whole).count() == 2);
    drop(guard);

    let lock = |key| direct.lock(key).ttl(ms(3000));
    let guard = lock("guarded").acquire().instrument(tracing::info_span!("task")).await.unwrap();
    let (blocking, (entered, has_entered)) = (lock("blocked"), tokio::sync::oneshot::channel());
    let thread = tokio::task::spawn_blocking(move || {
        let _span = tracing::info_span!("thread").entered();
        blocking.run_blocking(|| {
            entered.send(()).unwrap();
            until("its loss is logged", || logged("lock lost", "blocked") == 1);
        })
    });
    has_entered.await.unwrap();
    tokio::try_join!(direct.force_release("guarded"), direct.force_release("blocked")).unwrap();
    thread.await.unwrap().unwrap_err();
    eventually!("the guard's loss is logged", logged("lock lost", "guarded") == 1);
    let is_in = |span, key| {
        let log = LOG.lock().unwrap();
        log.lines().any(|line| ["lock lost", span, key].iter().all(|word| line.contains(word)))
    };
    assert_eq!([is_in("task", "guarded"), is_in("thread", "blocked")], [true; 2]);
    drop(guard);

    let crew = Crew::default();
    let _members = [4, 6].map(|count| crew.join(count, memory.shards("part", count as u32)));
    eventually!("each has warned", logged("WARN", "disagree on the count") == 2);
    assert_eq!(logged("has 4, and another 6", "part:roster"), 1);

    // The members read their roster many more times.
    tokio::time::pause();
    tokio::time::sleep(ms(2000)).await;
    assert_eq!(logged("WARN", "disagree on the count"), 2);

    let failing = memory.leader("mail").name("mailer");
    let stop = tokio::time::sleep(ms(100));
    failing.try_run(stop, async |_| Err("no relay")).await.unwrap();
    let steps = ["role taken", "no relay", "role given up"];
    assert_eq!(steps.map(|step| logged(step, "mailer")), [1; 3]);
    assert_eq!([logged("INFO", "mailer"), logged("WARN", "mailer")], [2, 1]);

    // A body that is cancelled after a loss counts as lost.
    let expiring = memory.lock("overdue").ttl(ms(100)).renew(false).finish_on_loss();
    let body = expiring.run(std::future::pending::<()>());
    assert!(tokio::time::timeout(ms(1000), body).await.is_err());
    assert_eq!(logged("outcome=\"lost\"", "overdue"), 1);
}

/// Writes each update as a line: the name, the labels, and for a gauge its step.
#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<Vec<String>>>, String);

impl Recorder {
    fn of(&self, key: &Key) -> Arc<Self> {
        let labels: Vec<_> = key.labels().map(metrics::Label::value).collect();
        Arc::new(Self(self.0.clone(), format!("{} {}", key.name(), labels.join(" "))))
    }

    fn note(&self, step: &str) {
        self.0.lock().unwrap().push(format!("{}{step}", self.1));
    }
}

impl metrics::Recorder for Recorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.of(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.of(key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(self.of(key))
    }
}

impl CounterFn for Recorder {
    fn increment(&self, _: u64) {
        self.note("");
    }

    fn absolute(&self, _: u64) {}
}

impl GaugeFn for Recorder {
    fn increment(&self, _: f64) {
        self.note(" up");
    }

    fn decrement(&self, _: f64) {
        self.note(" down");
    }

    fn set(&self, _: f64) {}
}

impl HistogramFn for Recorder {
    fn record(&self, seconds: f64) {
        self.note(&format!(" {seconds}"));
    }
}

#[tokio::test(start_paused = true)]
async fn metrics_are_labelled_by_template() {
    #[distributed_lock(key = "stock:<sku>", client = client, wait = "2s")]
    async fn deduct(client: &Client, sku: &str) -> Result<(), LockError> {
        tokio::time::sleep(Duration::from_secs(5)).await;
        Ok(())
    }
    let (recorder, client) = (Recorder::default(), Client::in_memory());
    let _installed = metrics::set_default_local_recorder(&recorder);
    let (first, second) = tokio::join!(biased; deduct(&client, "tea"), deduct(&client, "tea"));
    assert!(first.is_ok() && second.is_err());
    let expected = [
        "lockattr_wait_seconds stock:<sku> 0",
        "lockattr_held stock:<sku> up",
        "lockattr_wait_seconds stock:<sku> 2",
        "lockattr_outcomes_total stock:<sku> busy",
        "lockattr_hold_seconds stock:<sku> 5",
        "lockattr_held stock:<sku> down",
        "lockattr_outcomes_total stock:<sku> ok",
    ];
    assert_eq!(*recorder.0.lock().unwrap(), expected);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_does_not_return_is_not_counted_as_ok() {
    let (recorder, client) = (Recorder::default(), Client::in_memory());
    let _installed = metrics::set_default_local_recorder(&recorder);
    let lock = |name| client.lock(name).name(name);
    assert!(lock("dropped").run(std::future::pending::<()>()).now_or_never().is_none());
    assert!(tokio::spawn(lock("broken").run(async { panic!("expected") })).await.is_err());
    let blocking = || lock("broken too").acquire().now_or_never().map(|_guard| panic!("expected"));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(blocking)).is_err());
    drop(lock("guard").acquire().await.unwrap());
    let (guard, mut retained) = (lock("retained").acquire().await.unwrap(), None);
    let lease = guard.clone();
    let body = async {
        retained = Some(lease.retain());
        std::future::pending::<()>().await
    };
    assert!(guard.run(body).now_or_never().is_none());
    drop(retained);
    let crew = Crew::default();
    for role in [client.leader("k"), client.shards("k", 1)] {
        let member = crew.join(0, role);
        crew.settle(1, 1).await;
        member.stop().await;
    }
    let lines = recorder.0.lock().unwrap();
    let outcomes = lines.iter().filter_map(|line| line.strip_prefix("lockattr_outcomes_total "));
    assert_eq!(
        outcomes.collect::<Vec<_>>().join(", "),
        "dropped cancelled, broken panicked, broken too panicked, guard ok, retained cancelled, \
         (leader) ok, (member) ok, (shard) ok"
    );
}

#[tokio::test]
async fn a_recorder_of_metrics_0_24_is_told_too() {
    use metrics_0_24::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};
    struct Outcomes(Arc<std::sync::atomic::AtomicU64>);
    impl metrics_0_24::Recorder for Outcomes {
        fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

        fn register_counter(&self, _: &Key, _: &Metadata<'_>) -> Counter {
            Counter::from_arc(self.0.clone())
        }

        fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
            Gauge::noop()
        }

        fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
            Histogram::noop()
        }
    }
    let recorder = Outcomes(Arc::default());
    let _installed = metrics_0_24::set_default_local_recorder(&recorder);
    Client::in_memory().lock("k").run(async {}).await.unwrap();
    assert_eq!(recorder.0.load(std::sync::atomic::Ordering::SeqCst), 1);
}
