//! Send-status reports, trusted middleware and custom gates.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use keel_tests::messages::{get, scripted_backend};
use keel_tests::{Backend, Events, MockAction, call, measure_duration, ms};
use tower::util::MapRequestLayer;
use tower::{Layer, ServiceExt, service_fn};
use tower_keel::context::CallContext;
use tower_keel::gate::{Decision, Ending, Gate, GateLayer, Queued};
use tower_keel::http::{Http, Server};
use tower_keel::telemetry::{Event, Reporter};
use tower_keel::{
    BulkheadLayer, Error, ErrorKind, FallbackLayer, Limit, RateLimitLayer, RateLimitSettings,
    Refusal, RespondLayer, RetryLayer, RetrySettings, TimeoutLayer, Verdict, vouch,
};

/// A rate limiter whose next permit is 1 s away, with no deadline in scope.
async fn busy_backend() -> impl tower::Service<MockAction, Response = (), Error = Error> + Clone {
    let settings = RateLimitSettings::default().calls(1).max_wait(ms(5000));
    let limited = RateLimitLayer::from_settings(settings).unwrap().layer(Backend::from_requests());
    call(&limited, MockAction::Succeed(0)).await.unwrap();
    limited
}

#[tokio::test(start_paused = true)]
async fn not_sent_requires_trusted_middleware() {
    let sign = || MapRequestLayer::new(|action: MockAction| action);
    let never_ready = Backend::from_requests();
    never_ready.set_ready(false);
    let limit = || TimeoutLayer::call(ms(10));

    let untrusted = (RetryLayer::call().only_unsent(), sign(), limit()).layer(never_ready.clone());
    let error = untrusted.oneshot(MockAction::Hang).await.unwrap_err();
    assert_eq!((error.attempts(), error.may_have_run()), (1, true));
    let trusted = (RetryLayer::call().only_unsent(), vouch(sign()), limit()).layer(never_ready);
    let error = trusted.oneshot(MockAction::Hang).await.unwrap_err();
    assert_eq!((error.attempts(), error.may_have_run()), (3, false));
}

#[tokio::test(start_paused = true)]
async fn middleware_trust_excludes_inner_handler() {
    let handler =
        service_fn(|action| BulkheadLayer::call(0).layer(Backend::from_requests()).oneshot(action));
    let stack =
        (TimeoutLayer::call(ms(10)), vouch(MapRequestLayer::new(|action: MockAction| action)));
    assert!(stack.layer(handler).oneshot(MockAction::Hang).await.unwrap_err().may_have_run());
}

#[tokio::test(start_paused = true)]
async fn timeout_reads_report_without_polling() {
    let slow_permit =
        || GateLayer::<MockGate>::from_settings(RateLimitedService::default().after(1000)).unwrap();
    let limit = || TimeoutLayer::call(ms(100));
    let sign = || MapRequestLayer::new(|action: MockAction| action);
    let errors = [
        (limit(), slow_permit()).layer(Backend::from_requests()).oneshot(MockAction::Hang).await,
        (limit(), vouch(sign()), slow_permit())
            .layer(Backend::from_requests())
            .oneshot(MockAction::Hang)
            .await,
        (limit(), sign(), slow_permit())
            .layer(Backend::from_requests())
            .oneshot(MockAction::Hang)
            .await,
    ];
    assert_eq!(errors.map(|result| result.unwrap_err().may_have_run()), [false, false, true]);

    let polls = Arc::new(Mutex::new(0));
    let counted = service_fn(|()| {
        std::future::poll_fn(|_| {
            *polls.lock().unwrap() += 1;
            std::task::Poll::<Result<(), Infallible>>::Pending
        })
    });
    limit().layer(counted).oneshot(()).await.unwrap_err();
    assert_eq!(*polls.lock().unwrap(), 2, "expected one initial poll and one at timer expiry");
}

#[tokio::test(start_paused = true)]
async fn nested_stack_report_ignored() {
    let other = busy_backend().await;
    let handler = service_fn(move |action| tower_keel::Deadline::NEVER.scope(call(&other, action)));
    let error =
        TimeoutLayer::call(ms(100)).layer(handler).oneshot(MockAction::Hang).await.unwrap_err();
    assert!(error.may_have_run());
}

#[tokio::test(start_paused = true)]
async fn pending_retry_not_reported_unsent() {
    let retry = RetryLayer::call().repeatable(|(): &()| true);
    let retry = retry.with(RetrySettings::default().fixed_wait(ms(1))).unwrap();
    let events = Events::default();
    let rate_limited =
        GateLayer::<MockGate>::from_settings(RateLimitedService::default().after(60)).unwrap();
    let stack =
        (TimeoutLayer::call(ms(100)).whole_call(), retry.listen(events.listener()), rate_limited);
    let error =
        stack.layer(Backend::from_actions([MockAction::Fail(0)])).oneshot(()).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.attempts(), error.may_have_run()),
        (ErrorKind::Timeout(Limit::Deadline), 2, true)
    );
    assert_eq!(events.count(|event| matches!(event, Event::Attempted { .. })), 2);
}

static CLOSED: Refusal = Refusal::new("closed", "the turnstile is closed").throttle();

/// Delays or rejects each call, and logs the outcomes that it receives.
struct MockGate(Mutex<Arc<RateLimitedService>>, Mutex<Vec<String>>);

#[derive(Clone, Debug, Default)]
struct RateLimitedService {
    /// The delay in milliseconds. `None` rejects the call.
    wait: Option<u64>,
}

impl RateLimitedService {
    fn after(self, millis: u64) -> Self {
        Self { wait: Some(millis) }
    }
}

impl Gate for MockGate {
    type Settings = RateLimitedService;
    type Pass = ();
    type Queue = Queued;
    type Snapshot = Vec<String>;

    fn new(rate_limited: &Arc<RateLimitedService>, _: Reporter) -> Self {
        Self(Mutex::new(rate_limited.clone()), Mutex::default())
    }

    fn update(&self, rate_limited: &Arc<RateLimitedService>) {
        *self.0.lock().unwrap() = rate_limited.clone();
    }

    fn admit(&self, call: &mut CallContext, _: &impl tower_keel::gate::Labels) -> Decision<()> {
        match self.0.lock().unwrap().wait {
            Some(wait) => Decision::Wait((), call.began() + ms(wait)),
            None => Decision::Refuse(Error::not_started(ErrorKind::Refused(&CLOSED))),
        }
    }

    fn judge(&self, (): &mut (), expected_outcome: Ending) -> Option<tower_keel::time::Moment> {
        self.1.lock().unwrap().push(match expected_outcome {
            Ending::Answered(verdict) => verdict.as_str().into(),
            expected_outcome => format!("{expected_outcome:?}"),
        });
        None
    }

    fn release(&self, (): &mut ()) {
        self.1.lock().unwrap().push("released".into());
    }

    fn snapshot(&self, _: Option<String>) -> Vec<String> {
        self.1.lock().unwrap().clone()
    }
}

#[tokio::test(start_paused = true)]
async fn gate_notified_exactly_once() {
    for (action, caller_timeout, expected_outcome) in [
        (MockAction::Succeed(0), 100, Verdict::Success.as_str()),
        (MockAction::Fail(0), 100, "transient"),
        (MockAction::Hang, 100, "TimedOut"),
        (MockAction::Hang, 20, "Abandoned"),
        (MockAction::Panic, 100, "Abandoned"),
        (MockAction::Hang, 5, "Excused"),
    ] {
        let gate =
            GateLayer::<MockGate>::from_settings(RateLimitedService::default().after(10)).unwrap();
        let service = (&gate, TimeoutLayer::call(ms(50))).layer(Backend::from_requests());
        let _ =
            tokio::spawn(tokio::time::timeout(ms(caller_timeout), service.oneshot(action))).await;
        assert_eq!(gate.handle().snapshot(), [[expected_outcome, "released"]], "{action:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn custom_gate_rules_and_server_rejection() {
    let gate =
        GateLayer::<MockGate>::from_settings(RateLimitedService::default().after(10)).unwrap();
    let client = gate.clone().rules(Http::default()).layer(scripted_backend(["404"]).0);
    assert_eq!(measure_duration(client.oneshot(get())).await.1, ms(10));
    assert_eq!(gate.handle().snapshot(), [["caller_fault", "released"]]);

    let events = Events::default();
    gate.handle().update(RateLimitedService::default()).unwrap();
    let gate = gate.rules(Server::default()).listen(events.listener());
    let response =
        (RespondLayer::new(), gate).layer(scripted_backend(["200"]).0).oneshot(get()).await;
    assert_eq!(response.as_ref().unwrap().status(), 429);
    assert!(keel_tests::messages::text(response.unwrap()).await.contains(r#""code":"closed""#));
    let is_custom_rejection =
        |event| matches!(event, Event::Refused { kind, .. } if kind.as_str() == "closed");
    assert_eq!(events.count(is_custom_rejection), 1);
}

#[tokio::test(start_paused = true)]
async fn delayed_fallback_rejection_may_have_run() {
    let second_attempt = FallbackLayer::when(
        Error::is_refusal,
        MockAction::clone,
        async |action: MockAction, error| {
            let _ = action.run().await;
            Err(error)
        },
    );
    let service = (second_attempt, BulkheadLayer::call(0)).layer(Backend::from_requests());
    assert!(call(&service, MockAction::Fail(5)).await.unwrap_err().may_have_run());
}

#[tokio::test(start_paused = true)]
async fn nested_rejection_not_attributed_to_server() {
    let keel = tower_keel::Keel::http().build().unwrap();
    keel.handle().breaker().force_open();
    let mut client = keel.layer(scripted_backend(["200"]).0);
    client.ready().await.unwrap();
    let handler = service_fn(move |request| tower::Service::call(&mut client, request));
    assert_eq!(RespondLayer::new().layer(handler).oneshot(get()).await.unwrap().status(), 502);
}
