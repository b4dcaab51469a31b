//! A bearer token that many calls share, and that one of them renews for all.

use std::error::Error as StdError;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use crate::random::ThreadRng;
use crate::time::Moment;
use crate::{BoxError, SettingsError};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use http::{HeaderValue, Uri};
use parking_lot::Mutex;
use rand::RngExt;

use super::destination::origin;

/// A token is renewed when its remaining lifetime is its total lifetime divided by this.
const EARLY_RENEWAL_DIVISOR: u32 = 10;
const FETCH_TIMEOUT: Duration = Duration::from_secs(30);
/// Calls wait through this many consecutive failed fetches. After that they fail during each backoff.
const MAX_AWAITED_FETCHES: u32 = 3;
const INITIAL_BACKOFF: Duration = Duration::from_millis(500);
/// Bounds how long calls keep failing after the issuer recovers.
const MAX_BACKOFF: Duration = Duration::from_secs(10);
/// How long calls wait for a rejected token's replacement before they use the rejected one again.
const MAX_RENEWAL_WAIT: Duration = Duration::from_secs(5);
/// The minimum time between two renewals for a 401, so that not every call causes a fetch.
const MIN_RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
/// The same for a token that other calls use with success. Its 401s are probably about one route.
const MIN_WORKING_RENEWAL_INTERVAL: Duration = Duration::from_secs(60);
/// A token no longer counts as working after this many 401s with no other response between them.
const MAX_CONSECUTIVE_REJECTIONS: u32 = 3;

type Fetch = dyn Fn() -> BoxFuture<'static, Result<(String, Duration), BoxError>> + Send + Sync;
type Failure = Arc<dyn StdError + Send + Sync>;
type Fetching = Shared<BoxFuture<'static, Result<Arc<Token>, Failure>>>;

/// Puts `Authorization: Bearer` on each attempt, with a token that it fetches when it needs one.
///
/// However many calls need a token, there is one fetch, on a task of its own. The token is renewed
/// in the background near the end of its life, and after a 401. A failed fetch is retried with
/// exponential backoff, and an unexpired token stays in use until its replacement arrives.
///
/// An HTTP client must specify [which origin](Self::for_origin) the token is for, unless its preset
/// has endpoints. Requests to any other origin go without it.
#[derive(Clone)]
#[must_use]
pub struct BearerToken {
    fetch: Arc<Fetch>,
    state: Arc<Mutex<State>>,
    pub(super) retries_unauthorized: bool,
    audience: Audience,
}

#[derive(Clone)]
enum Audience {
    Unnamed,
    /// `None` if what the user wrote is not an origin.
    Origin(Option<String>),
    Any,
}

#[derive(Default)]
struct State {
    current: Option<Arc<Token>>,
    fetching: Option<Fetching>,
    /// How the last fetch failed, and when another may start.
    failure: Option<(Failure, Moment)>,
    consecutive_failures: u32,
    /// Whether a 401 has requested a replacement for `current`.
    is_renewal_requested: bool,
    /// When calls stop waiting for that replacement. The first call that waits sets it.
    renewal_deadline: Option<Moment>,
    /// When `current` replaced a rejected token, if it did.
    renewed_at: Option<Moment>,
}

pub(super) struct Token {
    pub(super) header: HeaderValue,
    renew_at: Moment,
    expires_at: Moment,
    is_accepted: AtomicBool,
    consecutive_rejections: AtomicU32,
}

opaque_debug!(BearerToken);

impl BearerToken {
    /// `fetch` gives a token, and how long it is valid for. That may be `Duration::MAX`.
    pub fn new<F>(fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(String, Duration), BoxError>> + Send + 'static,
    {
        let fetch = Arc::new(move || fetch().boxed());
        Self {
            fetch,
            state: Arc::default(),
            retries_unauthorized: false,
            audience: Audience::Unnamed,
        }
    }

    /// Declares that the server authenticates before it acts. A call of any method that gets 401 or
    /// `UNAUTHENTICATED` is then sent once more with a new token, unless it was redirected.
    pub fn retry_unauthorized(self) -> Self {
        Self { retries_unauthorized: true, ..self }
    }

    /// Sends it only to this origin, such as `https://api.example.com`.
    pub fn for_origin(self, origin_text: &str) -> Self {
        let uri = origin_text.trim().parse::<Uri>().ok().filter(|uri| uri.scheme().is_some());
        let key = uri.as_ref().and_then(origin).map(|key| key.to_string());
        Self { audience: Audience::Origin(key), ..self }
    }

    /// Sends it to every origin that the preset calls.
    pub fn for_any_origin(self) -> Self {
        Self { audience: Audience::Any, ..self }
    }

    /// Whether [`for_origin`](Self::for_origin) was called last, even with an invalid origin.
    pub fn has_named_origin(&self) -> bool {
        matches!(self.audience, Audience::Origin(_))
    }

    pub(super) fn get_named_origin(&self) -> Option<&str> {
        match &self.audience {
            Audience::Origin(named) => named.as_deref(),
            Audience::Unnamed | Audience::Any => None,
        }
    }

    /// Checks that the token's audience is set.
    ///
    /// # Errors
    /// If no origin was specified, or the origin is invalid.
    pub fn validate(&self) -> Result<(), SettingsError> {
        let is_named = !matches!(self.audience, Audience::Unnamed | Audience::Origin(None));
        let problem =
            "needs the origin that it is for, as in `.for_origin(\"https://api.example.com\")`";
        SettingsError::require(is_named, "bearer_token", problem)
    }

    pub(super) async fn get(&self, uri: &Uri) -> Result<Option<Arc<Token>>, BoxError> {
        match &self.audience {
            Audience::Any => {}
            Audience::Origin(Some(own)) if origin(uri).is_some_and(|to| to.to_string() == *own) => {
            }
            _ => return Ok(self.validate().map(|()| None)?),
        }
        Ok(Some(self.get_or_fetch_token().await?))
    }

    /// Records whether the server rejected `token`, and returns whether a retry would get another.
    pub(super) fn record_response(&self, token: &Arc<Token>, is_rejected: bool) -> bool {
        if !is_rejected {
            token.is_accepted.store(true, Relaxed);
            token.consecutive_rejections.store(0, Relaxed);
            return false;
        }
        token.consecutive_rejections.fetch_add(1, Relaxed);
        self.state.lock().request_renewal(token, Moment::now())
    }

    async fn get_or_fetch_token(&self) -> Result<Arc<Token>, Failure> {
        let now = Moment::now();
        let (fetching, fallback) = {
            let mut state = self.state.lock();
            // A completed fetch is still here only if its runtime was shut down.
            state.fetching.take_if(|fetching| fetching.peek().is_some());
            let failure = state.failure.clone().filter(|&(_, until)| now < until);
            let unexpired = state.current.clone().filter(|token| now < token.expires_at);
            let needs_fetch = state.is_renewal_requested
                || unexpired.as_ref().is_none_or(|token| now >= token.renew_at);
            if needs_fetch && failure.is_none() && state.fetching.is_none() {
                state.fetching = Some(self.start_fetch());
            }
            let fallback = match (unexpired, failure) {
                (Some(token), None) if state.is_renewal_requested => {
                    let deadline = *state.renewal_deadline.get_or_insert(now + MAX_RENEWAL_WAIT);
                    if now >= deadline {
                        return Ok(token);
                    }
                    Some((token, deadline))
                }
                (Some(token), _) => return Ok(token),
                (None, Some((failure, _))) => return Err(failure),
                (None, None) => None,
            };
            (state.fetching.clone().expect("started above"), fallback)
        };
        if let Some((rejected, deadline)) = fallback {
            if let Ok(Ok(renewed)) = tokio::time::timeout(deadline - now, fetching.clone()).await {
                return Ok(renewed);
            }
            if Moment::now() < rejected.expires_at {
                return Ok(rejected);
            }
        }
        fetching.await
    }

    /// Fetches on a separate task, so that the result is stored even if every caller is cancelled.
    fn start_fetch(&self) -> Fetching {
        let task = tokio::spawn(self.clone().fetch_with_retries());
        task.map(|result| result.unwrap_or_else(|error| Err(Arc::new(error)))).boxed().shared()
    }

    async fn fetch_with_retries(self) -> Result<Arc<Token>, Failure> {
        loop {
            // On a separate task, so that a panic in the user's function is only a failure.
            let joined = tokio::spawn(fetch_token(self.fetch.clone())).await;
            let failure = match joined.unwrap_or_else(|panic| Err(panic.into())) {
                Ok(token) => return Ok(self.state.lock().store_token(token, Moment::now())),
                Err(error) => Failure::from(error),
            };
            let backoff = {
                let mut state = self.state.lock();
                state.consecutive_failures = state.consecutive_failures.saturating_add(1);
                let backoff = compute_backoff(state.consecutive_failures);
                if state.consecutive_failures >= MAX_AWAITED_FETCHES {
                    state.fetching = None;
                    state.failure = Some((failure.clone(), Moment::now() + backoff));
                    return Err(failure);
                }
                backoff
            };
            tokio::time::sleep(backoff).await;
        }
    }
}

impl State {
    fn store_token(&mut self, token: Token, now: Moment) -> Arc<Token> {
        let token = Arc::new(token);
        let renewed_at = self.is_renewal_requested.then_some(now);
        *self = Self { current: Some(token.clone()), renewed_at, ..Self::default() };
        token
    }

    /// Returns whether `rejected` has been replaced, or the next call will wait for its replacement.
    fn request_renewal(&mut self, rejected: &Arc<Token>, now: Moment) -> bool {
        if !self.current.as_ref().is_some_and(|current| Arc::ptr_eq(current, rejected)) {
            return true;
        }
        let min_interval =
            if rejected.is_working() { MIN_WORKING_RENEWAL_INTERVAL } else { MIN_RENEWAL_INTERVAL };
        if self.renewed_at.is_none_or(|renewed_at| now >= renewed_at + min_interval) {
            self.is_renewal_requested = true;
        }
        self.is_renewal_requested && self.renewal_deadline.is_none_or(|deadline| now < deadline)
    }
}

impl Token {
    fn is_working(&self) -> bool {
        self.is_accepted.load(Relaxed)
            && self.consecutive_rejections.load(Relaxed) < MAX_CONSECUTIVE_REJECTIONS
    }
}

async fn fetch_token(fetch: Arc<Fetch>) -> Result<Token, BoxError> {
    let now = Moment::now();
    let (token, lifetime) = tokio::time::timeout(FETCH_TIMEOUT, fetch()).await??;
    let mut header = HeaderValue::try_from(format!("Bearer {}", token.trim()))?;
    header.set_sensitive(true);
    Ok(Token {
        header,
        renew_at: now + (lifetime - lifetime / EARLY_RENEWAL_DIVISOR),
        expires_at: now + lifetime,
        is_accepted: AtomicBool::new(false),
        consecutive_rejections: AtomicU32::new(0),
    })
}

/// Exponential backoff with equal jitter, so that processes do not reach the issuer together.
fn compute_backoff(consecutive_failures: u32) -> Duration {
    let factor = 2u32.saturating_pow(consecutive_failures - 1);
    let backoff = INITIAL_BACKOFF.saturating_mul(factor).min(MAX_BACKOFF);
    backoff.mul_f64(ThreadRng.random_range(0.5..=1.0))
}
