//! What an engineer on call needs: a live page, Prometheus metrics, and controls that work at once.
//!
//! It calls two loopback backends, which the page's switches can break. In a real service, keep
//! these routes on a private port.

mod backend;
mod dependency;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::response::Html;
use axum::routing::{get, post};
use axum::{Json, Router};
use clap::Parser;
use http::StatusCode;
use metrics_exporter_prometheus::PrometheusBuilder;
use tower_keel::BoxError;

use self::backend::Condition;
use self::dependency::Dependency;

#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "127.0.0.1:9090")]
    listen: SocketAddr,
}

type All = State<Arc<BTreeMap<&'static str, Dependency>>>;
type Reply = Result<String, (StatusCode, String)>;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let listener = tokio::net::TcpListener::bind(Args::parse().listen).await?;
    let prometheus = PrometheusBuilder::new().install_recorder()?;
    let upkeep = prometheus.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            upkeep.run_upkeep();
        }
    });

    let mut dependencies = BTreeMap::new();
    for (name, paths) in [("prices", &["/quote", "/history"][..]), ("stock", &["/count"])] {
        dependencies.insert(name, Dependency::start(name, paths).await?);
    }
    let app = Router::new()
        .route("/", get(Html(include_str!("page.html"))))
        .route("/metrics", get(async move || prometheus.render()))
        .route(
            "/keel",
            get(async |all: All| Json(Vec::from_iter(all.values().map(Dependency::view)))),
        )
        .route("/keel/{name}/breaker/{order}", post(order_breaker))
        .route("/keel/{name}/settings", post(reload_settings))
        .route("/fault/{name}/{path}/{condition}", post(set_condition))
        .with_state(Arc::new(dependencies));
    println!("http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app).await?)
}

fn not_found(what: &str) -> (StatusCode, String) {
    (StatusCode::NOT_FOUND, format!("there is no {what}"))
}

async fn order_breaker(all: All, Path((name, order)): Path<(String, String)>) -> Reply {
    let breaker = all.get(&*name).ok_or(not_found(&name))?.keel.breaker();
    match order.as_str() {
        "open" => breaker.force_open(),
        "close" => breaker.close(),
        "observe" => breaker.metrics_only(),
        _ => return Err(not_found(&order)),
    }
    Ok(String::new())
}

async fn reload_settings(all: All, Path(name): Path<String>, toml: String) -> Reply {
    let keel = &all.get(&*name).ok_or(not_found(&name))?.keel;
    let reload = || -> Result<_, BoxError> { Ok(keel.reload(toml::from_str(&toml)?)?) };
    reload().map_err(|error| (StatusCode::UNPROCESSABLE_ENTITY, error.to_string()))?;
    Ok(keel.explain().to_string())
}

async fn set_condition(
    all: All,
    Path((name, path, condition)): Path<(String, String, Condition)>,
) -> Reply {
    let routes = &all.get(&*name).ok_or(not_found(&name))?.routes;
    routes.get(&*format!("/{path}")).ok_or(not_found(&path))?.set(condition);
    Ok(String::new())
}
