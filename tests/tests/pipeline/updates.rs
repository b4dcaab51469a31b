//! Settings that change while calls and listeners run.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use keel_tests::messages::{get, scripted_backend};
use keel_tests::{call, ms, start};
use tokio::time::sleep;
use tower_keel::context::CallContext;
use tower_keel::gate::{Decision, Gate, GateLayer, Labels, NoQueue};
use tower_keel::preset::ClientSettings;
use tower_keel::telemetry::{Event, Reporter};
use tower_keel::{
    BreakerSettings, BudgetSettings, BulkheadSettings, Keel, RetrySettings, RouteSettings,
};

/// Emits an event from `update`, as a breaker does when it drops the last reference to a route.
struct EmittingGate(Reporter);

impl Gate for EmittingGate {
    type Settings = u32;
    type Pass = ();
    type Queue = NoQueue;
    type Snapshot = ();

    fn new(_: &Arc<u32>, reporter: Reporter) -> Self {
        Self(reporter)
    }

    fn update(&self, _: &Arc<u32>) {
        self.0.emit(|| Event::Hedged);
    }

    fn admit(&self, _: &mut CallContext, _: &impl Labels) -> Decision<()> {
        Decision::Admit(())
    }

    fn snapshot(&self, _: Option<String>) {}
}

#[test]
fn listener_reads_handle_during_update() {
    let (sender, receiver) = mpsc::channel();
    // On its own thread, so that a deadlock fails the test.
    std::thread::spawn(move || {
        let layer = GateLayer::<EmittingGate>::from_settings(1).unwrap();
        let handle = layer.handle();
        let key_handle = handle.for_key("tenant");
        key_handle.update(2).unwrap();
        let listener_handle = key_handle.clone();
        let _layer = layer.listen(move |source, event| {
            if matches!(event, Event::Hedged) && source.key.is_some() {
                sender.send(listener_handle.settings()).unwrap();
            }
        });
        key_handle.update(3).unwrap();
        handle.update(4).unwrap();
        key_handle.remove_overrides();
    });
    for expected in [3, 3, 4] {
        assert_eq!(receiver.recv_timeout(ms(20_000)), Ok(expected));
    }
}

#[tokio::test(start_paused = true)]
async fn retry_does_not_restore_removed_route_limit() {
    let create_settings = |limit| {
        let mut settings = ClientSettings::default();
        settings.routes.add("GET /", RouteSettings::default().limit(limit));
        settings
    };
    let preset = Keel::http().retry(RetrySettings::default().fixed_wait(ms(100))).build().unwrap();
    let client = preset.layer(scripted_backend(["503", "200"]).0);
    preset.handle().reload(create_settings(1)).unwrap();
    let retried_call = tokio::spawn(call(&client, get()));
    sleep(ms(50)).await;
    preset.handle().reload(ClientSettings::default()).unwrap();
    preset.handle().reload(create_settings(2)).unwrap();
    retried_call.await.unwrap().unwrap();

    let _pending_call = start(&client, get()).await;
    assert_eq!(call(&client, get()).await.unwrap().status(), 200);
}

#[test]
fn section_update_keeps_concurrent_reload() {
    let handle = Keel::http().build().unwrap().handle();
    let origin_breaker = handle.breaker().for_key("http://a.test");
    for limit in 1..=100 {
        let has_started = AtomicBool::new(false);
        let has_reloaded = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !has_reloaded.load(Relaxed) {
                    handle.budget().update(BudgetSettings::default()).unwrap();
                    handle.breaker().update(BreakerSettings::default()).unwrap();
                    origin_breaker.update(BreakerSettings::default()).unwrap();
                    has_started.store(true, Relaxed);
                }
            });
            while !has_started.load(Relaxed) {
                std::thread::yield_now();
            }
            let bulkhead = BulkheadSettings::default().limit(limit);
            handle.reload(ClientSettings::default().bulkhead(bulkhead)).unwrap();
            has_reloaded.store(true, Relaxed);
        });
        let limits: Vec<_> = handle.snapshot().bulkheads.iter().map(|it| it.limit).collect();
        assert_eq!(limits, [limit; 2]);
    }
}
