//! The preset for any async call.

mod stages;

use std::sync::Arc;
use std::time::Duration;

use self::stages::{Options, Repeatability, run_call};
use super::{ClientBuilder, ClientHandle};
use crate::error::{BoxError, Error};
use crate::pipeline::{Pipeline, Target};
use crate::route::Route;
use crate::settings::SettingsError;
use crate::time::Moment;
use crate::verdict::Verdict;

/// What a [`ClientBuilder`] holds for [`Keel::call`](super::Keel::call).
pub struct CallRule<E>(pub(super) Arc<dyn Fn(&E) -> bool + Send + Sync>);

impl<E> Clone for CallRule<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<E> ClientBuilder<CallRule<E>> {
    /// Makes the preset, and the state that all of its clones share.
    ///
    /// # Errors
    /// Names a setting that is out of range, contradicts another, or is only for HTTP and gRPC.
    pub fn build(self) -> Result<CallPreset<E>, SettingsError> {
        let (pipeline, handle) =
            ClientHandle::build(None, self.settings, self.telemetry.build_observer())?;
        let default_target = pipeline.find_target(None, &Route::ALL, Moment::now());
        Ok(CallPreset(Arc::new(Shared { pipeline, default_target, rule: self.protocol, handle })))
    }
}

/// Runs futures under a deadline, retries, a breaker and a bulkhead. They need not be `'static`.
///
/// ```
/// # use std::{io, time::Duration};
/// # use tower_keel::Keel;
/// # struct Sdk;
/// # impl Sdk {
/// #     async fn get(&self, _: &str) -> io::Result<u32> { Ok(120) }
/// #     async fn put(&self, _: &str) -> io::Result<u64> { Ok(7) }
/// # }
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower_keel::BoxError> {
/// # let (sdk, key, order) = (Sdk, "rope", "two ropes");
/// let store = Keel::call(|error: &io::Error| error.kind() == io::ErrorKind::ConnectionReset)
///     .deadline(Duration::from_secs(2))
///     .build()?;
/// let price = store.repeatable(|| sdk.get(key)).await?;
/// let id = store.once(sdk.put(order)).await?;
/// # assert_eq!((price, id), (120, 7));
/// # Ok(()) }
/// ```
pub struct CallPreset<E>(Arc<Shared<E>>);

struct Shared<E> {
    pipeline: Arc<Pipeline>,
    /// The state of the calls that name no route.
    default_target: Target,
    rule: CallRule<E>,
    handle: ClientHandle,
}

impl<E> Clone for CallPreset<E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// One call under a [`CallPreset`], with settings of its own. `J` is its classifier, if it has one.
#[must_use = "it does nothing until it is given a call to run"]
pub struct Call<'a, E, J = ()> {
    preset: &'a Shared<E>,
    options: Options<'a>,
    judge: J,
}

impl<E, J> std::fmt::Debug for Call<'_, E, J> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Call").field("options", &self.options).finish_non_exhaustive()
    }
}

opaque_debug!(CallRule<E>, CallPreset<E>);

/// A custom classifier of a call's result: `()` for none, or a closure that receives the default
/// verdict.
pub trait Judge<T, E> {
    /// The verdict to use.
    fn judge(&self, result: Result<&T, &E>, ours: Verdict) -> Verdict;
}

impl<T, E> Judge<T, E> for () {
    fn judge(&self, _: Result<&T, &E>, ours: Verdict) -> Verdict {
        ours
    }
}

impl<T, E, F: Fn(Result<&T, &E>, Verdict) -> Verdict> Judge<T, E> for F {
    fn judge(&self, result: Result<&T, &E>, ours: Verdict) -> Verdict {
        self(result, ours)
    }
}

impl<E: Into<BoxError> + 'static> CallPreset<E> {
    /// Runs an idempotent call. `make` is called for each attempt.
    ///
    /// # Errors
    /// The last attempt's, or a timeout or a rejection. [`Error::into_inner`] gives the call's own.
    pub fn repeatable<T, F>(
        &self,
        make: impl FnMut() -> F,
    ) -> impl Future<Output = Result<T, Error>>
    where
        F: Future<Output = Result<T, E>>,
    {
        self.call().repeatable(make)
    }

    /// The same for a read-only call, which can also be hedged.
    ///
    /// # Errors
    /// As for [`repeatable`](Self::repeatable).
    pub fn read<T, F>(&self, make: impl FnMut() -> F) -> impl Future<Output = Result<T, Error>>
    where
        F: Future<Output = Result<T, E>>,
    {
        self.call().read(make)
    }

    /// Runs a call that must not run twice. If it is rejected, it is dropped without being polled.
    ///
    /// # Errors
    /// As for [`repeatable`](Self::repeatable).
    pub fn once<T>(
        &self,
        call: impl Future<Output = Result<T, E>>,
    ) -> impl Future<Output = Result<T, Error>> {
        self.call().once(call)
    }

    /// Starts a call that has a route, a deadline, attempts or a classifier of its own.
    pub fn call(&self) -> Call<'_, E> {
        Call { preset: &self.0, options: Options::default(), judge: () }
    }

    /// A handle on this preset and its clones.
    pub fn handle(&self) -> ClientHandle {
        self.0.handle.clone()
    }
}

impl<'a, E: Into<BoxError> + 'static, J> Call<'a, E, J> {
    /// Sets the call's route. Each has its own breaker and limit, and its name in telemetry.
    pub fn route(mut self, name: &'a str) -> Self {
        self.options.route = Some(name);
        self
    }

    /// Names the call's tenant. Under an adaptive limit, tenants get equal shares of the time that
    /// permits are held.
    pub fn fair_by(mut self, tenant: &'a str) -> Self {
        self.options.tenant = Some(tenant);
        self
    }

    /// Overrides the timeout of the whole call. A shorter inherited deadline takes precedence.
    pub fn deadline(mut self, time: Duration) -> Self {
        self.options.deadline = Some(time);
        self
    }

    /// Replaces the number of attempts, the first included. Zero counts as one.
    pub fn attempts(mut self, attempts: u32) -> Self {
        self.options.attempts = Some(attempts.max(1));
        self
    }

    /// Sets a classifier for each attempt's result, including an `Ok`. `judge` receives the default
    /// verdict, and returns the one to use. When attempts are exhausted, the last result is
    /// returned unchanged.
    pub fn judge<T, F>(self, judge: F) -> Call<'a, E, F>
    where
        F: Fn(Result<&T, &E>, Verdict) -> Verdict,
    {
        Call { preset: self.preset, options: self.options, judge }
    }

    /// See [`CallPreset::repeatable`].
    ///
    /// # Errors
    /// As for [`CallPreset::repeatable`].
    pub fn repeatable<T, F>(self, make: impl FnMut() -> F) -> impl Future<Output = Result<T, Error>>
    where
        F: Future<Output = Result<T, E>>,
        J: Judge<T, E>,
    {
        self.run(Repeatability::Retry, make)
    }

    /// See [`CallPreset::read`].
    ///
    /// # Errors
    /// As for [`CallPreset::repeatable`].
    pub fn read<T, F>(self, make: impl FnMut() -> F) -> impl Future<Output = Result<T, Error>>
    where
        F: Future<Output = Result<T, E>>,
        J: Judge<T, E>,
    {
        self.run(Repeatability::RetryAndHedge, make)
    }

    /// See [`CallPreset::once`].
    ///
    /// # Errors
    /// As for [`CallPreset::repeatable`].
    pub fn once<T>(
        self,
        call: impl Future<Output = Result<T, E>>,
    ) -> impl Future<Output = Result<T, Error>>
    where
        J: Judge<T, E>,
    {
        let mut call = Some(call);
        self.run(Repeatability::Never, move || {
            call.take().expect("a call that is not repeatable starts once")
        })
    }

    #[inline]
    fn run<T, F>(
        self,
        repeatability: Repeatability,
        make_future: impl FnMut() -> F,
    ) -> impl Future<Output = Result<T, Error>>
    where
        F: Future<Output = Result<T, E>>,
        J: Judge<T, E>,
    {
        let Self { preset, options, judge } = self;
        let classify = move |result: Result<&T, &E>| {
            let verdict = match result {
                Ok(_) => Verdict::Success,
                Err(error) if preset.rule.0(error) => Verdict::TRANSIENT,
                Err(_) => Verdict::CallerFault,
            };
            judge.judge(result, verdict)
        };
        run_call(
            &preset.pipeline,
            &preset.default_target,
            options,
            repeatability,
            make_future,
            classify,
        )
    }
}
