//! However a call ends, and at whichever stage, it releases all that it holds.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use keel_tests::ms;
use tokio::time::sleep;
use tower::limit::ConcurrencyLimit;
use tower_keel::telemetry::Event;
use tower_keel::{BulkheadSettings, Keel, RateLimitSettings, RetrySettings};

use crate::script::{AttemptLog, generate_script, run_script, send_http};

#[tokio::test(start_paused = true)]
async fn random_scripts_release_everything() {
    for seed in 0..100 {
        // Calls that wait, hold a bulkhead permit, or are in the bulkhead's queue.
        let gauges = Arc::new([const { AtomicI64::new(0) }; 3]);
        let listener_gauges = gauges.clone();
        let preset = Keel::http()
            .endpoints(["http://a.test", "http://b.test"])
            .deadline(ms(90_000))
            .retry(RetrySettings::default().fixed_wait(ms(3000)).hedge_after(ms(15_000)))
            .rate_limit(RateLimitSettings::default().calls(2).per(ms(15_000)).max_wait(ms(20_000)))
            .bulkhead(BulkheadSettings::default().limit(3).queue(2).queue_wait(ms(25_000)))
            .buffered(1024)
            .prepare(async |attempt| {
                sleep(ms(4000)).await;
                Ok(attempt)
            })
            .listen(move |_, event| {
                let changes = match *event {
                    Event::Waiting { change, .. } => [change, 0, 0],
                    Event::BulkheadChanged { changes, .. } => [0, changes.0, changes.1],
                    _ => return,
                };
                for (gauge, change) in listener_gauges.iter().zip(changes) {
                    gauge.fetch_add(change.into(), Relaxed);
                }
            })
            .build()
            .unwrap();
        let log = AttemptLog::new();
        let backend = log.create_http_backend();
        let client = preset.layer(ConcurrencyLimit::new(backend.clone(), 4));
        run_script(&generate_script(seed), &log, async |it| send_http(&client, it).await).await;

        let snapshot = preset.handle().snapshot();
        let bulkhead = &snapshot.bulkheads[0];
        assert_eq!(
            (bulkhead.in_flight, bulkhead.queued, backend.in_flight_count()),
            (0, 0, 0),
            "seed {seed}"
        );
        assert_eq!(bulkhead.routes.iter().map(|it| it.in_flight).sum::<u32>(), 0, "seed {seed}");
        assert!(snapshot.endpoints.iter().all(|it| it.in_flight == 0), "seed {seed}");
        assert_eq!(gauges.each_ref().map(|gauge| gauge.load(Relaxed)), [0; 3], "seed {seed}");
    }
}
