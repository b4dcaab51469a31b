//! Slows the calls that a backend says are over their quota.

mod quota;

use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;

use self::quota::{Claim, Quota};
use crate::context::CallContext;
use crate::error::Error;
use crate::gate::{Decision, Ending, Gate, GateLayer, Gated, Labels, Queued};
use crate::registry::DEFAULT_MAX_KEYS;
use crate::route::RouteTable;
use crate::rules::Plain;
use crate::telemetry::Reporter;
use crate::time::{AtomicMoment, Moment};
use crate::verdict::Verdict;

/// A quota that has throttled nothing for this long is forgotten.
const REMEMBERED_FOR: Duration = Duration::from_secs(120);
/// The least time between two searches for such quotas.
const SWEEP_GAP: Duration = Duration::from_secs(1);

/// Paces the calls of one route and tenant when their verdicts say [throttled](Verdict::Throttled),
/// for as long as slowing down helps. Put it inside a retry layer, as the client presets do.
///
/// Its one setting is whether it is on. A call waits for at most half of its time, and is otherwise
/// refused as rate limited.
///
/// ```
/// # use std::convert::Infallible;
/// # use tower::{Layer, ServiceExt, service_fn};
/// # use tower_keel::pacing::PacingLayer;
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
/// let pacing = PacingLayer::from_settings(true)?;
/// pacing.layer(service_fn(async |()| Ok::<_, Infallible>(()))).oneshot(()).await?;
/// assert_eq!(pacing.handle().snapshot()[0].slowed, 0);
/// # Ok(()) }
/// ```
pub type PacingLayer<P = Plain> = GateLayer<Pacer, P>;

/// The service of a [`PacingLayer`].
pub type Pacing<S, P> = Gated<S, Pacer, P>;

/// The [`Gate`] of a [`PacingLayer`].
#[derive(Debug)]
pub struct Pacer {
    is_on: AtomicBool,
    throttle_window: ThrottleWindow,
    /// The name of each route.
    routes: RouteTable<String>,
    quotas: Quotas,
}

/// The time after a throttled response during which calls are matched with their quotas.
#[derive(Debug)]
pub(crate) struct ThrottleWindow(AtomicMoment);

/// The quotas that have recently throttled a call.
#[derive(Debug)]
pub(crate) struct Quotas {
    table: Mutex<QuotaTable>,
    /// Keyed, so that a hash reveals nothing of its owner.
    hasher: RandomState,
}

#[derive(Debug)]
struct QuotaTable {
    by_owner: HashMap<u64, Arc<Mutex<Quota>>>,
    next_sweep_at: Moment,
}

/// A call that was made soon after a throttled response.
#[derive(Debug)]
pub struct PacingPermit {
    owner: u64,
    claim: Option<Claim>,
}

/// How many pairs of a route and a tenant a [`Pacer`] is holding back.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct PacingSnapshot {
    /// Those whose calls are paced.
    pub slowed: usize,
    /// Those whose calls are held for a wait that the server asked for.
    pub held: usize,
}

impl Gate for Pacer {
    type Settings = bool;
    type Pass = Option<Box<PacingPermit>>;
    type Queue = Queued;
    type Snapshot = PacingSnapshot;

    fn new(is_on: &Arc<bool>, _: Reporter) -> Self {
        Self {
            is_on: AtomicBool::new(**is_on),
            throttle_window: ThrottleWindow::new(),
            routes: RouteTable::new(),
            quotas: Quotas::new(),
        }
    }

    fn update(&self, is_on: &Arc<bool>) {
        self.is_on.store(**is_on, Relaxed);
    }

    #[inline]
    fn admit(&self, call: &mut CallContext, labels: &impl Labels) -> Decision<Self::Pass> {
        if !self.throttle_window.contains(call.began()) || !self.is_on.load(Relaxed) {
            return Decision::Admit(None);
        }
        let route = self.routes.get(&labels.route(), call.began(), |name| name);
        self.quotas.admit((route, labels.tenant()), call).map(Some)
    }

    fn poll_turn(
        &self,
        pass: &mut Self::Pass,
        due: &mut Moment,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        pass.as_mut().map_or(Poll::Ready(Ok(())), |permit| permit.poll_turn(due, cx))
    }

    #[inline]
    fn judge(&self, pass: &mut Self::Pass, ending: Ending) -> Option<Moment> {
        let permit = pass.take();
        if let Ending::Answered(verdict) = ending {
            self.quotas.record_verdict(permit, verdict, &self.throttle_window);
        }
        None
    }

    fn snapshot(&self, _: Option<String>) -> PacingSnapshot {
        self.quotas.take_snapshot()
    }
}

impl ThrottleWindow {
    pub(crate) fn new() -> Self {
        Self(AtomicMoment::new(Moment::PAST))
    }

    #[inline]
    pub(crate) fn contains(&self, now: Moment) -> bool {
        now < self.0.get()
    }
}

impl PacingPermit {
    /// Ready when the call may be sent, or is rejected. Poll it again at `due`.
    pub(crate) fn poll_turn(
        &mut self,
        due: &mut Moment,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        self.claim.as_mut().map_or(Poll::Ready(Ok(())), |claim| claim.poll(due, Moment::now(), cx))
    }
}

impl Quotas {
    pub(crate) fn new() -> Self {
        let table = QuotaTable { by_owner: HashMap::new(), next_sweep_at: Moment::PAST };
        Self { table: Mutex::new(table), hasher: RandomState::new() }
    }

    /// Decides on a call that uses the quota of `owner`.
    #[cold]
    pub(crate) fn admit(
        &self,
        owner: impl Hash,
        call: &mut CallContext,
    ) -> Decision<Box<PacingPermit>> {
        let owner = self.hasher.hash_one(owner);
        let quota = self.table.lock().by_owner.get(&owner).cloned();
        let mut permit =
            Box::new(PacingPermit { owner, claim: quota.map(|quota| Claim::new(quota, call)) });
        let mut due = call.began();
        match permit.poll_turn(&mut due, &mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(())) => Decision::Admit(permit),
            Poll::Ready(Err(rejection)) => Decision::Refuse(rejection),
            Poll::Pending => Decision::Wait(permit, due),
        }
    }

    /// Records a response. A throttled one opens `window`, and starts to track the permit's quota.
    #[inline]
    pub(crate) fn record_verdict(
        &self,
        permit: Option<Box<PacingPermit>>,
        verdict: Verdict,
        window: &ThrottleWindow,
    ) {
        let owner = permit.as_ref().map(|permit| permit.owner);
        if let Some(claim) = permit.and_then(|permit| permit.claim) {
            claim.judge(verdict, Moment::now());
        }
        if matches!(verdict, Verdict::Throttled(_)) {
            self.track_quota(owner, window);
        }
    }

    #[cold]
    fn track_quota(&self, owner: Option<u64>, window: &ThrottleWindow) {
        let now = Moment::now();
        window.0.set(now + REMEMBERED_FOR);
        let mut table = self.table.lock();
        if now >= table.next_sweep_at {
            table.next_sweep_at = now + SWEEP_GAP;
            table.by_owner.retain(|_, quota| now < quota.lock().last_throttled + REMEMBERED_FOR);
        }
        if let Some(owner) = owner.filter(|_| table.by_owner.len() < DEFAULT_MAX_KEYS as usize) {
            table.by_owner.entry(owner).or_insert_with(|| Arc::new(Mutex::new(Quota::new(now))));
        }
    }

    pub(crate) fn take_snapshot(&self) -> PacingSnapshot {
        let now = Moment::now();
        let mut snapshot = PacingSnapshot { slowed: 0, held: 0 };
        for quota in self.table.lock().by_owner.values() {
            let quota = quota.lock();
            snapshot.slowed += usize::from(quota.pace.is_slowed());
            snapshot.held += usize::from(quota.hold.is_on(now));
        }
        snapshot
    }
}
