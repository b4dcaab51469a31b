//! `Keel::call`, beside backon with tokio's timeout and recloser.

use std::hint::black_box;

use backon::{ExponentialBuilder, Retryable};
use recloser::{AsyncRecloser, Recloser};
use tower_keel::Keel;
use tower_keel::preset::CallPreset;

use super::stub::Stub;
use super::suite::Suite;
use super::work::Work;
use super::{KEEL, NONE, TIMEOUT};
use crate::failure::Failure;

enum Subject {
    Bare,
    Keel(CallPreset<Failure>),
    Backon(AsyncRecloser),
}

pub fn add(suite: &mut Suite) {
    suite.add("closure", NONE, || Subject::Bare);
    suite.add("closure", KEEL, || {
        Subject::Keel(Keel::call(|_| true).deadline(TIMEOUT).build().expect("valid settings"))
    });
    suite.add("closure", "backon-recloser", || Subject::Backon(Recloser::default().into()));
}

impl Work for Subject {
    async fn run_once(&mut self) {
        let query = || Stub::Pending.respond(Ok::<u64, Failure>(black_box(1)));
        let is_success = match self {
            Self::Bare => query().await.is_ok(),
            Self::Keel(keel) => keel.repeatable(query).await.is_ok(),
            Self::Backon(breaker) => {
                let attempt = || {
                    breaker.call(async {
                        tokio::time::timeout(TIMEOUT, query())
                            .await
                            .unwrap_or(Err(Failure::Timeout))
                    })
                };
                attempt.retry(ExponentialBuilder::default()).await.is_ok()
            }
        };
        assert!(black_box(is_success));
    }
}
