//! The work of one client that may outlive its callers, and that the end of a process should wait for.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::env::Process;
use crate::types::locked;
use crate::types::telemetry::Site;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Work {
    /// A body with `on_cancel = "finish"`.
    Finishing,
    Retained,
}

/// What a warning says of unfinished work.
#[derive(Clone)]
pub(crate) struct Description {
    pub(crate) site: Site,
    /// `None` if the client hides keys.
    pub(crate) key: Option<String>,
}

#[derive(Default)]
pub(crate) struct Outliving(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    open: BTreeMap<(Work, u64), Description>,
    added: u64,
}

/// Takes its work off the list when dropped.
pub(crate) struct Listed(Arc<Outliving>, (Work, u64), Process);

impl Outliving {
    pub(crate) fn add(self: &Arc<Self>, work: Work, description: Description) -> Listed {
        let mut entries = locked(&self.0);
        entries.added += 1;
        let name = (work, entries.added);
        entries.open.insert(name, description);
        Listed(self.clone(), name, Process::current())
    }

    pub(crate) fn finishing(&self) -> Vec<Description> {
        locked(&self.0).open.range(..(Work::Retained, 0)).map(|(_, body)| body.clone()).collect()
    }

    pub(crate) fn has_finishing(&self) -> bool {
        locked(&self.0).open.range(..(Work::Retained, 0)).next().is_some()
    }

    pub(crate) fn is_empty(&self) -> bool {
        locked(&self.0).open.is_empty()
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        if self.2.is_current() {
            locked(&self.0.0).open.remove(&self.1);
        }
    }
}
