//! A scripted service that counts its calls and enforces tower's readiness contract.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tower::{BoxError, Service};

type ResponseFuture<Res> = BoxFuture<'static, Result<Res, BoxError>>;

/// Panics if `call` is invoked on an instance that was not polled ready.
pub struct Backend<Req, Res> {
    script: Arc<dyn Fn(usize, Req) -> ResponseFuture<Res> + Send + Sync>,
    state: Arc<Mutex<BackendState>>,
    is_ready: bool,
}

#[derive(Default)]
struct BackendState {
    call_count: usize,
    in_flight_count: usize,
    peak_in_flight: usize,
    readiness_poll_count: usize,
    /// `Some` while the backend is not ready.
    wakers: Option<Vec<Waker>>,
}

struct InFlightGuard(Arc<Mutex<BackendState>>);

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.0.lock().unwrap().in_flight_count -= 1;
    }
}

impl<Req, Res> Backend<Req, Res> {
    /// Responds with `script`, which receives the zero-based call index and the request.
    pub fn new<F>(script: impl Fn(usize, Req) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Res, BoxError>> + Send + 'static,
    {
        let script = Arc::new(move |call_index, request| script(call_index, request).boxed());
        Self { script, state: Arc::default(), is_ready: false }
    }

    /// The number of calls received.
    pub fn call_count(&self) -> usize {
        self.state.lock().unwrap().call_count
    }

    /// The number of calls that have neither completed nor been dropped.
    pub fn in_flight_count(&self) -> usize {
        self.state.lock().unwrap().in_flight_count
    }

    /// The maximum number of concurrent calls.
    pub fn peak_in_flight(&self) -> usize {
        self.state.lock().unwrap().peak_in_flight
    }

    /// The number of `poll_ready` calls.
    pub fn readiness_poll_count(&self) -> usize {
        self.state.lock().unwrap().readiness_poll_count
    }

    /// Sets the readiness of every clone.
    pub fn set_ready(&self, ready: bool) {
        let wakers =
            std::mem::replace(&mut self.state.lock().unwrap().wakers, (!ready).then(Vec::new));
        for waker in wakers.into_iter().flatten() {
            waker.wake();
        }
    }
}

impl<Req, Res> Clone for Backend<Req, Res> {
    fn clone(&self) -> Self {
        Self { script: self.script.clone(), state: self.state.clone(), is_ready: false }
    }
}

impl<Req, Res> fmt::Debug for Backend<Req, Res> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Backend after {} calls", self.call_count())
    }
}

impl<Req, Res: 'static> Service<Req> for Backend<Req, Res> {
    type Response = Res;
    type Error = BoxError;
    type Future = ResponseFuture<Res>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        let mut state = self.state.lock().unwrap();
        state.readiness_poll_count += 1;
        if let Some(wakers) = &mut state.wakers {
            wakers.push(cx.waker().clone());
            return Poll::Pending;
        }
        self.is_ready = true;
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> ResponseFuture<Res> {
        assert!(std::mem::take(&mut self.is_ready), "called an instance that was not polled ready");
        let mut state = self.state.lock().unwrap();
        let call_index = state.call_count;
        state.call_count += 1;
        state.in_flight_count += 1;
        state.peak_in_flight = state.peak_in_flight.max(state.in_flight_count);
        drop(state);
        let guard = InFlightGuard(self.state.clone());
        let future = (self.script)(call_index, request);
        async move {
            let result = future.await;
            drop(guard);
            result
        }
        .boxed()
    }
}

/// A request that specifies its outcome, and its latency in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum MockAction {
    Succeed(u64),
    Fail(u64),
    /// Fails with [`MockError::NotFound`].
    NotFound(u64),
    Panic,
    Hang,
}

impl MockAction {
    /// Sleeps for the latency, then produces the outcome.
    pub async fn run(self) -> Result<(), BoxError> {
        let (millis, result) = match self {
            Self::Succeed(millis) => (millis, Ok(())),
            Self::Fail(millis) => (millis, Err(MockError::Unavailable.into())),
            Self::NotFound(millis) => (millis, Err(MockError::NotFound.into())),
            // Unlike `panic!`, this prints nothing.
            Self::Panic => std::panic::resume_unwind(Box::new("MockAction::Panic")),
            Self::Hang => std::future::pending().await,
        };
        if millis > 0 {
            tokio::time::sleep(Duration::from_millis(millis)).await;
        }
        result
    }
}

impl Backend<MockAction, ()> {
    /// Runs each request as a [`MockAction`].
    pub fn from_requests() -> Self {
        Self::new(|_, action: MockAction| action.run())
    }
}

impl Backend<(), ()> {
    /// Runs `actions` in order, then repeats the last.
    pub fn from_actions<const N: usize>(actions: [MockAction; N]) -> Self {
        Self::new(move |call_index, ()| actions[call_index.min(N - 1)].run())
    }
}

/// The errors of a [`MockAction`].
#[derive(Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum MockError {
    Unavailable,
    NotFound,
}

impl MockError {
    /// Whether the error is retryable.
    pub fn is_transient(&self) -> bool {
        *self == Self::Unavailable
    }
}

impl fmt::Display for MockError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl std::error::Error for MockError {}
