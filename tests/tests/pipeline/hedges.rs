//! Only reads are hedged.

use keel_tests::{Backend, MockAction, call, ms};
use tower::Layer;
use tower_keel::retry::{Assessment, Resend, RetryRules, RetryTerms};
use tower_keel::{BoxError, Error, HedgeLayer, Keel, Verdict};

/// Rules under which every request is repeatable.
#[derive(Clone)]
struct RepeatableRules {
    is_read: bool,
}

impl RetryRules<(), ()> for RepeatableRules {
    type Saved = ();

    fn save(&self, (): &mut ()) {}

    fn replay(&self, (): &mut (), _: Resend) -> Option<()> {
        Some(())
    }

    fn is_repeatable(&self, (): &()) -> bool {
        true
    }

    fn terms(&self, (): &()) -> RetryTerms {
        let mut terms = RetryTerms::default();
        terms.is_read = self.is_read;
        terms
    }

    fn is_unsent(&self, (): &(), _: &Error) -> bool {
        false
    }

    fn assess_error(&self, (): &(), _: &Error) -> Assessment {
        Assessment::new(Verdict::TRANSIENT)
    }
}

#[tokio::test(start_paused = true)]
async fn layer_does_not_hedge_repeatable_write() {
    for (is_read, expected_attempts) in [(true, 2), (false, 1)] {
        let backend = Backend::from_actions([MockAction::Succeed(200)]);
        let service = HedgeLayer::new(RepeatableRules { is_read }, ms(50)).layer(backend.clone());
        call(&service, ()).await.unwrap();
        assert_eq!(backend.call_count(), expected_attempts, "is_read: {is_read}");
    }
}

#[tokio::test(start_paused = true)]
async fn call_preset_does_not_hedge_repeatable_write() {
    let preset = Keel::call(|_: &BoxError| true).hedge(ms(50)).build().unwrap();
    let backend = Backend::from_actions([MockAction::Succeed(200)]);
    preset.repeatable(|| call(&backend, ())).await.unwrap();
    assert_eq!(backend.call_count(), 1);
    preset.read(|| call(&backend, ())).await.unwrap();
    assert_eq!(backend.call_count(), 3);
}
