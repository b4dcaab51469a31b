//! A payments server with a ledger, behind a network that fails.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, State};
use axum::response::IntoResponse;
use axum::routing::post;
use http::{Request, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::net::TcpListener;
use tokio::time::sleep;
use tower::ServiceExt;
use tower_keel::{BoxError, IdempotencyLayer, Keel, MemoryStore, Scope};

const STALL: Duration = Duration::from_secs(1);

pub struct Ledger {
    /// How often each order was charged.
    pub charges: HashMap<usize, u32>,
    pub requests: usize,
    dice: StdRng,
}

type Books = Arc<Mutex<Ledger>>;

pub struct Payments {
    origin: String,
    books: Books,
}

impl Payments {
    pub async fn plain() -> Result<Self, BoxError> {
        Self::serve(Router::new().route("/charges/{order}", post(charge))).await
    }

    pub async fn with_keel() -> Result<Self, BoxError> {
        let once_a_key = IdempotencyLayer::new(MemoryStore::new(), Scope::single_tenant());
        let app = Router::new().route("/charges/{order}", post(charge).layer(once_a_key));
        Self::serve(app.layer(Keel::server().build()?)).await
    }

    pub fn request_for(&self, order: usize) -> Request<String> {
        let request = Request::post(format!("{}/charges/{order}", self.origin));
        request.body(r#"{"amount": 120}"#.into()).expect("the URL is valid")
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.books.lock().unwrap()
    }

    async fn serve(app: Router<Books>) -> Result<Self, BoxError> {
        let ledger =
            Ledger { charges: HashMap::new(), requests: 0, dice: StdRng::seed_from_u64(1) };
        let books = Arc::new(Mutex::new(ledger));
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let payments =
            Self { origin: format!("http://{}", listener.local_addr()?), books: books.clone() };
        let app = app.with_state(books.clone());
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (app, books) = (app.clone(), books.clone());
                let service =
                    service_fn(move |request| unreliably(app.clone(), books.clone(), request));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
            }
        });
        Ok(payments)
    }
}

/// Charges, and then stalls 2% of the time.
async fn charge(State(books): State<Books>, Path(order): Path<usize>) -> StatusCode {
    let stalls = {
        let mut ledger = books.lock().unwrap();
        *ledger.charges.entry(order).or_default() += 1;
        ledger.dice.random_bool(0.02)
    };
    sleep(if stalls { STALL } else { Duration::from_millis(10) }).await;
    StatusCode::CREATED
}

/// Rejects 4% of requests with 503, and drops the response to another 4%.
async fn unreliably(
    app: Router,
    books: Books,
    request: Request<hyper::body::Incoming>,
) -> Result<axum::response::Response, BoxError> {
    let roll = {
        let mut ledger = books.lock().unwrap();
        ledger.requests += 1;
        ledger.dice.random_range(0..100)
    };
    if roll < 4 {
        return Ok(StatusCode::SERVICE_UNAVAILABLE.into_response());
    }
    let response = app.oneshot(request).await?;
    // hyper closes the connection when its service fails.
    if roll < 8 { Err("connection dropped".into()) } else { Ok(response) }
}
