//! An API gateway in front of a REST API, a streaming API, three gRPC replicas and a database.
//! Each dependency has a preset of its own, so the handlers hold no retries, timers or tokens.
//!
//! ```sh
//! cargo run --example gateway --all-features
//! ```

mod backends;

use std::time::Duration;

use axum::extract::{Path, State};
use axum::{Router, body::Body, http::StatusCode, routing::get, routing::post};
use keel_examples::pay::{Order, payments_client::PaymentsClient};
use sqlx::SqlitePool;
use tower_keel::preset::{CallPreset, GrpcService};
use tower_keel::reqwest::Client;
use tower_keel::{BearerToken, BoxError, Error, Keel, RouteSettings};

const DEADLINE: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Api {
    client: Client,
    origin: String,
}

#[derive(Clone)]
struct Database {
    keel: CallPreset<sqlx::Error>,
    pool: SqlitePool,
}

type Payments = PaymentsClient<GrpcService>;

fn accounts(origin: String) -> Result<Api, BoxError> {
    let url = format!("{origin}/token");
    // The API authenticates before it acts, so a request that gets 401 is safe to send again.
    let token =
        BearerToken::new(move || log_in(url.clone())).for_origin(&origin).retry_unauthorized();
    let keel = Keel::http().name("accounts").deadline(DEADLINE).bearer_token(token).build()?;
    Ok(Api { client: keel.reqwest(reqwest::Client::builder(), Default::default())?, origin })
}

async fn log_in(url: String) -> Result<(String, Duration), BoxError> {
    let token = reqwest::Client::new().post(url).send().await?.error_for_status()?.text().await?;
    Ok((token, Duration::from_hours(1)))
}

async fn profile(State(api): State<Api>) -> Result<String, Error> {
    let response = api.client.get(format!("{}/profile", api.origin)).send().await?;
    Ok(response.error_for_status()?.text().await?)
}

fn completions(origin: String) -> Result<Api, BoxError> {
    // The response body outlasts the deadline, which for a streaming call ends at the response head.
    let streams = RouteSettings::default().streaming(true);
    let keel = Keel::http()
        .name("completions")
        .deadline(DEADLINE)
        .route("/completions", streams)
        .build()?;
    Ok(Api { client: keel.reqwest(reqwest::Client::builder(), Default::default())?, origin })
}

async fn complete(State(api): State<Api>, prompt: String) -> Result<Body, Error> {
    let response =
        api.client.post(format!("{}/completions", api.origin)).body(prompt).send().await?;
    Ok(Body::from_stream(response.error_for_status()?.bytes_stream()))
}

fn payments(replicas: [String; 3]) -> Result<Payments, BoxError> {
    let keel = Keel::grpc().name("payments").deadline(DEADLINE).endpoints(replicas);
    // Every gRPC call is a POST, so the preset must be told which methods are idempotent.
    Ok(PaymentsClient::new(keel.reads(["/pay.Payments/Get"]).build()?.channel()))
}

async fn payment(
    State(mut api): State<Payments>,
    Path(amount): Path<u64>,
) -> Result<String, Error> {
    let reply = api.get(Order { amount, ..Order::default() }).await?;
    Ok(reply.into_inner().amount.to_string())
}

fn database(pool: SqlitePool) -> Result<Database, BoxError> {
    let is_transient =
        |error: &sqlx::Error| matches!(error, sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut);
    Ok(Database { keel: Keel::call(is_transient).name("stock").deadline(DEADLINE).build()?, pool })
}

async fn stock(
    State(db): State<Database>,
    Path(item): Path<String>,
) -> Result<(StatusCode, String), Error> {
    let query = || sqlx::query_scalar("SELECT count FROM stock WHERE item = ?").bind(&item);
    // `fetch_one` would make a missing row an error, which `?` turns into a 502.
    let count: Option<u32> = db.keel.read(|| query().fetch_optional(&db.pool)).await?;
    Ok(match count {
        Some(count) => (StatusCode::OK, format!("{count} in stock")),
        None => (StatusCode::NOT_FOUND, "no such item".into()),
    })
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let accounts = accounts(backends::accounts().await?)?;
    let completions = completions(backends::completions().await?)?;
    let payments = payments(backends::payments().await?)?;
    let database = database(backends::stock().await?)?;
    let app = Router::new()
        .route("/profile", get(profile).with_state(accounts))
        .route("/complete", post(complete).with_state(completions))
        .route("/payments/{amount}", get(payment).with_state(payments))
        .route("/stock/{item}", get(stock).with_state(database))
        // At a public edge, a caller's header must not set a handler's timeout.
        .layer(Keel::server().ignore_deadline_headers().build()?);
    let gateway = keel_examples::serve(app).await?;

    // The caller is plain reqwest, so every recovery below is the gateway's.
    let caller = reqwest::Client::new();
    let get = |path: &str| caller.get(format!("{gateway}{path}"));

    show("first token", get("/profile")).await?;
    show("revoked token", get("/profile")).await?;
    show("slow stream", caller.post(format!("{gateway}/complete")).body("A keel")).await?;

    // Any one call may miss the dead replica, so make many. All of them must succeed.
    for _ in 0..50 {
        get("/payments/120").send().await?.error_for_status()?;
    }
    show("dead replica", get("/payments/120")).await?;
    show("row", get("/stock/rope")).await?;
    show("no row", get("/stock/anchor")).await
}

async fn show(label: &str, request: reqwest::RequestBuilder) -> Result<(), BoxError> {
    let response = request.send().await?;
    println!("{label:<13}  {}  {}", response.status().as_u16(), response.text().await?);
    Ok(())
}
