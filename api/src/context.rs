//! Which request a task is working for, so that events can name the request that caused them.

use std::sync::Arc;

/// The default stands for work that no request caused, such as the expiry of a lease.
#[derive(Clone, Default)]
pub(crate) struct RequestContext {
    pub request_id: Option<Arc<str>>,
    /// The name of the caller's token.
    pub caller: Option<Arc<str>>,
}

tokio::task_local! {
    static CURRENT: RequestContext;
}

impl RequestContext {
    /// The context of the running task.
    pub fn current() -> Self {
        CURRENT.try_with(Self::clone).unwrap_or_default()
    }

    /// Runs `work` with this context as the current one.
    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }
}
