//! A flood of calls on a key keeps nobody else out, and the key goes on serving.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use lockattr::{Client, Lock};
use lockattr_tests::{Deployment, Topology, ms, offer};
use tokio::time::{Instant, sleep};

const STORES: [Topology; 2] = [Topology::Single, Topology::Postgres];

async fn is_served(lock: Lock) -> bool {
    // A `sleep` counts from when it is made, so the body must make it.
    lock.run(async { sleep(ms(50)).await }).await.is_ok()
}

/// The share of the calls that are served, of those that start once the queue has filled.
async fn share_served(client: &Client, rate: f64) -> f64 {
    let call = |at: Duration| {
        let served = is_served(client.lock("k").wait(ms(1000)));
        async move { (at, served.await) }
    };
    let mut outcomes = offer(rate, ms(9000), call).await;
    outcomes.retain(|(at, _)| (ms(3000)..ms(8000)).contains(at));
    outcomes.iter().filter(|(_, served)| *served).count() as f64 / outcomes.len() as f64
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quiet_client_is_served_beside_a_flood_and_patient_callers_always() {
    for deployment in STORES.map(Deployment::start) {
        let [flooder, quiet, other] = [(); 3].map(|()| deployment.client(""));
        try_join_all([&flooder, &quiet, &other].map(Client::ping)).await.unwrap();
        let patient = async {
            sleep(ms(3000)).await;
            let own = || flooder.lock("k");
            let locks =
                [other.lock("k"), own(), own().ttl(ms(7000)), own().read(), other.lock("k").read()];
            // The flood outlasts their `wait`.
            join_all(locks.map(|lock| is_served(lock.wait(ms(5000))))).await
        };
        let (flood, few, patient) =
            tokio::join!(share_served(&flooder, 100.0), share_served(&quiet, 3.0), patient);
        println!("{:?}: {flood:.2} of the flood, {few:.2} of the quiet", deployment.topology());
        assert!(flood > 0.05 && few >= flood, "{flood} {few}");
        assert_eq!(patient, [true; 5]);
    }
}

/// Takes two of ten keys, at once or one inside the other. Gives when its body ended.
async fn transfer(
    client: Client,
    is_nested: bool,
    work: Duration,
    wait: Duration,
) -> Option<Instant> {
    let first = fastrand::u8(..9);
    let keys = [first, fastrand::u8(first + 1..10)].map(|key| key.to_string());
    let body = async {
        sleep(work).await;
        Instant::now()
    };
    if !is_nested {
        return client.lock_all(keys).wait(wait).run(body).await.ok();
    }
    let inner = client.lock(&keys[1]).wait(wait).run(body);
    client.lock(&keys[0]).wait(wait).run(inner).await.ok()?.ok()
}

/// The share of its capacity that the deployment serves, once calls have come at `load` times that for a `span`.
async fn share_of_capacity(topology: Topology, is_nested: bool, load: f64, span: Duration) -> f64 {
    let deployment = Deployment::start(topology);
    let clients = [(); 3].map(|()| deployment.client(""));
    // In real time, ten times the capacity of a short body is more calls than a busy machine can make.
    let (work, wait) =
        if topology == Topology::Memory { (ms(20), ms(1000)) } else { (ms(80), ms(2000)) };
    let call = |wait| transfer(clients[fastrand::usize(..3)].clone(), is_nested, work, wait);
    let end = Instant::now() + span;
    let caller = async |_| {
        let mut served = 0.0;
        while call(Duration::MAX).await.unwrap() < end {
            served += 1.0;
        }
        served
    };
    let capacity: f64 = join_all((0..16).map(caller)).await.into_iter().sum();

    let (rate, start) = (capacity * load / span.as_secs_f64(), Instant::now());
    let ends = offer(rate, span * 2, |_| call(wait)).await.into_iter().flatten();
    ends.filter(|end| (span..span * 2).contains(&(*end - start))).count() as f64 / capacity
}

/// At some loads only part of the keys count as overloaded, and calls go from those to the others.
#[tokio::test(start_paused = true)]
async fn calls_on_two_keys_are_still_served_at_any_load() {
    fastrand::seed(1);
    for load in [2.0, 3.0, 5.0, 10.0] {
        for is_nested in [false, true] {
            let share = share_of_capacity(Topology::Memory, is_nested, load, ms(10_000)).await;
            println!("{load} times, nested {is_nested}: {share:.2}");
            assert!(share >= 0.8, "{load} times, nested {is_nested}: {share}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_on_two_keys_of_a_server_are_still_served_at_ten_times_the_capacity() {
    for is_nested in [false, true] {
        let share = share_of_capacity(Topology::Single, is_nested, 10.0, ms(6000)).await;
        println!("nested {is_nested}: {share:.2}");
        // In real time both counts are samples. A collapse serves one call at a time, which is under 0.6.
        assert!(share >= 0.7, "nested {is_nested}: {share}");
    }
}
