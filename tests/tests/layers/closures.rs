//! `Keel::call`, around any future.

use std::future::pending;
use std::io::{
    self,
    ErrorKind::{ConnectionReset, NotFound},
};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use keel_tests::{measure_duration, ms};
use tokio::time::sleep;
use tower_keel::preset::{CallPreset, CallRule, ClientBuilder};
use tower_keel::retry::GiveUp;
use tower_keel::{BudgetSettings, Deadline, ErrorKind, Keel, Limit, RateLimitSettings, Verdict};

fn builder() -> ClientBuilder<CallRule<io::Error>> {
    Keel::call(|error: &io::Error| error.kind() == ConnectionReset)
}

fn keel() -> CallPreset<io::Error> {
    builder().build().unwrap()
}

/// Fails the first calls with `kind`, then returns the key's length.
struct Sdk {
    calls: AtomicU32,
    failures: u32,
    kind: io::ErrorKind,
}

impl Sdk {
    fn failing_sdk(failures: u32, kind: io::ErrorKind) -> Self {
        Self { calls: AtomicU32::new(0), failures, kind }
    }

    async fn get(&self, key: &str) -> io::Result<usize> {
        sleep(ms(1)).await;
        if self.calls.fetch_add(1, SeqCst) < self.failures {
            Err(self.kind.into())
        } else {
            Ok(key.len())
        }
    }

    fn call_count(&self) -> u32 {
        self.calls.load(SeqCst)
    }
}

#[tokio::test(start_paused = true)]
async fn borrowing_call_in_spawned_task() {
    let task = tokio::spawn(async {
        let (keel, sdk, key) = (keel(), Sdk::failing_sdk(2, ConnectionReset), String::from("rope"));
        let repeated = keel.repeatable(|| sdk.get(&key)).await.unwrap();
        let read = keel.call().route("prices").read(|| sdk.get(&key)).await.unwrap();
        (repeated, read, keel.once(sdk.get(&key)).await.unwrap(), sdk.call_count())
    });
    assert_eq!(task.await.unwrap(), (4, 4, 4, 5));
}

#[tokio::test(start_paused = true)]
async fn call_once_returns_owned_error_without_retry() {
    let (keel, sdk) = (keel(), Sdk::failing_sdk(1, ConnectionReset));
    let error = keel.once(sdk.get("")).await.unwrap_err();
    assert_eq!(
        (sdk.call_count(), error.may_have_run(), error.gave_up()),
        (1, true, Some(GiveUp::Unsafe))
    );
    assert_eq!(error.into_inner::<io::Error>().unwrap().kind(), ConnectionReset);
}

#[tokio::test(start_paused = true)]
async fn transient_errors_open_breaker_and_block_calls() {
    let (keel, absent, down) =
        (keel(), Sdk::failing_sdk(99, NotFound), Sdk::failing_sdk(99, ConnectionReset));
    for _ in 0..50 {
        keel.repeatable(|| absent.get("")).await.unwrap_err();
    }
    for _ in 0..10 {
        tokio::time::sleep(ms(120)).await;
        keel.once(down.get("")).await.unwrap_err();
    }
    let error = keel.once(down.get("")).await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::CircuitOpen, false));
    assert_eq!((absent.call_count(), down.call_count()), (50, 10));
    assert!(error.into_inner::<io::Error>().is_err());
}

#[tokio::test(start_paused = true)]
async fn classifier_fails_ok_and_per_call_attempts() {
    let sdk = Sdk::failing_sdk(0, NotFound);
    let is_empty = |result: Result<&usize, &io::Error>, ours| {
        if matches!(result, Ok(0)) { Verdict::TRANSIENT } else { ours }
    };
    let result = keel().call().attempts(5).judge(is_empty).repeatable(|| sdk.get("")).await;
    assert_eq!((result.unwrap(), sdk.call_count()), (0, 5));
}

#[tokio::test(start_paused = true)]
async fn earliest_deadline_applies() {
    let keel = builder().deadline(ms(2000)).build().unwrap();
    let hang = || pending::<io::Result<()>>();
    let (result, elapsed) = measure_duration(keel.once(hang())).await;
    assert_eq!(
        (result.unwrap_err().kind(), elapsed),
        (ErrorKind::Timeout(Limit::Deadline), ms(2000))
    );
    assert_eq!(measure_duration(keel.call().deadline(ms(5000)).once(hang())).await.1, ms(5000));
    assert!(measure_duration(Deadline::after(ms(300)).scope(keel.once(hang()))).await.1 <= ms(300));
}

#[tokio::test(start_paused = true)]
async fn error_display_has_name_reason_and_cause() {
    let keel =
        builder().name("ledger").budget(BudgetSettings::default().reserve(0)).build().unwrap();
    let reset = async || Err::<(), _>(io::Error::new(ConnectionReset, "the peer left"));
    let error = keel.repeatable(reset).await.unwrap_err();
    assert_eq!((error.dependency(), error.gave_up()), (Some("ledger"), Some(GiveUp::Budget)));
    assert!(
        error.to_string().starts_with("ledger: ") && error.to_string().contains("budget"),
        "{error}"
    );
    for text in [format!("{error:#}"), format!("{:#}", anyhow::Error::from(error))] {
        assert_eq!(text.matches("the peer left").count(), 1, "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn file_settings_accept_generic_and_reject_http() {
    let file = toml::from_str("rate_limit.calls = 3\nretry.hedge_after = '50ms'").unwrap();
    let keel = builder().with(file).build().unwrap();
    assert_eq!(keel.handle().settings().rate_limit, Some(RateLimitSettings::default().calls(3)));
    let mut times = [1000, 10].into_iter();
    let slow_then_quick = || {
        let time = ms(times.next().unwrap());
        async move {
            sleep(time).await;
            Ok(())
        }
    };
    assert_eq!(measure_duration(keel.read(slow_then_quick)).await.1, ms(60));
    keel.once(async { Ok(()) }).await.unwrap();
    assert_eq!(keel.once(async { Ok(()) }).await.unwrap_err().kind(), ErrorKind::RateLimited);

    let for_http = builder().with(toml::from_str("connect_timeout = '1s'").unwrap());
    assert_eq!(for_http.build().unwrap_err().field(), "connect_timeout");
}

#[tokio::test(start_paused = true)]
async fn call_once_waits_for_outage() {
    let keel = builder().ride_out(ms(5000)).build().unwrap();
    for _ in 0..10 {
        tokio::time::sleep(ms(120)).await;
        keel.once(async { Err::<(), _>(ConnectionReset.into()) }).await.unwrap_err();
    }
    let (result, elapsed) = measure_duration(keel.once(async { Ok(7) })).await;
    assert_eq!((result.unwrap(), elapsed > ms(0)), (7, true));
}
