//! Decides whether a keyed request runs, is replayed or is rejected.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use crate::Deadline;
use crate::http::Wire;
use crate::telemetry::IdempotencyResult;
use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use http_body::Body;
use tokio::time::{sleep, timeout};
use tower_keel_store::{Claim, Outcome, Record, StoreError, Token};
use tower_service::Service;

use super::body::IdempotencyBody;
use super::claim_guard::{ClaimGuard, Resolution};
use super::config::{Config, Recovery};
use super::handler::{Handler, run_handler};
use super::rejection::Rejection;
use super::request::{KeyedRequest, RequestBody};
use super::response::{build_replay, encode_recovered_response};
use super::tracker::ClaimStatus;

/// A claim is retried only if the record may have changed. If it keeps changing, another request is
/// in progress.
const MAX_CLAIM_ATTEMPTS: usize = 4;

/// The longest that a repeat waits for an owner to renew a lease that has ended.
const MAX_GRACE_PERIOD: Duration = Duration::from_secs(1);

pub(super) async fn process_request<S, In, Out>(
    config: Arc<Config>,
    wire: Wire,
    mut request: Box<KeyedRequest<In>>,
    handler: Handler<S>,
) -> Result<Response<IdempotencyBody<Out>>, S::Error>
where
    S: Service<Request<In>, Response = Response<Out>>,
    In: RequestBody,
    Out: Body<Data = Bytes> + Unpin,
{
    let Some(guard) = create_claim_guard(&config, &request) else {
        return Ok(Rejection::Busy.emit_response(&config, wire));
    };
    // The handler runs after this match, so the future does not retain the decision.
    let rejection = match decide_request(&guard, &mut request).await {
        Ok(Decision::Run) => None,
        Ok(Decision::Replay(outcome)) => match build_replay(outcome, wire) {
            Some(response) => {
                config.emit_result(IdempotencyResult::Replayed);
                return Ok(response);
            }
            None => {
                tracing::error!(record = %guard.claim.id, "a stored response is corrupt");
                Some(Rejection::OutcomeUnknown)
            }
        },
        Ok(Decision::Reject(rejection)) => Some(rejection),
        Err(StoreError::Full) => Some(Rejection::StoreFull),
        Err(_) => {
            guard.spawn_release();
            return Ok(Rejection::StoreUnavailable.emit_response(&config, wire));
        }
    };
    match rejection {
        Some(rejection) => Ok(rejection.emit_response(&config, wire)),
        None => run_handler(guard, wire, request, handler).await,
    }
}

/// Returns `None` if `max_pending` requests are in flight.
fn create_claim_guard<B>(
    config: &Arc<Config>,
    request: &KeyedRequest<B>,
) -> Option<Box<ClaimGuard>> {
    let settings = config.settings();
    let token = Token::new(request.compute_fingerprint(config), config.is_transactional());
    let claim = Claim::new(
        request.key.record_id(),
        request.key.scope(),
        token,
        settings.lease,
        settings.retention,
        settings.store_timeout,
    );
    let permit = config.tracker.try_admit(&claim, settings.max_pending)?;
    Some(Box::new(ClaimGuard { config: config.clone(), claim, permit }))
}

enum Decision {
    Run,
    Replay(Outcome),
    Reject(Rejection),
}

async fn decide_request<B>(
    guard: &ClaimGuard,
    request: &mut KeyedRequest<B>,
) -> Result<Decision, StoreError> {
    let mut grace_period = Some(MAX_GRACE_PERIOD.min(guard.claim.lease / 2));
    for _ in 0..MAX_CLAIM_ATTEMPTS {
        let Record { token, lease_ended, outcome, .. } = guard.claim_record().await?;
        if token == guard.claim.token {
            return Ok(Decision::Run);
        }
        let local_status =
            if outcome.is_none() { guard.config.tracker.get_claim_status(&token) } else { None };
        if local_status == Some(ClaimStatus::Releasing) {
            guard.try_resolve(token, &Resolution::Release).await?;
            continue;
        }
        if !request.matches_fingerprint(guard.claim.token.fingerprint(), token.fingerprint()) {
            return Ok(Decision::Reject(Rejection::Mismatch));
        }
        if let Some(outcome) = outcome {
            return Ok(Decision::Replay(outcome));
        }
        if local_status == Some(ClaimStatus::Active) || !lease_ended {
            break;
        }
        // The owner may be overloaded, or about to reach a store that has just recovered.
        if let Some(grace_period) = grace_period.take() {
            sleep(grace_period).await;
            continue;
        }
        // A transactional owner's writes can commit only with the record, which it is about to lose.
        let resolution = if token.is_transactional() {
            Some(Resolution::Release)
        } else {
            Box::pin(call_recover_hook(&guard.config, request)).await
        };
        let Some(resolution) = resolution else {
            return Ok(Decision::Reject(Rejection::OutcomeUnknown));
        };
        guard.try_resolve(token, &resolution).await?;
    }
    Ok(Decision::Reject(Rejection::InProgress))
}

/// Returns how to resolve a claim whose owner has crashed, or `None` if its outcome stays unknown.
async fn call_recover_hook<B>(
    config: &Config,
    request: &mut KeyedRequest<B>,
) -> Option<Resolution> {
    let recover = config.recover.as_ref()?;
    let repeat = Request::from_parts(request.head.clone(), request.body.data.clone());
    let handler_timeout = config.settings().handler_timeout;
    let recovery = Deadline::after(handler_timeout).scope(async { recover(repeat).await });
    match timeout(handler_timeout, AssertUnwindSafe(recovery).catch_unwind()).await.ok()?.ok()? {
        Recovery::Unknown => None,
        Recovery::Rerun => Some(Resolution::Release),
        Recovery::Respond(response) => {
            let outcome = encode_recovered_response(response, config.settings().max_response_bytes);
            Some(Resolution::Complete(outcome))
        }
    }
}
