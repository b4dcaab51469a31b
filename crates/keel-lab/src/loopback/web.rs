//! HTTP/1.1 calls to an axum server that echoes. They are PUTs, so a client buffers them for a retry.

use axum::Router;
use bytes::{Buf, Bytes};
use http::{Request, Response, Uri};
use http_body::Body;
use http_body_util::{BodyExt, Full};
use reqwest::redirect::Policy;
use tower::{BoxError, ServiceExt};
use tower_keel::Keel;

use super::comparison::{Comparison, Exchange};
use crate::failure::require_success;
use crate::peers::Shareable;
use crate::sockets::{self, serve};

pub fn hyper_client(body: &Bytes) -> anyhow::Result<Comparison> {
    let uri = serve(create_echo_router())?;
    let keel = Keel::http().build()?.layer(sockets::hyper_client());
    Ok(Comparison([put(sockets::hyper_client(), uri.clone(), body), put(keel, uri, body)]))
}

pub fn axum_server(body: &Bytes) -> anyhow::Result<Comparison> {
    compare_servers(
        [create_echo_router(), create_echo_router().layer(Keel::server().build()?)],
        body,
    )
}

/// Two identical sides, to measure the noise.
pub fn control(body: &Bytes) -> anyhow::Result<Comparison> {
    compare_servers([create_echo_router(), create_echo_router()], body)
}

pub fn reqwest_client(body: &Bytes) -> anyhow::Result<Comparison> {
    let url: reqwest::Url = serve(create_echo_router())?.to_string().parse()?;
    let builder = || reqwest::Client::builder().no_proxy();
    let bare = (builder().build()?, url.clone(), body.clone());
    let keel = (Keel::http().build()?.reqwest(builder(), Policy::default())?, url, body.clone());
    Ok(Comparison([
        Exchange::new(bare, body.len(), async |(client, url, body)| {
            count_bytes(Response::from(client.put(url).body(body).send().await?)).await
        }),
        Exchange::new(keel, body.len(), async |(client, url, body)| {
            count_bytes(Response::from(client.put(url).body(body).send().await?)).await
        }),
    ]))
}

pub fn reqwest_middleware(body: &Bytes) -> anyhow::Result<Comparison> {
    let url: reqwest::Url = serve(create_echo_router())?.to_string().parse()?;
    let builder = || {
        reqwest::Client::builder().no_proxy().build().map(reqwest_middleware::ClientBuilder::new)
    };
    let clients = [builder()?.build(), builder()?.with(Keel::http().build()?).build()];
    Ok(Comparison(clients.map(|client| {
        Exchange::new(
            (client, url.clone(), body.clone()),
            body.len(),
            async |(client, url, body)| {
                count_bytes(Response::from(client.put(url).body(body).send().await?)).await
            },
        )
    })))
}

fn create_echo_router() -> Router {
    Router::new().route("/", axum::routing::put(async |body: Bytes| body))
}

fn compare_servers(apps: [Router; 2], body: &Bytes) -> anyhow::Result<Comparison> {
    let [bare, keel] = apps.map(serve);
    Ok(Comparison([bare?, keel?].map(|uri| put(sockets::hyper_client(), uri, body))))
}

fn put<S, B>(client: S, uri: Uri, body: &Bytes) -> Exchange
where
    S: Shareable<Request<Full<Bytes>>, Response = Response<B>>,
    S::Error: std::error::Error + Sync,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    let body = body.clone();
    Exchange::new(client, body.len(), move |client| {
        let request = Request::put(&uri).body(Full::new(body.clone()));
        async move { count_bytes(client.oneshot(request?).await?).await }
    })
}

async fn count_bytes<B>(response: Response<B>) -> anyhow::Result<usize>
where
    B: Body<Error: Into<BoxError>> + Unpin,
{
    require_success(&response)?;
    drain(response.into_body()).await
}

/// Reads a body to its end without copying it, and returns its length.
pub async fn drain(mut body: impl Body<Error: Into<BoxError>> + Unpin) -> anyhow::Result<usize> {
    let mut length = 0;
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| anyhow::Error::from_boxed(error.into()))?;
        length += frame.data_ref().map_or(0, Buf::remaining);
    }
    Ok(length)
}
