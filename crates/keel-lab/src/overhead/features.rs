//! The HTTP preset with each of its options, and on requests of other shapes.

use std::time::Duration;

use http::{HeaderValue, Uri};
use metrics_exporter_prometheus::PrometheusBuilder;
use tower::Layer;
use tower_keel::preset::{ClientBuilder, HttpOptions};
use tower_keel::{BearerToken, FaultLayer, Keel, RateLimitSettings, RouteSettings, telemetry};

use super::KEEL;
use super::presets::typical_request;
use super::stub::{Request, Stub};
use super::suite::Suite;
use super::work::calls_with;

pub fn add(suite: &mut Suite) {
    let recorder = PrometheusBuilder::new().install_recorder().expect("the first recorder");
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(Duration::from_secs(1));
            recorder.run_upkeep();
        }
    });
    tracing_subscriber::util::SubscriberInitExt::init(tracing_subscriber::registry());

    let own_routes = |count| {
        let pattern = |index| format!("GET /other{index}/{{id}}");
        let patterns = (1..count).map(pattern).chain(["GET /shops/{id}/prices".to_owned()]);
        patterns.fold(Keel::http(), |keel, pattern| {
            keel.route(pattern, RouteSettings::default().attempts(2))
        })
    };
    let replicas = |count| {
        Keel::http().endpoints((0..count).map(|index| format!("http://replica{index}.test")))
    };
    let token = BearerToken::new(async || Ok(("token".to_owned(), Duration::MAX)));
    for (name, keel) in [
        ("defaults", Keel::http()),
        ("metrics", Keel::http().listen(telemetry::metrics)),
        ("spans", Keel::http().spans()),
        ("hedge", Keel::http().hedge(Duration::from_secs(1))),
        ("ride-out", Keel::http().ride_out(Duration::from_secs(1))),
        ("rate-limit", Keel::http().rate_limit(RateLimitSettings::default().calls(1_000_000_000))),
        ("buffered", Keel::http().buffered(1 << 20)),
        ("prepare", Keel::http().prepare(async |attempt| Ok(attempt))),
        ("token", Keel::http().bearer_token(token.for_origin("http://backend.test"))),
        ("1-route", own_routes(1)),
        ("200-routes", own_routes(200)),
        ("3-replicas", replicas(3)),
        ("300-replicas", replicas(300)),
    ] {
        add_case(suite, name, keel, typical_request());
    }

    let mut long = typical_request();
    *long.uri_mut() = Uri::from_static(
        "http://backend.test/v2/shops/81723/orders/9f8c1a2b3c4d5e6f7a8b/lines?page=3",
    );
    add_case(suite, "long-path", Keel::http(), long.clone());
    long.headers_mut()
        .insert("authorization", HeaderValue::from_bytes(&[b'x'; 4096]).expect("text"));
    add_case(suite, "long-path-and-token", Keel::http(), long);

    let request = typical_request();
    let keel = Keel::http().build().expect("valid defaults");
    suite.add("with-faults-off", KEEL, || {
        calls_with(keel.layer(FaultLayer::http(0).layer(Stub::Pending)), move || request.clone())
    });
}

fn add_case(suite: &mut Suite, name: &str, keel: ClientBuilder<HttpOptions>, request: Request) {
    suite.add(&format!("with-{name}"), KEEL, || {
        calls_with(keel.build().expect("valid settings").layer(Stub::Pending), move || {
            request.clone()
        })
    });
}
