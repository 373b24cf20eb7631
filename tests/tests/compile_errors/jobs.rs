use std::rc::Rc;

use lockattr::distributed_lock;

type Result = anyhow::Result<()>;

#[distributed_lock(keys = ["a:<id>", "b"])]
async fn templates(id: u32) -> Result {
    Ok(())
}

#[distributed_lock(keys = {"#id", "#other"})]
async fn lock4j(id: u32) -> Result {
    Ok(())
}

#[distributed_lock(key = "k", keys = 0..2)]
async fn both() -> Result {
    Ok(())
}

#[distributed_lock(key = ids)]
async fn list_as_key(ids: Vec<u32>) -> Result {
    Ok(())
}

#[distributed_lock(key = "k", blocking = true)]
async fn already_async() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", blocking = true, on_lost = "cancel")]
fn unstoppable() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", on_lost = "ignore")]
async fn choice() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", cooldown = "5 weeks")]
async fn too_cool() -> Result {
    Ok(())
}

#[distributed_lock(key = "k", on_cancel = "finish")]
async fn borrowed(id: u32, name: Option<&str>) -> Result {
    Ok(())
}

#[distributed_lock(key = "k", on_cancel = "finish")]
async fn not_send(count: Rc<u32>) -> Result {
    Ok(())
}

fn main() {}
