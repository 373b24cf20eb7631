use std::collections::BTreeSet;
use std::fmt;

use lockattr::{Client, ErrorKind, distributed_lock};
use lockattr_tests::kind;

use crate::{Result, held};

struct Item {
    sku: &'static str,
    r#type: u8,
}

struct Order {
    id: u32,
    items: Vec<Item>,
}

impl Order {
    fn tags(&self) -> BTreeSet<u32> {
        [self.id, 1].into()
    }

    #[distributed_lock(key = ["o:<self.id>", "<self.items[].type>:<self.items[].sku>:<self.id>", "t<self.tags()[]>"], client = client)]
    async fn keys(&self, client: &Client) -> Result<Vec<String>> {
        Ok(held(client).await)
    }
}

fn order() -> Order {
    Order { id: 7, items: vec![Item { sku: "b", r#type: 1 }, Item { sku: "a", r#type: 2 }] }
}

#[tokio::test]
async fn fields_methods_and_lists() {
    assert_eq!(
        order().keys(&Client::in_memory()).await.unwrap(),
        ["1:b:7", "2:a:7", "o:7", "t1", "t7"]
    );
}

#[tokio::test]
async fn lists_of_lists_and_empty_ones() {
    #[distributed_lock(key = "<orders[].id>/<orders[].items[].sku>", client = client)]
    async fn keys(client: &Client, orders: &[Order]) -> Result<Vec<String>> {
        Ok(held(client).await)
    }
    let client = Client::in_memory();
    assert_eq!(keys(&client, &[order(), order()]).await.unwrap(), ["7/a", "7/b"]);
    assert_eq!(kind(keys(&client, &[]).await), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn text_is_literal_and_values_are_unescaped() {
    #[distributed_lock(key = "{<pair.0>}<<%s>>{}<r#type><pair.1.0>", client = client, guard = lock)]
    async fn key(client: Client, pair: (u8, (char,)), r#type: String) -> Result<String> {
        Ok(lock.key().into())
    }
    assert_eq!(
        key(Client::in_memory(), (1, ('é',)), "a b:<c>".into()).await.unwrap(),
        "{1}<%s>{}a b:<c>é"
    );
}

#[tokio::test]
async fn a_failing_display_is_an_error() {
    struct Broken;
    impl fmt::Display for Broken {
        fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
            Err(fmt::Error)
        }
    }
    #[distributed_lock(key = "k:<value>", client = Client::in_memory())]
    async fn call(value: Broken) -> Result<()> {
        Ok(())
    }
    assert_eq!(kind(call(Broken).await), ErrorKind::InvalidInput);
}
