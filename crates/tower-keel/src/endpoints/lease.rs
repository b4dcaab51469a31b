//! One attempt's use of an endpoint.

use std::sync::Arc;

use parking_lot::Mutex;
use tower_keel_core::endpoints::health::{EWMA_SAMPLE_COUNT, Sample};
use tower_keel_core::endpoints::keys::{KeyOutcome, hash_key};
use tower_keel_core::endpoints::pool::{EndpointId, MemberId, PreviousAttempt, RouteMembers};

use super::{Endpoints, Shared};
use crate::context::{Deadline, Link};
use crate::error::{Error, ErrorKind, Refusal};
use crate::gate::Ending;
use crate::random::ThreadRng;
use crate::route::Route;
use crate::telemetry::Event;
use crate::time::Moment;
use crate::verdict::Verdict;

static ENDPOINT_GONE: Refusal =
    Refusal::new("endpoint_gone", "the endpoint where the request may have run has been removed");

/// Lower latencies are mostly timer and scheduler noise.
const MIN_LATENCY_SECONDS: f64 = 0.005;
/// An attempt that is cancelled after this multiple of the baseline latency is a failure.
const CANCELLED_LATENCY_FACTOR: f64 = 8.0;
/// The same multiple for an attempt whose deadline has passed.
const EXPIRED_LATENCY_FACTOR: f64 = 2.0;

#[derive(Debug, Default)]
pub(super) struct RouteStatistics {
    /// A moving geometric mean over all endpoints.
    baseline_latency_seconds: Option<f64>,
    members: RouteMembers,
}

/// One attempt's use of an endpoint. End it with [`complete`](Self::complete), or give it to a
/// [`BalancerFuture`](super::BalancerFuture).
///
/// A lease that is dropped instead counts as a cancelled attempt that may have run.
pub struct Lease<T> {
    shared: Arc<Shared<T>>,
    member_id: MemberId,
    endpoint_id: EndpointId,
    route: Arc<Mutex<RouteStatistics>>,
    key_hash: Option<u64>,
    /// Whether the key was already bound when the lease was acquired.
    is_repeat: bool,
    started_at: Moment,
    deadline: Moment,
    ending: Ending,
    is_unsent: bool,
}

opaque_debug!(Lease<T>);

impl<T: Clone> Endpoints<T> {
    /// Selects an endpoint for an attempt that starts at `now`, and binds the idempotency `key` to it.
    ///
    /// # Errors
    /// `endpoint_gone`, if the request may have run at an endpoint that has since been removed.
    pub fn acquire_lease(
        &self,
        now: Moment,
        deadline: Deadline,
        route: &Route<'_>,
        key: Option<&[u8]>,
        previous: Option<PreviousAttempt>,
    ) -> Result<(T, Lease<T>), Error> {
        let key_hash = key.map(hash_key);
        let route = self.shared.routes.get(route, now, |_| Mutex::default());
        let mut pool = self.shared.pool.lock();
        let selected =
            pool.select_member(previous, key_hash, &mut route.lock().members, now, &mut ThreadRng);
        let Some(member) = selected else {
            return Err(Error::not_started(ErrorKind::Refused(&ENDPOINT_GONE)).after_sending());
        };
        let target = member.target.clone();
        let address_hash = member.address_hash;
        member.in_flight += 1;
        let mut lease = Lease {
            shared: self.shared.clone(),
            member_id: member.id,
            endpoint_id: member.endpoint_id,
            route,
            key_hash,
            is_repeat: false,
            started_at: now,
            deadline: deadline.moment(),
            ending: Ending::Abandoned,
            is_unsent: false,
        };
        if let Some(key_hash) = key_hash {
            pool.key_bindings.bind_key(key_hash, address_hash);
            lease.is_repeat = pool.key_bindings.has_other_attempt(key_hash);
        }
        Ok((target, lease))
    }

    /// Calls [`acquire_lease`](Self::acquire_lease) for the attempt that `link` has joined.
    ///
    /// # Errors
    /// Those of `acquire_lease`.
    pub fn lease(
        &self,
        link: &mut Link,
        route: &Route<'_>,
        key: Option<&[u8]>,
    ) -> Result<(T, Lease<T>), Error> {
        let context = &mut link.context;
        let previous = context.take_previous_endpoint().map(|earlier| PreviousAttempt {
            endpoint: earlier.endpoint,
            is_pinned: earlier.must_stay,
        });
        self.acquire_lease(context.began(), context.deadline(), route, key, previous)
    }
}

impl<T> Endpoints<T> {
    /// Whether an attempt with this idempotency key is in flight or may have run. A call with the key
    /// must not then be reported as unsent, even if it was rejected before it acquired a lease.
    pub fn is_key_bound(&self, key: &[u8]) -> bool {
        self.shared.pool.lock().key_bindings.get_address_hash(hash_key(key)).is_some()
    }
}

impl<T> Lease<T> {
    /// The selected endpoint, for the next attempt's [`PreviousAttempt`].
    pub fn endpoint_id(&self) -> EndpointId {
        self.endpoint_id
    }

    /// Whether another attempt with the same idempotency key is in flight or may have run.
    pub fn has_other_attempt(&self) -> bool {
        let Some(key_hash) = self.key_hash else { return false };
        self.shared.pool.lock().key_bindings.has_other_attempt(key_hash)
    }

    /// Records how the attempt ended. `is_unsent` needs proof, since it lets the attempt's key move
    /// to another endpoint.
    pub fn complete(mut self, ending: Ending, is_unsent: bool) {
        self.ending = ending;
        self.is_unsent = is_unsent;
    }

    fn get_key_outcome(&self) -> KeyOutcome {
        if self.is_unsent {
            KeyOutcome::Unsent
        } else if self.ending == Ending::Answered(Verdict::Success) {
            KeyOutcome::Succeeded
        } else {
            KeyOutcome::MayHaveRun
        }
    }

    /// Returns `None` if the attempt shows nothing of its endpoint. It updates the latencies.
    fn take_sample(&self, route: &mut RouteStatistics, now: Moment) -> Option<Sample> {
        let latency = (now - self.started_at).as_secs_f64().max(MIN_LATENCY_SECONDS);
        let baseline = route.baseline_latency_seconds.unwrap_or(latency);
        let latency_ratio = latency / baseline;
        let max_latency_ratio =
            if now >= self.deadline { EXPIRED_LATENCY_FACTOR } else { CANCELLED_LATENCY_FACTOR };
        if !self.is_unsent {
            let is_success = self.ending == Ending::Answered(Verdict::Success);
            route.members.record_latency(self.member_id, latency, is_success, now);
        }
        match self.ending {
            Ending::Answered(Verdict::Success) => {
                let adjustment = latency_ratio.powf(EWMA_SAMPLE_COUNT.recip());
                route.baseline_latency_seconds = Some(baseline * adjustment);
                Some(Sample::Success)
            }
            Ending::Answered(Verdict::Running(_)) => None,
            // No peer receives a bound key's repeats, so their client errors are not comparable.
            Ending::Answered(Verdict::CallerFault) if self.is_repeat => None,
            // A 404 is also this endpoint's failure if its peers return none.
            Ending::Answered(_) | Ending::TimedOut => Some(Sample::Failure),
            Ending::Abandoned if latency_ratio >= max_latency_ratio => Some(Sample::Failure),
            Ending::Unreachable => Some(Sample::Unreachable),
            _ => None,
        }
    }
}

impl<T> Drop for Lease<T> {
    fn drop(&mut self) {
        let mut pool = self.shared.pool.lock();
        let mut route = self.route.lock();
        let now = Moment::now();
        if let Some(key_hash) = self.key_hash {
            pool.key_bindings.release_key(key_hash, self.get_key_outcome());
        }
        let Some(member) = pool.find_member(self.member_id) else { return };
        member.in_flight -= 1;
        let name = member.name.clone();
        let Some(sample) = self.take_sample(&mut route, now) else { return };
        let is_ejected =
            pool.record_sample(self.member_id, sample, &mut route.members, self.started_at, now);
        // A listener may read the set.
        drop(route);
        drop(pool);
        if is_ejected {
            self.shared.listeners.emit_for(Some(&name), || Event::EndpointPutOut);
        }
    }
}
