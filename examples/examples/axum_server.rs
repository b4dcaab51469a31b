//! An axum server whose handler calls another service. Its deadline propagates to that call.

use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::routing::get;
use http::{Request, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tower_keel::preset::HttpService;
use tower_keel::{BoxError, Error, Keel};

#[derive(Clone)]
struct Prices {
    client: HttpService<Client<HttpConnector, Body>>,
    uri: Uri,
}

async fn quote(State(Prices { client, uri }): State<Prices>) -> Result<Body, Error> {
    let request = Request::get(uri).body(Body::empty())?;
    Ok(Body::new(client.request(request).await?))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let client = Keel::http().build()?.layer(Client::builder(TokioExecutor::new()).build_http());
    let app = Router::new()
        .route("/quote", get(quote))
        .route("/hang", get(std::future::pending::<()>))
        .layer(Keel::server().timeout(Duration::from_secs(1)).build()?)
        .with_state(Prices { client, uri: keel_examples::flaky_price().await?.parse()? });

    let origin = keel_examples::serve(app).await?;
    for path in ["/quote", "/hang"] {
        let response = reqwest::get(format!("{origin}{path}")).await?;
        println!("{path}: {} {}", response.status().as_u16(), response.text().await?);
    }
    Ok(())
}
