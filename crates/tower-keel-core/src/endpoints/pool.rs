//! Selects endpoints and ejects outliers. It takes the time and the random numbers as arguments.
//!
//! An attempt with an idempotency key is placed by rendezvous hashing (Thaler and Ravishankar), and
//! any other by the power of two choices (Mitzenmacher) on the peak-EWMA cost (Finagle). A slow
//! endpoint is never ejected: it gets calls whenever its peers' queues make them as costly.

use std::fmt::Display;
use std::sync::Arc;

use hashbrown::HashMap;
use rand::{Rng, RngExt};
use twox_hash::XxHash3_64;

use super::health::{Health, PeakEwma, Sample, update_failure_rate};
use super::keys::KeyBindings;
use crate::time::Timestamp;

/// Identifies one address in one set of endpoints, also after it is removed and added again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndpointId {
    #[doc(hidden)]
    pub set_id: u16,
    /// Derived from the address, and unique among the set's members.
    #[doc(hidden)]
    pub address_id: u32,
}

/// The endpoint of a call's previous attempt.
#[derive(Clone, Copy, Debug)]
pub struct PreviousAttempt {
    /// Where the attempt went.
    pub endpoint: EndpointId,
    /// Whether the next attempt is safe only at `endpoint`. Otherwise it prefers another.
    pub is_pinned: bool,
}

/// Identifies one membership. An address that is added again gets a new one, and new statistics.
pub type MemberId = u64;

#[derive(Debug)]
pub struct Pool<N, T> {
    set_id: u16,
    pub members: Vec<Member<N, T>>,
    pub is_store_shared: bool,
    pub key_bindings: KeyBindings,
    next_member_id: MemberId,
}

#[derive(Debug)]
pub struct Member<N, T> {
    pub id: MemberId,
    pub endpoint_id: EndpointId,
    pub address_hash: u64,
    pub name: Arc<N>,
    pub target: T,
    pub in_flight: u32,
    /// Over all routes. It is only reported.
    pub failure_rate: f64,
    /// Counts the faults that are not those of one route.
    health: Health,
    /// The next probe of the route that last ejected, probed or restored the member.
    next_route_probe_at: Timestamp,
}

impl<N, T> Member<N, T> {
    /// Whether the member waits for a probe, on one route or on all.
    pub fn is_awaiting_probe(&self, now: impl Into<Timestamp>) -> bool {
        now.into() < self.next_route_probe_at.max(self.health.get_next_probe_time())
    }
}

/// One route's statistics for each member.
#[derive(Debug, Default)]
pub struct RouteMembers(HashMap<MemberId, RouteMember>);

#[derive(Clone, Copy, Debug)]
struct RouteMember {
    health: Health,
    latency: PeakEwma,
    is_last_sample_failure: bool,
}

impl RouteMember {
    const NEW: Self =
        Self { health: Health::NEW, latency: PeakEwma::NEW, is_last_sample_failure: false };
}

impl RouteMembers {
    fn get(&self, id: MemberId) -> &RouteMember {
        self.0.get(&id).unwrap_or(&RouteMember::NEW)
    }

    fn get_mut(&mut self, id: MemberId) -> &mut RouteMember {
        self.0.entry(id).or_insert(RouteMember::NEW)
    }

    /// Records the latency of an attempt, which is only a lower bound unless `is_success`.
    pub fn record_latency(
        &mut self,
        id: MemberId,
        seconds: f64,
        is_success: bool,
        now: impl Into<Timestamp>,
    ) {
        let latency = &mut self.get_mut(id).latency;
        if is_success {
            latency.record_latency(seconds, now.into());
        } else {
            latency.record_lower_bound(seconds, now.into());
        }
    }
}

/// The calls that an ejection applies to.
#[derive(Clone, Copy)]
enum Scope {
    Route,
    AllRoutes,
}

type Filter<'a, N, T> = dyn Fn(&Member<N, T>) -> bool + 'a;

impl<N: Display + PartialEq, T> Pool<N, T> {
    pub fn new(set_id: u16) -> Self {
        Self {
            set_id,
            members: Vec::new(),
            is_store_shared: false,
            key_bindings: KeyBindings::default(),
            next_member_id: 0,
        }
    }

    /// A member whose name is still in `targets` keeps its statistics.
    pub fn replace_members(&mut self, targets: Vec<(N, T)>) {
        let mut old_members = std::mem::take(&mut self.members);
        for (name, target) in targets {
            if self.members.iter().any(|member| *member.name == name) {
                continue;
            }
            let member = match old_members.iter().position(|member| *member.name == name) {
                Some(index) => Member { target, ..old_members.swap_remove(index) },
                None => self.create_member(name, target, &old_members),
            };
            self.members.push(member);
        }
    }

    pub fn find_member(&mut self, id: MemberId) -> Option<&mut Member<N, T>> {
        self.members.iter_mut().find(|member| member.id == id)
    }

    /// Returns `None` if the attempt is bound to an endpoint that is not in the set.
    pub fn select_member(
        &mut self,
        previous: Option<PreviousAttempt>,
        key_hash: Option<u64>,
        route: &mut RouteMembers,
        now: impl Into<Timestamp>,
        rng: &mut impl Rng,
    ) -> Option<&mut Member<N, T>> {
        let now = now.into();
        let previous = previous.filter(|previous| previous.endpoint.set_id == self.set_id);
        let key_hash = key_hash.filter(|_| !self.is_store_shared);
        if let Some(previous) = previous
            && previous.is_pinned
            && !self.is_store_shared
        {
            return self.members.iter_mut().find(|member| member.endpoint_id == previous.endpoint);
        }
        if let Some(key_hash) = key_hash
            && let Some(address_hash) = self.key_bindings.get_address_hash(key_hash)
        {
            return self.members.iter_mut().find(|member| member.address_hash == address_hash);
        }

        let is_untried = |member: &Member<N, T>| {
            previous.is_none_or(|previous| previous.endpoint != member.endpoint_id)
        };
        let is_available = |member: &Member<N, T>| {
            member.health.is_available(now) && route.get(member.id).health.is_available(now)
        };
        // In order of preference.
        let filters: [&Filter<'_, N, T>; 3] =
            [&|member| is_untried(member) && is_available(member), &is_available, &|_| true];
        let id = match key_hash {
            Some(key_hash) => filters
                .iter()
                .find_map(|is_eligible| self.select_by_rendezvous_hash(key_hash, is_eligible)),
            None => {
                filters.iter().find_map(|is_eligible| self.select_p2c(is_eligible, route, now, rng))
            }
        };
        let member = self.find_member(id?)?;
        member.health.record_start(now);
        let route_health = &mut route.get_mut(member.id).health;
        if route_health.is_ejected() {
            route_health.record_start(now);
            member.next_route_probe_at = route_health.get_next_probe_time();
        }
        Some(member)
    }

    /// Returns whether the member was ejected, for `route` or for all routes.
    pub fn record_sample(
        &mut self,
        id: MemberId,
        sample: Sample,
        route: &mut RouteMembers,
        started_at: impl Into<Timestamp>,
        now: impl Into<Timestamp>,
    ) -> bool {
        let started_at = started_at.into();
        let now = now.into();
        if route.0.len() > 2 * self.members.len() {
            route.0.retain(|&id, _| self.members.iter().any(|member| member.id == id));
        }
        let Some(index) = self.members.iter().position(|member| member.id == id) else {
            return false;
        };
        let member = &mut self.members[index];
        member.failure_rate = update_failure_rate(member.failure_rate, sample);
        if sample == Sample::Unreachable {
            member.health.record_sample(sample, started_at);
            return self.eject_if_outlier(index, Scope::AllRoutes, sample, route, now);
        }

        let route_member = route.get_mut(id);
        let is_failure = sample == Sample::Failure;
        let is_repeated_failure = is_failure && route_member.is_last_sample_failure;
        let was_ejected = route_member.health.is_ejected();
        route_member.is_last_sample_failure = is_failure;
        route_member.health.record_sample(sample, started_at);
        if was_ejected {
            member.next_route_probe_at = route_member.health.get_next_probe_time();
        }
        // A route's consecutive failures count once, so that it cannot eject the member for all.
        if !is_repeated_failure {
            member.health.record_sample(sample, started_at);
        }
        if !is_failure {
            return false;
        }
        if self.eject_if_outlier(index, Scope::Route, sample, route, now) {
            self.members[index].next_route_probe_at = route.get(id).health.get_next_probe_time();
            return true;
        }
        !is_repeated_failure && self.eject_if_outlier(index, Scope::AllRoutes, sample, route, now)
    }

    /// Returns whether the member at `index` was ejected. If every member in service is failing, it
    /// restores the ejected ones instead, since their capacity may be needed.
    fn eject_if_outlier(
        &mut self,
        index: usize,
        scope: Scope,
        sample: Sample,
        route: &mut RouteMembers,
        now: Timestamp,
    ) -> bool {
        let get_health = |member: &Member<N, T>| match scope {
            Scope::Route => route.get(member.id).health,
            Scope::AllRoutes => member.health,
        };
        let health = get_health(&self.members[index]);
        if health.is_ejected() || !health.is_failing() {
            return false;
        }
        let mut in_service = self
            .members
            .iter()
            .filter(|member| !member.health.is_ejected())
            .map(get_health)
            .filter(|health| !health.is_ejected());
        if in_service.clone().any(|peer| health.is_outlier_against(&peer, sample)) {
            let member = &mut self.members[index];
            match scope {
                Scope::Route => route.get_mut(member.id).health.eject_endpoint(now),
                Scope::AllRoutes => member.health.eject_endpoint(now),
            }
            return true;
        }
        if in_service.all(|health| health.is_failing()) {
            for member in &mut self.members {
                match scope {
                    Scope::Route => {
                        route.get_mut(member.id).health.restore_endpoint();
                        member.next_route_probe_at = Timestamp::PAST;
                    }
                    Scope::AllRoutes => member.health.restore_endpoint(),
                }
            }
        }
        false
    }

    fn create_member(&mut self, name: N, target: T, old_members: &[Member<N, T>]) -> Member<N, T> {
        let address_hash = XxHash3_64::oneshot(name.to_string().as_bytes());
        let mut endpoint_id = EndpointId { set_id: self.set_id, address_id: address_hash as u32 };
        while self.members.iter().chain(old_members).any(|other| other.endpoint_id == endpoint_id) {
            endpoint_id.address_id = endpoint_id.address_id.wrapping_add(1);
        }
        let id = self.next_member_id;
        self.next_member_id += 1;
        let name = Arc::new(name);
        Member {
            id,
            endpoint_id,
            address_hash,
            name,
            target,
            in_flight: 0,
            failure_rate: 0.0,
            health: Health::NEW,
            next_route_probe_at: Timestamp::PAST,
        }
    }

    /// Selects the one of two random eligible members that is due a probe, or has the lower cost.
    fn select_p2c(
        &self,
        is_eligible: impl Fn(&Member<N, T>) -> bool,
        route: &RouteMembers,
        now: Timestamp,
        rng: &mut impl Rng,
    ) -> Option<MemberId> {
        let mut pair =
            sample_two_indexes(self.members.len(), rng).map(|index| &self.members[index]);
        // Both are usually eligible, which avoids a scan of a large set.
        if !pair.iter().all(|member| is_eligible(member)) {
            let eligible: Vec<_> =
                self.members.iter().filter(|member| is_eligible(member)).collect();
            if eligible.is_empty() {
                return None;
            }
            pair = sample_two_indexes(eligible.len(), rng).map(|index| eligible[index]);
        }
        let latencies = pair.map(|member| route.get(member.id).latency);
        let min_latency =
            latencies[0].get_undecayed_seconds().min(latencies[1].get_undecayed_seconds());
        let compute_cost = |index: usize| {
            let member = pair[index];
            if member.health.is_ejected() || route.get(member.id).health.is_ejected() {
                return 0.0;
            }
            let load = f64::from(member.in_flight + 1);
            match latencies[index].get_seconds(now) {
                // A member whose calls hang gives no samples, and must not gain from the decay.
                Some(latency) if min_latency > 0.0 && member.in_flight > 0 => {
                    latency.max(min_latency) * load
                }
                Some(latency) if min_latency > 0.0 => latency,
                // Unless both latencies are known, only the loads are compared.
                _ => load,
            }
        };
        Some(pair[usize::from(compute_cost(1) < compute_cost(0))].id)
    }

    /// The result depends only on the key and the eligible addresses, so all processes agree.
    fn select_by_rendezvous_hash(
        &self,
        key_hash: u64,
        is_eligible: impl Fn(&Member<N, T>) -> bool,
    ) -> Option<MemberId> {
        let compute_score = |member: &&Member<N, T>| {
            let input = [key_hash.to_le_bytes(), member.address_hash.to_le_bytes()];
            XxHash3_64::oneshot(input.as_flattened())
        };
        let eligible = self.members.iter().filter(|member| is_eligible(member));
        eligible.max_by_key(compute_score).map(|member| member.id)
    }
}

/// Returns two indexes below `count`, which differ unless `count` is 1.
fn sample_two_indexes(count: usize, rng: &mut impl Rng) -> [usize; 2] {
    let first = rng.random_range(0..count);
    let offset = rng.random_range(1..count.max(2));
    [first, (first + offset) % count]
}
