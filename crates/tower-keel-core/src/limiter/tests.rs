use super::*;
use crate::priority::PriorityLevel;

/// One route whose waiters are names, with a deadline at 10 s.
struct Fixture {
    group: LimiterGroup<&'static str>,
    route: RouteState,
    permits: Vec<Permit>,
}

impl Fixture {
    /// Tenant 0 holds two permits under a limit of two, and the latency is 1 s at time 1.
    fn new(settings: LimiterSettings) -> Self {
        let group = LimiterGroup::new(LimiterSettings::default(), 0.0);
        let mut fixture = Self { group, route: RouteState::default(), permits: Vec::new() };
        for _ in 0..3 {
            fixture.acquire_permit(0.0);
        }
        fixture.release_permit(0.0, AttemptResult::Failure);
        fixture.release_permit(1.0, AttemptResult::Success);
        fixture.release_permit(1.0, AttemptResult::Success);
        fixture.acquire_permit(1.0);
        fixture.acquire_permit(1.0);
        assert_eq!(fixture.group.take_snapshot(&fixture.route, 1.0).limit, Some(2));
        fixture.group.set_settings(settings);
        fixture
    }

    fn admit_call(
        &mut self,
        now: f64,
        name: &'static str,
        priority: PriorityLevel,
        tenant: u64,
    ) -> Admission {
        let call = CallParameters { deadline: 10.0, priority, tenant };
        self.group.admit_call(&self.route, now, call, || name)
    }

    fn acquire_permit(&mut self, now: f64) {
        match self.admit_call(now, "", PriorityLevel::Normal, 0) {
            Admission::Admitted(permit) => self.permits.push(permit),
            admission => panic!("expected a permit, got {admission:?}"),
        }
    }

    fn enqueue_call(&mut self, name: &'static str, priority: PriorityLevel, tenant: u64) -> Ticket {
        match self.admit_call(1.0, name, priority, tenant) {
            Admission::Queued(ticket) => ticket,
            admission => panic!("expected a ticket, got {admission:?}"),
        }
    }

    fn release_permit(&mut self, now: f64, result: AttemptResult) {
        self.group.release_permit(&self.route, now, self.permits.pop().unwrap(), result);
    }

    /// Frees one permit, and returns the waiter that gets it.
    fn admit_next_waiter(&mut self) -> &'static str {
        self.release_permit(2.0, AttemptResult::Ignored);
        let (name, permit) = self.group.pop_waiter(0, 2.0).unwrap();
        self.permits.push(permit);
        name
    }
}

#[test]
fn fifo_until_loss_then_lifo() {
    let mut fixture = Fixture::new(LimiterSettings::default());
    let tickets =
        ["a", "b", "c", "d"].map(|name| fixture.enqueue_call(name, PriorityLevel::Normal, 0));
    assert_eq!(fixture.admit_next_waiter(), "a");
    assert_eq!(fixture.group.cancel_ticket(&fixture.route, 2.0, &tickets[1]), Some("b"));
    assert_eq!(fixture.admit_next_waiter(), "d");
}

#[test]
fn priority_then_fewest_permits() {
    let mut fixture = Fixture::new(LimiterSettings::default());
    fixture.enqueue_call("sheddable", PriorityLevel::Sheddable, 2);
    fixture.enqueue_call("busy tenant", PriorityLevel::Normal, 0);
    fixture.enqueue_call("quiet tenant", PriorityLevel::Normal, 1);
    fixture.enqueue_call("critical", PriorityLevel::Critical, 0);
    for expected in ["critical", "quiet tenant", "busy tenant", "sheddable"] {
        assert_eq!(fixture.admit_next_waiter(), expected);
    }
}

#[test]
fn expiry_one_latency_before_deadline() {
    for (target_latency, expected) in [(f64::INFINITY, 9.0), (4.0, 4.0)] {
        let mut fixture = Fixture::new(LimiterSettings { target_latency, ..Default::default() });
        let mut ticket = fixture.enqueue_call("a", PriorityLevel::Normal, 0);
        assert_eq!(ticket.expiry, expected);
        let Fixture { group, route, .. } = &mut fixture;
        assert_eq!(group.expire_ticket(route, expected - 0.1, &mut ticket), None);
        assert_eq!(group.expire_ticket(route, expected, &mut ticket), Some("a"));
    }
}

#[test]
fn full_queue_rejects() {
    let mut fixture = Fixture::new(LimiterSettings { max_queue_len: 1, ..Default::default() });
    fixture.enqueue_call("a", PriorityLevel::Normal, 0);
    assert!(matches!(fixture.admit_call(1.0, "b", PriorityLevel::Normal, 0), Admission::Rejected));
}

#[test]
fn observe_only_admits_and_reports() {
    let mut fixture = Fixture::new(LimiterSettings { observe_only: true, ..Default::default() });
    for _ in 0..100 {
        fixture.acquire_permit(1.0);
    }
    assert!(!fixture.permits[0].would_be_rejected);
    assert!(fixture.permits[101].would_be_rejected);
}

#[test]
fn probe_success_removes_failure_limit() {
    let mut fixture = Fixture::new(LimiterSettings::default());
    fixture.enqueue_call("a", PriorityLevel::Normal, 0);
    fixture.acquire_permit(5.5);
    assert!(matches!(fixture.admit_call(5.6, "b", PriorityLevel::Normal, 0), Admission::Queued(_)));
    fixture.release_permit(6.5, AttemptResult::Success);
    assert_eq!(fixture.group.take_snapshot(&fixture.route, 6.5).limit, None);
    assert_eq!(fixture.group.pop_waiter(0, 6.5).unwrap().0, "a");
}
