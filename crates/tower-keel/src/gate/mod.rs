//! Admission control: a gate admits, queues or rejects a call, and then records its outcome.
//!
//! The breaker, the bulkhead and the rate limit are gates. To write another, implement [`Gate`].
//! [`GateLayer`] supplies the service, the future, state for each key, events and a handle.
//!
//! ```
//! # use std::{convert::Infallible, sync::Arc, sync::atomic::{AtomicU32, Ordering::Relaxed}};
//! # use tower::{Layer, ServiceExt, service_fn};
//! use tower_keel::gate::{Decision, Gate, GateLayer, Labels, NoQueue};
//! use tower_keel::{Error, ErrorKind, Refusal, context::CallContext, telemetry::Reporter};
//!
//! static TRIAL_OVER: Refusal = Refusal::new("trial_over", "the free trial is over");
//!
//! struct FreeTrial(AtomicU32);
//!
//! impl Gate for FreeTrial {
//!     type Settings = u32;
//!     type Pass = ();
//!     type Queue = NoQueue;
//!     type Snapshot = u32;
//!
//!     fn new(calls: &Arc<u32>, _: Reporter) -> Self {
//!         Self(AtomicU32::new(**calls))
//!     }
//!
//!     fn update(&self, calls: &Arc<u32>) {
//!         self.0.store(**calls, Relaxed);
//!     }
//!
//!     fn admit(&self, _: &mut CallContext, _: &impl Labels) -> Decision<()> {
//!         match self.0.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)) {
//!             Ok(_) => Decision::Admit(()),
//!             Err(_) => Decision::Refuse(Error::not_started(ErrorKind::Refused(&TRIAL_OVER))),
//!         }
//!     }
//!
//!     fn snapshot(&self, _key: Option<String>) -> u32 {
//!         self.0.load(Relaxed)
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! let trial = GateLayer::<FreeTrial>::from_settings(1)?;
//! let service = trial.layer(service_fn(async |()| Ok::<_, Infallible>(())));
//! service.clone().oneshot(()).await?;
//! assert_eq!(service.oneshot(()).await.unwrap_err().to_string(), "the free trial is over");
//! # Ok(()) }
//! ```

mod handle;
mod layer;
mod permit;
mod service;

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

pub use self::handle::GateHandle;
pub use self::layer::{GateLayer, NoQueue, Queue, Queued, TakeService};
pub(crate) use self::permit::AttemptPermit;
pub use self::permit::{GateRules, Permit};
pub use self::service::Gated;
use crate::context::CallContext;
pub use crate::driver::Ending;
use crate::error::{Error, ErrorKind};
use crate::registry::DEFAULT_MAX_KEYS;
use crate::route::Route;
use crate::settings::SettingsError;
use crate::telemetry::Reporter;
use crate::time::Moment;

/// A gate's admission decision.
#[derive(Debug)]
pub enum Decision<Pass> {
    /// Admit the call now.
    Admit(Pass),
    /// Queue the call until [`Gate::poll_turn`] is ready, by default at the given moment.
    Wait(Pass, Moment),
    /// Reject the call with this error, created by [`Error::not_started`].
    Refuse(Error),
}

impl<Pass> Decision<Pass> {
    #[inline]
    pub(crate) fn map<T>(self, convert: impl FnOnce(Pass) -> T) -> Decision<T> {
        match self {
            Self::Admit(pass) => Decision::Admit(convert(pass)),
            Self::Wait(pass, due) => Decision::Wait(convert(pass), due),
            Self::Refuse(error) => Decision::Refuse(error),
        }
    }

    /// The pass, and when to poll it if the call must wait.
    #[inline]
    pub(crate) fn into_result(self) -> Result<(Pass, Option<Moment>), Error> {
        match self {
            Self::Admit(pass) => Ok((pass, None)),
            Self::Wait(pass, due) => Ok((pass, Some(due))),
            Self::Refuse(error) => Err(error),
        }
    }
}

/// The request labels that the protocol's rules supply to a gate. Each is computed on demand.
pub trait Labels {
    /// The request's route.
    fn route(&self) -> Route<'_>;

    /// The request's tenant, if the user has configured one.
    fn tenant(&self) -> Option<String>;
}

/// The decisions of a gate, and the state behind them. A layer keeps one for each key.
///
/// Each pass that `admit` returns is passed exactly once to `judge` and then once to `release`,
/// also if the call is dropped or panics.
pub trait Gate: Sized {
    /// What the user can set, and change through the handle.
    type Settings: Clone + fmt::Debug;
    /// The gate's per-call state.
    type Pass;
    /// [`Queued`] if any settings make calls wait, and otherwise [`NoQueue`].
    type Queue: Queue;
    /// What the handle shows of the state.
    type Snapshot;

    /// The state of a new key. `reporter` sends events to the layer's listeners, but must not be used
    /// here, since the layer's map is locked.
    fn new(settings: &Arc<Self::Settings>, reporter: Reporter) -> Self;

    /// Applies new settings. Concurrent updates may overlap, and the last call has the newest settings.
    fn update(&self, settings: &Arc<Self::Settings>);

    /// Admits, queues or rejects a call.
    fn admit(&self, call: &mut CallContext, labels: &impl Labels) -> Decision<Self::Pass>;

    /// The state, under the given key.
    fn snapshot(&self, key: Option<String>) -> Self::Snapshot;

    /// Ready when a waiting call is admitted or rejected. It is polled when the call's task is
    /// woken, and at `due`, which is the moment in [`Decision::Wait`] unless the gate moves it.
    fn poll_turn(
        &self,
        _pass: &mut Self::Pass,
        due: &mut Moment,
        _cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        if Moment::now() >= *due { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    /// Called when the inner future returns `Pending`. It may return the moment until which it
    /// would reject another attempt, so that an outer retry layer does not cancel this one.
    fn suspended(&self, _pass: &mut Self::Pass) -> Option<Moment> {
        None
    }

    /// Called when a response head has arrived, and the body has yet to be classified.
    fn answered(&self, _pass: &mut Self::Pass) {}

    /// Records a call's outcome. It may return the moment until which it will reject every call, so
    /// that an outer retry layer can skip its backoff and fail.
    fn judge(&self, _pass: &mut Self::Pass, _ending: Ending) -> Option<Moment> {
        None
    }

    /// Releases the pass. For a long response this can be well after `judge`.
    fn release(&self, _pass: &mut Self::Pass) {}

    /// Whether other calls wait for this one's outcome, so that a stream should be classified by
    /// its head.
    fn is_awaited(&self, _pass: &Self::Pass) -> bool {
        false
    }

    /// Called when a server's response is a stream. Returns whether a stream permit is available.
    fn open_stream(&self, _pass: &mut Self::Pass) -> bool {
        true
    }

    /// The rejection that any call would now get. The layer is then ready without the inner
    /// service.
    fn refuses_all(&self) -> Option<ErrorKind> {
        None
    }

    /// Checks settings before they are used. `can_wait` is false in a layer with [`NoQueue`].
    ///
    /// # Errors
    /// Names a field that is out of range.
    fn validate(_settings: &Self::Settings, _can_wait: bool) -> Result<(), SettingsError> {
        Ok(())
    }

    /// Merges the `new` settings into the current ones, for [`GateLayer::with`].
    fn combine(_current: Self::Settings, new: Self::Settings) -> Self::Settings {
        new
    }

    /// The maximum number of keys with their own state.
    fn max_keys(_settings: &Self::Settings) -> u32 {
        DEFAULT_MAX_KEYS
    }

    /// Lets a new key's state copy from that of the requests with no key. It must not send events.
    fn inherit(&self, _unkeyed: &Self) {}

    /// Whether evicting this state would admit calls that it now rejects or delays. Such a state is
    /// the last to be evicted. It must not send events.
    fn is_holding_back(&self) -> bool {
        false
    }

    /// Called when the state has been evicted.
    fn forget(&self) {}
}

impl<G: Gate> crate::registry::State for G {
    type Settings = G::Settings;

    fn max_keys(settings: &G::Settings) -> u32 {
        G::max_keys(settings)
    }

    fn new(settings: &Arc<G::Settings>, reporter: &Reporter, unkeyed: Option<&Self>) -> Self {
        let gate = G::new(settings, reporter.clone());
        if let Some(unkeyed) = unkeyed {
            gate.inherit(unkeyed);
        }
        gate
    }

    fn update(&self, settings: &Arc<G::Settings>) {
        Gate::update(self, settings);
    }

    fn is_holding_back(&self) -> bool {
        Gate::is_holding_back(self)
    }

    fn forget(&self) {
        Gate::forget(self);
    }
}
