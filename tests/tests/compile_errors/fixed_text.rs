use lockattr::distributed_lock;

type Result = anyhow::Result<()>;

#[distributed_lock(key = concat!("stock:<", "sku>"))]
async fn joined(sku: &str) -> Result {
    Ok(())
}

#[distributed_lock(key = format!("stock:<sku>"))]
async fn formatted(sku: &str) -> Result {
    Ok(())
}

#[distributed_lock(key = ["a", String::from("stock:<sku>")])]
async fn converted(sku: &str) -> Result {
    Ok(())
}

#[distributed_lock(key = if sku.is_empty() { "stock" } else { "stock:<sku>" })]
async fn chosen(sku: &str) -> Result {
    Ok(())
}

#[distributed_lock(keys = vec![std::format!("{}:{}", 1, "<sku>")])]
async fn listed(sku: &str) -> Result {
    Ok(())
}

fn main() {}
