//! Per-route settings.

use keel_tests::messages::{RequestExt, request, scripted_backend};
use keel_tests::{call, measure_duration, ms};
use tower_keel::preset::ClientSettings;
use tower_keel::{CallOptions, ErrorKind, Keel, RateLimitSettings, RouteSettings};

const FILE: &str = r#"
    deadline = "2s"
    routes."/reports/{id}".deadline = "1m"
    routes."GET /reports/latest" = { attempts = 1, rate_limit.calls = 2 }
    routes."/export".limit = 1
"#;

fn in_code() -> ClientSettings {
    let route_settings = RouteSettings::default;
    let keel = Keel::http()
        .deadline(ms(2000))
        .route("/reports/{id}", route_settings().deadline(ms(60_000)))
        .route(
            "GET /reports/latest",
            route_settings().attempts(1).rate_limit(RateLimitSettings::default().calls(2)),
        )
        .route("/export", route_settings().limit(1));
    keel.build().unwrap().handle().settings()
}

#[tokio::test(start_paused = true)]
async fn client_route_overrides() {
    for settings in [in_code(), toml::from_str(FILE).unwrap()] {
        let keel = Keel::http().with(settings).build().unwrap();
        let (stalled, (failing, _)) =
            (keel.layer(scripted_backend(["hang"]).0), scripted_backend(["503"]));
        assert_eq!(
            measure_duration(call(&stalled, request("POST", "/reports/7?all"))).await.1,
            ms(60_000)
        );
        assert_eq!(measure_duration(call(&stalled, request("POST", "/reports"))).await.1, ms(2000));
        let (_, second) = tokio::join!(
            call(&stalled, request("POST", "/export")),
            call(&stalled, request("POST", "/export"))
        );
        assert_eq!(second.unwrap_err().kind(), ErrorKind::BulkheadFull);

        let (client, latest) = (keel.layer(failing.clone()), || request("GET", "/reports/latest"));
        for _ in 0..2 {
            call(&client, latest()).await.unwrap();
        }
        assert_eq!(call(&client, latest()).await.unwrap_err().kind(), ErrorKind::RateLimited);
        assert_eq!(failing.call_count(), 2);
        call(&client, request("GET", "/other").with(CallOptions::new().attempts(4))).await.unwrap();
        assert_eq!(failing.call_count(), 6);
    }
}

#[tokio::test(start_paused = true)]
async fn server_route_overrides() {
    let file =
        r#"routes."POST /login" = { deadline = "1s", rate_limit = { calls = 1, per = "1m" } }"#;
    let server = Keel::server()
        .with(toml::from_str(file).unwrap())
        .build()
        .unwrap()
        .layer(scripted_backend(["hang"]).0);
    for (method, status, time) in [("POST", 504, 1000), ("POST", 429, 0), ("GET", 504, 30_000)] {
        let (response, elapsed) = measure_duration(call(&server, request(method, "/login"))).await;
        assert_eq!((response.unwrap().status().as_u16(), elapsed), (status, ms(time)));
    }
    let error =
        Keel::server().route("/login", RouteSettings::default().attempts(2)).build().unwrap_err();
    assert_eq!(error.field(), r#"routes."/login".attempts"#);
}
