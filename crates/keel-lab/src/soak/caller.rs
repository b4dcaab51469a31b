//! Makes random calls, and cancels some at each stage.

use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use axum::body::Body;
use futures_util::FutureExt;
use http::{Method, Request};
use http_body_util::BodyExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tokio::time::timeout;
use tower::{Service, ServiceExt};

use super::backend::{BEHAVIOUR_WEIGHTS, Behaviour, InjectedPanic};
use super::stacks::Stack;
use crate::failure::{Failure, require_success};

const ORIGINS: u32 = 500;
/// A server sets no timeout on a response body, so the reader does.
const READ_TIMEOUT: Duration = Duration::from_millis(15);

#[derive(Clone, Copy)]
pub enum CallOutcome {
    Succeeded,
    Failed,
    TimedOut,
    Refused,
    Dropped,
    Panicked,
}

/// In the order of [`CallOutcome`].
pub const OUTCOME_NAMES: [&str; 6] =
    ["succeeded", "failed", "timed out", "refused", "dropped", "panicked"];

/// The stage at which a caller drops its call.
#[derive(Clone, Copy, PartialEq)]
enum DropStage {
    BeforePoll,
    AfterFirstPoll,
    AfterShortTimeout,
    AfterHeaders,
    AfterBody,
}

/// Returns the count of calls for each outcome.
pub async fn make_calls(
    mut stacks: [Stack; 3],
    calls: u64,
    seed: u64,
) -> [u64; OUTCOME_NAMES.len()] {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut outcome_counts = [0; OUTCOME_NAMES.len()];
    for _ in 0..calls {
        let drop_stage = match rng.random_range(0..100) {
            0..3 => DropStage::BeforePoll,
            3..8 => DropStage::AfterFirstPoll,
            8..15 => DropStage::AfterShortTimeout,
            15..25 => DropStage::AfterHeaders,
            _ => DropStage::AfterBody,
        };
        let stack = &mut stacks[rng.random_range(0..3)];
        let call = AssertUnwindSafe(drive_call(stack, request(&mut rng), drop_stage));
        let outcome = match call.catch_unwind().await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(Failure::Backend)) => CallOutcome::Failed,
            Ok(Err(Failure::Timeout)) => CallOutcome::TimedOut,
            Ok(Err(Failure::Refused)) => CallOutcome::Refused,
            Err(payload) if payload.is::<InjectedPanic>() => CallOutcome::Panicked,
            Err(payload) => panic::resume_unwind(payload),
        };
        outcome_counts[outcome as usize] += 1;
    }
    outcome_counts
}

/// Most calls go to one origin. Origin 1 always fails, which keeps its breaker opening and probing.
fn request(rng: &mut StdRng) -> Request<Body> {
    let mixed = BEHAVIOUR_WEIGHTS
        .choose_weighted(rng, |&(_, weight)| weight)
        .expect("weights above zero")
        .0;
    let (origin, behaviour) = match rng.random_range(0..100) {
        0..2 => (1, Behaviour::Unavailable),
        2..20 => (rng.random_range(2..ORIGINS), mixed),
        _ => (0, mixed),
    };
    let (method, body) =
        if rng.random_bool(0.2) { (Method::POST, "order".into()) } else { Default::default() };
    let request = Request::builder().method(method).uri(format!("http://host-{origin}.test/"));
    request.extension(behaviour).body(body).expect("a valid URI")
}

async fn drive_call(
    stack: &mut Stack,
    request: Request<Body>,
    drop_stage: DropStage,
) -> Result<CallOutcome, Failure> {
    let call = stack.ready().await?.call(request);
    let head = match drop_stage {
        DropStage::BeforePoll => None,
        DropStage::AfterFirstPoll => call.now_or_never(),
        DropStage::AfterShortTimeout => timeout(Duration::from_millis(1), call).await.ok(),
        DropStage::AfterHeaders | DropStage::AfterBody => Some(call.await),
    };
    let Some(response) = head.transpose()? else { return Ok(CallOutcome::Dropped) };
    require_success(&response)?;
    if drop_stage != DropStage::AfterBody {
        return Ok(CallOutcome::Dropped);
    }
    match timeout(READ_TIMEOUT, response.into_body().collect()).await {
        Ok(Ok(_)) => Ok(CallOutcome::Succeeded),
        _ => Err(Failure::Timeout),
    }
}
