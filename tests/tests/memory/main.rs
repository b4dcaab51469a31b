//! A preset retains a bounded number of states, and keeps those that are in use.
//! `keel-lab memory` measures their bytes.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::Empty;
use tower::{ServiceExt, service_fn};
use tower_keel::breaker::{BreakerSnapshot, BreakerState};
use tower_keel::preset::{ClientSettings, HttpPreset};
use tower_keel::retry::RetrySettings;
use tower_keel::{BreakerSettings, ErrorKind, Keel};

/// The most states that fit in 64 MiB, if each has a breaker window full of failures.
const MAX_STATE_COUNT: usize = (64 << 20) / 6_000;

fn build_preset() -> HttpPreset {
    let breaker =
        BreakerSettings::default().failures_in_a_row(10).fixed_open_wait(Duration::from_secs(3600));
    Keel::http().retry(RetrySettings::default().attempts(1)).breaker(breaker).build().unwrap()
}

/// The backend fails the path `/broken`.
async fn send_request(preset: &HttpPreset, uri: &str) -> Result<StatusCode, ErrorKind> {
    let backend = service_fn(|request: Request<Empty<Bytes>>| async move {
        let status = if request.uri().path() == "/broken" { 503 } else { 200 };
        Ok::<_, Infallible>(Response::builder().status(status).body(Empty::<Bytes>::new()).unwrap())
    });
    let result = preset.layer(backend).oneshot(Request::get(uri).body(Empty::new()).unwrap()).await;
    result.map(|response| response.status()).map_err(|error| error.kind())
}

/// Requests 100 pages of `host`, each `visit_count` times.
async fn crawl_host(preset: &HttpPreset, host: usize, visit_count: usize) {
    for directory in 'a'..='j' {
        for page in 'a'..='j' {
            let uri = format!("http://host-{host}.test/{directory}/{page}");
            for _ in 0..visit_count {
                assert_eq!(send_request(preset, &uri).await, Ok(StatusCode::OK));
            }
        }
    }
}

fn count_states(preset: &HttpPreset) -> usize {
    preset.handle().breaker().snapshot().iter().map(|origin| 1 + origin.routes.len()).sum()
}

fn list_routes(preset: &HttpPreset, origin: &str) -> Vec<BreakerSnapshot> {
    preset.handle().breaker().for_key(origin).snapshot().remove(0).routes
}

#[tokio::test(start_paused = true)]
async fn crawler_is_bounded_and_active_routes_keep_state() {
    let preset = build_preset();
    for _ in 0..10 {
        send_request(&preset, "http://api.test/broken").await.unwrap();
    }
    // The healthy route is on another origin, since its successes would close a stale breaker.
    let mut healthy_call_count = 0;
    for host in 0..1000 {
        crawl_host(&preset, host, 1).await;
        if host % 20 == 0 {
            let result = send_request(&preset, "http://api.test/broken").await;
            assert_eq!(result, Err(ErrorKind::CircuitOpen));
            send_request(&preset, "http://shop.test/orders").await.unwrap();
            healthy_call_count += 1;
        }
        tokio::time::advance(Duration::from_millis(20)).await;
    }
    assert!(count_states(&preset) <= MAX_STATE_COUNT, "{} states", count_states(&preset));
    assert_eq!(list_routes(&preset, "http://api.test")[0].state, BreakerState::Open);
    assert_eq!(list_routes(&preset, "http://shop.test")[0].calls, healthy_call_count);
}

#[tokio::test(start_paused = true)]
async fn new_route_overflows_until_others_are_idle() {
    let preset = build_preset();
    for host in 0..50 {
        crawl_host(&preset, host, 2).await;
    }
    let list_names = || {
        let routes = list_routes(&preset, "http://api.test").into_iter();
        routes.filter_map(|route| route.key).collect::<Vec<_>>()
    };
    send_request(&preset, "http://api.test/orders").await.unwrap();
    assert_eq!(list_names(), ["{*rest}"]);

    tokio::time::advance(Duration::from_secs(601)).await;
    send_request(&preset, "http://api.test/orders").await.unwrap();
    assert_eq!(list_names(), ["GET /orders", "{*rest}"]);
}

#[tokio::test(start_paused = true)]
async fn long_paths_count_towards_bound() {
    let mut state_counts = Vec::new();
    for length in [1, 250] {
        let preset = build_preset();
        let prefix = vec!["x".repeat(length); 7].join("/");
        for host in 0..200 {
            for page in 'a'..='z' {
                let uri = format!("http://host-{host}.test/{prefix}/{page}");
                send_request(&preset, &uri).await.unwrap();
                send_request(&preset, &uri).await.unwrap();
            }
        }
        state_counts.push(count_states(&preset));
    }
    assert!(state_counts[1] < state_counts[0], "{state_counts:?}");
}

#[tokio::test(start_paused = true)]
async fn origin_count_is_bounded_unless_max_keys_is_raised() {
    let ClientSettings { budget, breaker, bulkhead, .. } = ClientSettings::default();
    let builder = Keel::http().budget(budget.max_keys(20_000)).breaker(breaker.max_keys(20_000));
    let raised = builder.bulkhead(bulkhead.max_keys(20_000)).build().unwrap();
    let preset = build_preset();
    for host in 0..8000 {
        let uri = format!("http://host-{host}.test/");
        send_request(&preset, &uri).await.unwrap();
        send_request(&raised, &uri).await.unwrap();
    }
    assert!(count_states(&preset) <= MAX_STATE_COUNT, "{} states", count_states(&preset));
    assert_eq!(raised.handle().breaker().snapshot().len(), 1 + 8000);
}

#[tokio::test(start_paused = true)]
async fn long_keys_are_hashed_and_stay_distinct() {
    let preset = build_preset();
    let origins = ["a", "b"].map(|suffix| format!("http://{}{suffix}.test", "x".repeat(10_000)));
    preset.handle().breaker().for_key(&origins[0]).force_open();
    assert_eq!(send_request(&preset, &origins[0]).await, Err(ErrorKind::CircuitOpen));
    assert_eq!(send_request(&preset, &origins[1]).await, Ok(StatusCode::OK));
    let snapshots = preset.handle().breaker().snapshot().into_iter();
    let lengths: Vec<_> = snapshots.filter_map(|origin| Some(origin.key?.len())).collect();
    assert_eq!(lengths, ["http://blake3-".len() + 64; 2]);
}

#[tokio::test(start_paused = true)]
async fn least_recently_used_origins_are_evicted() {
    let preset = build_preset();
    let active_origins = Vec::from_iter((0..20).map(|index| format!("http://api-{index}.test")));
    for round in 0..6 {
        for origin in &active_origins {
            send_request(&preset, origin).await.unwrap();
        }
        for host in 0..1000 {
            send_request(&preset, &format!("http://host-{round}-{host}.test/")).await.unwrap();
        }
    }
    for origin in &active_origins {
        let call_counts =
            Vec::from_iter(list_routes(&preset, origin).iter().map(|route| route.calls));
        assert_eq!(call_counts, [6], "{origin}");
    }
}
