use lockattr::distributed_lock;

type Result = anyhow::Result<()>;

#[distributed_lock(key = "stock:<skuu>")]
async fn typo(sku: &str, qty: u32) -> Result {
    Ok(())
}

#[distributed_lock(key = "<self.id>")]
async fn no_self() -> Result {
    Ok(())
}

#[distributed_lock(key = "stock:<sku")]
async fn unclosed(sku: &str) -> Result {
    Ok(())
}

#[distributed_lock(key = "a->b")]
async fn stray() -> Result {
    Ok(())
}

#[distributed_lock(key = "<sku.get(1)>")]
async fn arguments(sku: &str) -> Result {
    Ok(())
}

#[distributed_lock(key = "stock:#sku")]
async fn spring(sku: &str) -> Result {
    Ok(())
}

#[distributed_lock(key = "stock:{sku}")]
async fn format(sku: &str) -> Result {
    Ok(())
}

#[distributed_lock(key = "stock:${pair.0}")]
async fn shell(pair: (u8, u8)) -> Result {
    Ok(())
}

#[distributed_lock(key = "")]
async fn empty() -> Result {
    Ok(())
}

#[distributed_lock(key = [])]
async fn empty_list() -> Result {
    Ok(())
}

#[distributed_lock(key = "s:<sku>".to_lowercase())]
async fn computed(sku: &str) -> Result {
    Ok(())
}

#[distributed_lock(key = "<a[]>:<b[]>")]
async fn two_lists(a: &[u8], b: &[u8]) -> Result {
    Ok(())
}

#[distributed_lock(key = "<pair.id>")]
async fn no_field(pair: (u8, u8)) -> Result {
    Ok(())
}

#[distributed_lock(key = "user:#userId")]
async fn java(user_id: u8) -> Result {
    Ok(())
}

#[distributed_lock(key = "user:#p1.0")]
async fn numbered(tenant: u8, user: (u8, u8)) -> Result {
    Ok(())
}

fn main() {
    // Every function is still there to be called.
    let _ = (typo, no_self, unclosed, stray, arguments, spring, format, shell, empty, empty_list, computed, two_lists, no_field, java, numbered);
}
