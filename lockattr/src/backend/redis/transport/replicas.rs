//! How many replicas a primary must wait for, as its observers see it.
//!
//! A client that is cut off together with the primary hears only from observers that have lost the
//! replicas too, while the other side promotes one of them. So only a majority can lower the count.

pub(super) struct Census {
    /// How many healthy replicas each observer that answered sees.
    pub(super) counts: Vec<usize>,
    /// How many observers there are.
    pub(super) observers: usize,
    /// How many replicas are known, healthy or not. It stands in until a majority has answered.
    pub(super) listed: usize,
}

impl Census {
    /// The least count that a majority does not exceed.
    pub(super) fn agreed(&self) -> Option<usize> {
        let mut counts = self.counts.clone();
        counts.sort_unstable();
        counts.get(self.observers / 2).copied()
    }

    pub(super) fn highest(&self) -> usize {
        self.counts.iter().copied().max().unwrap_or(0)
    }
}
