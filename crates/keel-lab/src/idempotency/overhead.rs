//! The time that the layer adds on its memory store, beside axum-idempotent on its own.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::routing::{get, post};
use axum_idempotent::{IdempotentLayer, IdempotentOptions};
use bytes::Bytes;
use http::header::SET_COOKIE;
use http::{HeaderValue, Request};
use parking_lot::Mutex;
use ruts::store::Ttl;
use ruts::store::moka::MokaStore;
use ruts::{CookieOptions, Session, SessionLayer};
use tower::Service;
use tower_cookies::CookieManagerLayer;
use tower_keel::{IdempotencyLayer, MemoryStore};

use super::{
    build_handler, build_request, format_row, measure_mean_latency, median_micros, scope_by_cookie,
};
use crate::report;

const ROUNDS: usize = 40;

/// axum-idempotent scans a session's records at each write, so its sessions are kept small.
const KEYS_PER_CALLER: u64 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Contender {
    NoLayer,
    /// No layer, and the handler retains each response, to measure the cost of that memory.
    RetainOnly,
    Keel,
    /// Takes the key from the header, and does not compare requests.
    PeerByKey,
    /// Its default: hashes the whole request.
    PeerByHash,
}

const CONTENDERS: [Contender; 5] = [
    Contender::NoLayer,
    Contender::RetainOnly,
    Contender::Keel,
    Contender::PeerByKey,
    Contender::PeerByHash,
];

pub async fn run() -> anyhow::Result<()> {
    let mut rows = Vec::new();
    for (kib, keys) in [(1, 4000), (256, 200)] {
        let body = Bytes::from_iter((0..kib * 1024).map(|_| rand::random::<u8>()));
        let mut times = CONTENDERS.map(|_| Vec::new());
        for round in 0..ROUNDS {
            // Rotates the order, so that each contender follows each other one and reuses its freed memory.
            let stride = 1 + round / 5 % 4;
            for index in (0..5).map(|step| (round + step * stride) % 5) {
                times[index].push(measure_round(CONTENDERS[index], keys, &body).await?);
            }
        }
        for (phase, name) in ["first", "replay"].into_iter().enumerate() {
            let [bare, retained, ours, by_key, by_hash] = times
                .each_ref()
                .map(|rounds| median_micros(rounds.iter().map(|round| round[phase])));
            let [key_ratio, hash_ratio] =
                [by_key, by_hash].map(|peer| (ours - bare) / (peer - bare));
            rows.push(format_row(
                &format!("{kib} KiB, {name}"),
                [bare, retained, ours, by_key, key_ratio, by_hash, hash_ratio],
            ));
        }
    }
    let title = "Microseconds for a request. Ratios are of the time added to a first request, and of the whole time of a replay.";
    let header = [
        "Request",
        "No layer",
        "Retaining responses",
        "tower-keel",
        "axum-idempotent by key",
        "Ratio",
        "by hash",
        "Ratio",
    ];
    report::table(title, 1, header, rows);
    Ok(())
}

/// The time for a first request and for a replay, on a new store. With no store the second is zero.
async fn measure_round(
    contender: Contender,
    keys: u64,
    body: &Bytes,
) -> anyhow::Result<[Duration; 2]> {
    let sessions = Arc::new(MokaStore::builder().build());
    let with_sessions = |router: Router| {
        let cookie = CookieOptions::build().name("session").max_age(3600).path("/");
        router.layer((
            CookieManagerLayer::new(),
            SessionLayer::new(sessions.clone()).with_cookie_options(cookie),
        ))
    };
    let peer =
        |options| with_sessions(build_handler().layer(IdempotentLayer::<MokaStore>::new(options)));
    let app = match contender {
        Contender::NoLayer => build_handler(),
        Contender::RetainOnly => build_retaining_handler(),
        Contender::Keel => {
            build_handler().layer(IdempotencyLayer::new(MemoryStore::new(), scope_by_cookie()))
        }
        Contender::PeerByKey => {
            peer(IdempotentOptions::default().use_idempotency_key_header(None, true))
        }
        Contender::PeerByHash => peer(IdempotentOptions::default()),
    };
    // As `axum::serve` does, so that no route is built again for each request.
    let mut app = app.with_state(());

    let mut login = with_sessions(Router::new().route("/", get(log_in)));
    let mut callers = Vec::new();
    for _ in 0..keys / KEYS_PER_CALLER {
        let response = login.call(Request::new(Body::empty())).await?;
        let cookie = response.headers().get(SET_COOKIE).context("no session was made")?.to_str()?;
        callers.push(HeaderValue::from_str(cookie.split(';').next().unwrap_or(cookie))?);
    }

    let requests = || {
        (0..keys)
            .zip(callers.iter().cycle())
            .map(|(key, caller)| build_request("/", caller, key, body))
            .collect()
    };
    let first = measure_mean_latency(&mut app, requests(), false).await?;
    if matches!(contender, Contender::NoLayer | Contender::RetainOnly) {
        return Ok([first, Duration::ZERO]);
    }
    Ok([first, measure_mean_latency(&mut app, requests(), true).await?])
}

fn build_retaining_handler() -> Router {
    let retain = async |State(retained): State<Arc<Mutex<Vec<Bytes>>>>, body: Bytes| {
        let response = Bytes::copy_from_slice(&body);
        retained.lock().push(response.clone());
        response
    };
    Router::new().route("/", post(retain)).with_state(Arc::default())
}

async fn log_in(session: Session<MokaStore>) {
    let hour = Ttl::new(3600).expect("a valid time");
    session.set("user", &1_u8, hour, None).await.expect("the store is in memory");
}
