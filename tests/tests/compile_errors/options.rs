use lockattr::distributed_lock;

type Result = anyhow::Result<()>;

#[distributed_lock(ttl = "1s")]
async fn no_key() -> Result {
    Ok(())
}

#[distributed_lock("k")]
async fn no_name() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", tll = "1s")]
async fn typo() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", acquireTimeout = 1000)]
async fn lock4j() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", key = "l")]
async fn twice() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", renew)]
async fn no_value() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", mode = "shared")]
async fn mode() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", when = "qty > 0")]
async fn quoted() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", guard = lock)]
async fn shadow(lock: u8) -> Result {
    Ok(())
}

#[distributed_lock(key = "k", permits = 0)]
async fn no_permits() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", segments = 5)]
async fn count() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", mode = "read", permits = 2)]
async fn read_permits() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", segments = 0..2, permits = 2)]
async fn segment_permits() -> Result {
    Ok(())
}

#[distributed_lock(key = ["k", "l"], segments = 0..2)]
async fn segment_keys() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", when = true, guard = lock)]
async fn when_guard() -> Result {
    Ok(())
}

fn main() {
    // Every function is still there to be called.
    let _ = (no_key, no_name, typo, lock4j, twice, no_value, mode, quoted, shadow, no_permits, count, read_permits, segment_permits, segment_keys, when_guard);
}
