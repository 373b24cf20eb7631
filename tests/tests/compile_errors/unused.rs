#![deny(dead_code)]

#[lockattr::distributed_lock(key = "k")]
async fn never_called() -> anyhow::Result<()> {
    Ok(())
}

fn main() {}
