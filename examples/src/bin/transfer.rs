//! Transfers lock two accounts in opposite orders, and the store turns away a stale holder.

use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, ensure};
use lockattr::distributed_lock;

/// Stands in for a database.
struct Bank([Mutex<Account>; 2]);

struct Account {
    balance: i64,
    fence: i64,
}

impl Bank {
    async fn read(&self, id: usize) -> i64 {
        let balance = self.0[id].lock().unwrap().balance;
        tokio::time::sleep(Duration::from_millis(1)).await;
        balance
    }

    /// `UPDATE account SET balance = $2, fence = $3 WHERE id = $1 AND fence <= $3`
    fn write(&self, id: usize, balance: i64, fence: i64) -> Result<()> {
        let mut account = self.0[id].lock().unwrap();
        ensure!(fence >= account.fence, "fencing token {fence} is older than {}", account.fence);
        *account = Account { balance, fence };
        Ok(())
    }

    #[distributed_lock(key = ["account:<from>", "account:<to>"], guard = lock)]
    async fn transfer(&self, from: usize, to: usize, amount: i64) -> Result<()> {
        let fence = lock.fence().await?;
        let (source, target) = (self.read(from).await, self.read(to).await);
        // A real store commits both writes in one transaction, here inside the lock.
        self.write(from, source - amount, fence)?;
        self.write(to, target + amount, fence)
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let client = lockattr_examples::connect().await?;
    let bank = Bank([1000, 1000].map(|balance| Mutex::new(Account { balance, fence: 0 })));

    let repeat = async |from, to, amount| {
        for _ in 0..50 {
            bank.transfer(from, to, amount).await?;
        }
        anyhow::Ok(())
    };
    tokio::try_join!(repeat(0, 1, 7), repeat(1, 0, 3))?;
    let balances = [bank.read(0).await, bank.read(1).await];
    println!(
        "after 100 transfers in opposite orders: {balances:?}, total {}",
        balances[0] + balances[1]
    );
    ensure!(balances == [800, 1200], "no transfer should be lost");

    // A holder stalls past its lease, with a write still to make.
    let stalled =
        client.lock("account:0").ttl(Duration::from_millis(500)).renew(false).acquire().await?;
    let stale = stalled.fence().await?;
    bank.transfer(0, 1, 1).await?;
    let Err(refusal) = bank.write(0, balances[0] - 500, stale) else {
        anyhow::bail!("the stale write should fail")
    };
    println!("the stalled holder's write is refused: {refusal}");
    Ok(())
}
