//! Checks that a retry sends a body again without copying it. A copy would have to be allocated.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response, StatusCode};
use http_body::Body;
use http_body_util::{Empty, Full};
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tower::{BoxError, ServiceExt, service_fn};
use tower_keel::http::Replayable;
use tower_keel::{Keel, RetrySettings};

use super::web::drain;
use crate::allocator;
use crate::report::{self, MissedGoals};

const BODY_BYTES: usize = 1 << 20;
const CHUNK_BYTES: usize = 64 << 10;
/// A stream is copied into a buffer that doubles, so that it keeps no read buffer alive.
const STREAM_COPY_BYTES: usize = 2 * BODY_BYTES;

pub(super) fn check(runtime: &Runtime, missed_goals: &mut MissedGoals) -> anyhow::Result<()> {
    let chunks = (0..BODY_BYTES / CHUNK_BYTES).map(|_| Bytes::from(vec![7; CHUNK_BYTES]));
    let chunks: Vec<_> = chunks.map(Ok::<_, Infallible>).collect();
    let allocated = [
        ("in memory", 0, send_twice(runtime, Full::new(Bytes::from(vec![7; BODY_BYTES])))?),
        (
            "streamed",
            STREAM_COPY_BYTES,
            send_twice(runtime, axum::body::Body::from_stream(stream::iter(chunks)))?,
        ),
    ];
    let rows = allocated.map(|(body, copy_bytes, bytes)| {
        let miss = format!("replaying a body {body} allocated {bytes} bytes");
        [body.into(), bytes.to_string(), missed_goals.check(bytes < copy_bytes + CHUNK_BYTES, miss)]
    });
    report::table("A 1 MiB body, sent twice in process", 1, ["body", "bytes allocated", ""], rows);
    Ok(())
}

/// The bytes allocated by a call whose first attempt is read to its end and gets a 503.
fn send_twice<B>(runtime: &Runtime, body: B) -> anyhow::Result<usize>
where
    B: Replayable + Body<Error: Into<BoxError>> + Unpin + 'static,
{
    let lengths = Arc::new(Mutex::new(Vec::new()));
    let seen = lengths.clone();
    let backend = service_fn(move |request| fail_first(request, seen.clone()));
    let retry = RetrySettings::default().fixed_wait(Duration::from_millis(1));
    let client = Keel::http().retry(retry).build()?.layer(backend);
    let request = Request::put("http://backend.test/").body(body)?;

    let (response, usage) =
        allocator::count(|| runtime.block_on(async { client.oneshot(request).await }));
    response?;
    let lengths = lengths.lock();
    anyhow::ensure!(*lengths == [BODY_BYTES; 2], "the backend read bodies of {lengths:?} bytes");
    Ok(usage.allocated_bytes)
}

/// Adds the length of the request's body to `lengths`.
async fn fail_first(
    request: Request<impl Body<Error: Into<BoxError>> + Unpin>,
    lengths: Arc<Mutex<Vec<usize>>>,
) -> anyhow::Result<Response<Empty<Bytes>>> {
    let length = drain(request.into_body()).await?;
    let mut lengths = lengths.lock();
    let status = if lengths.is_empty() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK };
    lengths.push(length);
    Ok(Response::builder().status(status).body(Empty::new())?)
}
