//! Runs the handler for an acquired claim, and resolves the claim by its result.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::pin;

use crate::Deadline;
use crate::context::Link;
use crate::http::Wire;
use crate::http::headers::{EXPECTED_TIMEOUT, GRPC_TIMEOUT};
use crate::http::server::{HeldPermits, OutlivesCaller};
use crate::telemetry::IdempotencyResult;
use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use http_body::Body;
use tower_keel_store::{Outcome, StoreError, TransactionGuard};
use tower_service::Service;

use super::body::IdempotencyBody;
use super::cancel::{run_until, run_with_timeout};
use super::claim_guard::{ClaimGuard, Resolution, call_store_with_timeout};
use super::rejection::Rejection;
use super::request::{KeyedRequest, RequestBody};
use super::response::{ResponseClass, encode_response};
use super::settings::IdempotencySettings;

/// The inner service, ready for its call, and the layer's link to it.
pub(super) struct Handler<S> {
    pub(super) service: S,
    pub(super) link: Link,
}

pub(super) async fn run_handler<S, In, Out>(
    mut guard: Box<ClaimGuard>,
    wire: Wire,
    request: Box<KeyedRequest<In>>,
    handler: Handler<S>,
) -> Result<Response<IdempotencyBody<Out>>, S::Error>
where
    S: Service<Request<In>, Response = Response<Out>>,
    In: RequestBody,
    Out: Body<Data = Bytes> + Unpin,
{
    let config = guard.config.clone();
    let (resolution, reply) = if guard.permit.try_start_handler(&config.settings()) {
        execute_handler(&guard, request, handler).await
    } else {
        (Some(Resolution::Release), Reply::Reject(Rejection::Busy))
    };
    if let Some(resolution) = resolution {
        guard.resolve(resolution).await;
    }
    match reply {
        Reply::Inner(result, event) => {
            config.emit_result(event);
            result
        }
        Reply::Reject(rejection) => Ok(rejection.emit_response(&config, wire)),
    }
}

enum Reply<B, E> {
    Inner(Result<Response<IdempotencyBody<B>>, E>, IdempotencyResult),
    Reject(Rejection),
}

/// Returns no resolution after a commit, which completes the record.
async fn execute_handler<S, In, Out>(
    guard: &ClaimGuard,
    mut request: Box<KeyedRequest<In>>,
    handler: Handler<S>,
) -> (Option<Resolution>, Reply<Out, S::Error>)
where
    S: Service<Request<In>, Response = Response<Out>>,
    In: RequestBody,
    Out: Body<Data = Bytes> + Unpin,
{
    let release = |reply| (Some(Resolution::Release), reply);
    let Ok(transaction) = begin_transaction(guard).await else {
        return release(Reply::Reject(Rejection::StoreUnavailable));
    };
    let key = request.key.clone();
    let head = &mut request.head;
    if let Some(transaction) = &transaction {
        transaction.attach(&mut head.extensions);
    }
    // An outer bulkhead keeps counting the handler after its caller disconnects.
    let _permits = head.extensions.remove::<HeldPermits>();
    // The caller's deadline must not stop the handler, nor a call to which it forwards the request.
    head.extensions.insert(OutlivesCaller);
    head.headers.remove(GRPC_TIMEOUT);
    head.headers.remove(EXPECTED_TIMEOUT);

    let settings = guard.config.settings();
    let call = pin!(call_service(handler, request, &settings));
    let output = match &transaction {
        None => guard.run_with_renewal(call).await,
        Some(transaction) => {
            let call = run_until(|| transaction.wait_for_connection_loss(), call);
            let output = if transaction.conflicts_with_renewal() {
                call.await
            } else {
                guard.run_with_renewal(call).await
            };
            output.unwrap_or(Err(HandlerFailure::TimedOut))
        }
    };
    let HandlerOutput { result, has_started } = match output {
        Ok(output) => output,
        Err(_) if transaction.is_some() => return release(Reply::Reject(Rejection::RolledBack)),
        Err(HandlerFailure::Failed) => {
            let failed = Resolution::Complete(Outcome::failed());
            return (Some(failed), Reply::Reject(Rejection::HandlerFailed));
        }
        Err(HandlerFailure::TimedOut) => {
            return (Some(Resolution::Abandon), Reply::Reject(Rejection::HandlerTimedOut));
        }
    };

    let (class, outcome) = match &result {
        Ok(response) => (ResponseClass::from_response(response), encode_response(response)),
        Err(_) => (ResponseClass::ServerError, Outcome::failed()),
    };
    if !has_started {
        return release(Reply::Inner(result, IdempotencyResult::Unavailable));
    }
    let resolution = match (transaction, class) {
        _ if key.is_released() => Some(Resolution::Release),
        (None, _) | (Some(_), ResponseClass::ClientError) => Some(Resolution::Complete(outcome)),
        (Some(_), ResponseClass::ServerError) => Some(Resolution::Release),
        (Some(transaction), ResponseClass::Success) => {
            match guard.call_store("commit", transaction.commit(&guard.claim, &outcome)).await {
                Ok(()) => None,
                // If it did commit, the record is complete and the release does nothing.
                Err(_) => return release(Reply::Reject(Rejection::CommitUnconfirmed)),
            }
        }
    };
    (resolution, Reply::Inner(result, IdempotencyResult::Executed))
}

async fn begin_transaction(
    guard: &ClaimGuard,
) -> Result<Option<Box<dyn TransactionGuard>>, StoreError> {
    let Some(store) = &guard.config.transactional_store else { return Ok(None) };
    let timeout = guard.config.settings().handler_timeout;
    let begin = Box::pin(call_store_with_timeout(
        "begin",
        "handler_timeout",
        timeout,
        store.begin(&guard.claim, timeout),
    ));
    let transaction = guard.run_with_renewal(begin).await?;
    if transaction.conflicts_with_renewal() {
        guard.extend_lease(timeout).await?;
    }
    Ok(Some(transaction))
}

struct HandlerOutput<B, E> {
    result: Result<Response<IdempotencyBody<B>>, E>,
    /// False only if a layer that is linked to this one reports that it stopped the request.
    has_started: bool,
}

/// Why a handler produced no response.
enum HandlerFailure {
    /// It panicked, or its response body failed.
    Failed,
    TimedOut,
}

/// Calls the handler under `handler_timeout`, and buffers as much of its response as can
/// be stored.
async fn call_service<S, In, Out>(
    Handler { mut service, mut link }: Handler<S>,
    request: Box<KeyedRequest<In>>,
    settings: &IdempotencySettings,
) -> Result<HandlerOutput<Out, S::Error>, HandlerFailure>
where
    S: Service<Request<In>, Response = Response<Out>>,
    In: RequestBody,
    Out: Body<Data = Bytes> + Unpin,
{
    let timeout = settings.handler_timeout;
    link.context.set_deadline(Deadline::after(timeout));
    link.context.reset_start();
    link.context.set_inbound();
    let mut output = None;
    let future = async {
        drop(request.upload);
        let request = Request::from_parts(request.head, In::from_body(request.body));
        let mut response = pin!(link.call(&mut service, request));
        let result = poll_fn(|cx| link.poll_unchanged(response.as_mut(), cx)).await;
        let has_started = link.report().is_none_or(|report| report.may_have_run());
        let result = result.map(|response| response.map(IdempotencyBody::streaming));
        match &mut output.insert(HandlerOutput { result, has_started }).result {
            Ok(response) => {
                let read = response.body_mut().read_up_to(settings.max_response_bytes, |_| true);
                link.context.deadline().scope(read).await.is_ok()
            }
            Err(_) => true,
        }
    };
    let is_body_ok = run_with_timeout(timeout, AssertUnwindSafe(pin!(future)).catch_unwind()).await;
    match is_body_ok {
        Some(Ok(false) | Err(_)) => Err(HandlerFailure::Failed),
        // A response that is still streaming at the timeout is delivered, like one that is too large.
        Some(Ok(true)) | None => output.ok_or(HandlerFailure::TimedOut),
    }
}
