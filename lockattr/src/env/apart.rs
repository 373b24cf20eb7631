//! A thread with a runtime of its own, for a user's async code that the library must call.

use std::io;

use futures_util::FutureExt;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

/// The thread ends when this is dropped.
pub(crate) struct Apart {
    runtime: Handle,
    _alive: oneshot::Sender<()>,
}

impl Apart {
    pub(crate) fn start(name: &str) -> io::Result<Self> {
        let ((alive, ended), (send, started)) = (oneshot::channel(), std::sync::mpsc::channel());
        std::thread::Builder::new().name(name.into()).spawn(move || {
            match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let _ = send.send(Ok(runtime.handle().clone()));
                    let _ = runtime.block_on(ended);
                }
                Err(error) => drop(send.send(Err(error))),
            }
        })?;
        Ok(Self { runtime: started.recv().map_err(io::Error::other)??, _alive: alive })
    }

    /// `None` if it panics.
    pub(crate) fn run<F: Future<Output: Send> + Send + 'static>(
        &self,
        task: F,
    ) -> impl Future<Output = Option<F::Output>> + use<F> {
        self.runtime.spawn(task).map(Result::ok)
    }
}
