use lockattr::distributed_lock;

type Result = anyhow::Result<()>;

#[distributed_lock(key = "k", ttl = 10)]
async fn bare() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", wait = "10")]
async fn bare_text() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", ttl = "10M")]
async fn ambiguous() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", ttl = "10 ticks")]
async fn unit() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", ttl = "5ms")]
async fn short() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", ttl = "31 days")]
async fn long() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", ttl = "forever")]
async fn forever() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", retry = "0s")]
async fn spin() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", min_hold = "2m", max_hold = "1m")]
async fn holds() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", lock_delay = "31 days")]
async fn delay() -> Result {
    Ok(())
}

fn main() {
    // Every function is still there to be called.
    let _ = (bare, bare_text, ambiguous, unit, short, long, forever, spin, holds, delay);
}
