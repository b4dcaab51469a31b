//! The three clients against a healthy nginx that closes connections in normal operation.

mod server;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use keel_examples::pay::Order;
use keel_examples::pay::payments_client::PaymentsClient;
use keel_tests::loopback::{Version, hyper_client};
use keel_tests::messages::request;
use keel_tests::ms;
use rustls::crypto::ring;
use rustls::{ClientConfig, RootCertStore};
use server::Nginx;
use tokio::time::sleep;
use tonic::transport::Endpoint;
use tower::{BoxError, Service, ServiceExt};
use tower_keel::Keel;
use tower_keel::preset::HttpPreset;

const DEFAULT_IDLE: Duration = ms(75_000);
const SHORT_IDLE: Duration = ms(30);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Read,
    KeyedWrite,
    Write,
    /// The same write, through the same client with no middleware.
    BareWrite,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum CloseTrigger {
    RequestLimit,
    Reloads,
    IdleCloses,
}

/// Sends one request with the given ID, and reads the whole response.
type Caller = Arc<dyn Fn(String) -> BoxFuture<'static, Result<(), BoxError>> + Send + Sync>;

fn preset(kind: Kind) -> HttpPreset {
    let keel =
        if kind == Kind::KeyedWrite { Keel::http().idempotency_keys() } else { Keel::http() };
    keel.build().unwrap()
}

fn http_request<B: From<&'static str>>(kind: Kind, origin: &str, id: &str) -> Request<B> {
    match kind {
        Kind::Read => Request::get(origin).body("".into()).unwrap(),
        _ => Request::post(origin).header("write", id).body("order".into()).unwrap(),
    }
}

fn make_caller<S, R>(client: S, kind: Kind, origin: String) -> Caller
where
    S: Service<Request<Body>, Response = Response<R>, Future: Send> + Clone + Send + Sync + 'static,
    S::Error: std::error::Error + Send + Sync,
    R: http_body::Body<Data: Send, Error: std::error::Error + Send + Sync> + Send + 'static,
{
    Arc::new(move |id| {
        let call = client.clone().oneshot(http_request(kind, &origin, &id));
        async move {
            let response = call.await?;
            assert_eq!(response.status(), 200);
            Ok(response.collect().await.map(drop)?)
        }
        .boxed()
    })
}

fn hyper<C>(client: Client<C, Body>, kind: Kind, origin: &str) -> Caller
where
    C: hyper_util::client::legacy::connect::Connect + Clone + Send + Sync + 'static,
{
    match kind {
        Kind::BareWrite => make_caller(client, kind, origin.into()),
        _ => make_caller(preset(kind).layer(client), kind, origin.into()),
    }
}

#[allow(deprecated, reason = "a test on loopback needs no post-quantum key exchange")]
fn tls_client(roots: RootCertStore) -> Client<HttpsConnector<HttpConnector>, Body> {
    let config = ClientConfig::builder_with_provider(ring::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap();
    let config = config.with_root_certificates(roots).with_no_client_auth();
    let connector =
        HttpsConnectorBuilder::new().with_tls_config(config).https_only().enable_http2();
    Client::builder(TokioExecutor::new()).http2_only(true).build(connector.build())
}

fn reqwest(builder: reqwest::ClientBuilder, kind: Kind, origin: &str) -> Caller {
    let (builder, origin) = (builder.no_proxy(), origin.to_owned());
    let request =
        move |id: String| http_request::<reqwest::Body>(kind, &origin, &id).try_into().unwrap();
    let read = async |response: reqwest::Response| {
        Ok(response.error_for_status()?.bytes().await.map(drop)?)
    };
    if kind == Kind::BareWrite {
        let client = builder.build().unwrap();
        return Arc::new(move |id| {
            client.execute(request(id)).then(async move |sent| read(sent?).await).boxed()
        });
    }
    let client = preset(kind).reqwest(builder, Default::default()).unwrap();
    Arc::new(move |id| {
        let (client, request) = (client.clone(), request(id));
        async move { read(client.execute(request).await?).await }.boxed()
    })
}

fn tonic(kind: Kind, origin: &str) -> Caller {
    macro_rules! over {
        ($channel:expr) => {{
            let client = PaymentsClient::new($channel);
            Arc::new(move |id: String| {
                let (mut client, mut order) =
                    (client.clone(), tonic::Request::new(Order::default()));
                async move {
                    if kind == Kind::Read {
                        return Ok(client.get(order).await.map(drop)?);
                    }
                    order.metadata_mut().insert("write", id.parse()?);
                    Ok(client.charge(order).await.map(drop)?)
                }
                .boxed()
            })
        }};
    }
    let channel = Endpoint::try_from(origin.to_owned()).unwrap().connect_lazy();
    let keyed = (kind == Kind::KeyedWrite).then_some("/pay.Payments/Charge");
    let keel = Keel::grpc().idempotent(["/pay.Payments/Get"]).keyed(keyed).build().unwrap();
    if kind == Kind::BareWrite { over!(channel) } else { over!(keel.layer(channel)) }
}

/// Returns the errors of the failed calls, and the total call count.
async fn run_calls(
    nginx: &Nginx,
    close_trigger: CloseTrigger,
    caller: Caller,
) -> (Vec<BoxError>, usize) {
    let (callers, rounds) = match close_trigger {
        CloseTrigger::RequestLimit => (300, 10),
        CloseTrigger::Reloads => (30, 40),
        CloseTrigger::IdleCloses => (10, 20),
    };
    let run = |call_index| {
        let caller = caller.clone();
        tokio::spawn(async move {
            let mut errors = Vec::new();
            for round in 0..rounds {
                errors.extend(caller(format!("{call_index}.{round}")).await.err());
                match close_trigger {
                    CloseTrigger::RequestLimit => {}
                    CloseTrigger::Reloads => sleep(ms(10)).await,
                    // Successive rounds sweep the send time from just before the close to just after it.
                    CloseTrigger::IdleCloses => sleep(SHORT_IDLE - ms(2) + ms(round) / 5).await,
                }
            }
            errors
        })
    };
    let reloading = async {
        for _ in (0..3).filter(|_| close_trigger == CloseTrigger::Reloads) {
            sleep(ms(120)).await;
            nginx.reload();
        }
    };
    let (errors, ()) = tokio::join!(join_all((0..callers).map(run)), reloading);
    (errors.into_iter().flat_map(Result::unwrap).collect(), callers * rounds as usize)
}

async fn check(name: &str, client: impl Fn(&Nginx, Kind) -> Caller) {
    for close_trigger in
        [CloseTrigger::RequestLimit, CloseTrigger::Reloads, CloseTrigger::IdleCloses]
    {
        let nginx = Nginx::start(if close_trigger == CloseTrigger::IdleCloses {
            SHORT_IDLE
        } else {
            DEFAULT_IDLE
        })
        .await;
        for kind in [Kind::Read, Kind::KeyedWrite, Kind::Write, Kind::BareWrite] {
            let (errors, calls) = run_calls(&nginx, close_trigger, client(&nginx, kind)).await;
            let repeated = nginx.take_runs().into_values().filter(|&runs| runs > 1).count();
            let context =
                format!("{name}, {close_trigger:?}, {kind:?}: lost {} of {calls}", errors.len());
            match kind {
                Kind::Read | Kind::KeyedWrite => {
                    assert!(errors.is_empty(), "{context}: {:?}", errors[0])
                }
                Kind::Write | Kind::BareWrite => println!("{context}"),
            }
            assert!(
                repeated == 0 || kind == Kind::BareWrite,
                "{context}; writes executed twice: {repeated}"
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs nginx: use tests/run"]
async fn nginx_hyper_connection_close_safety() {
    check("hyper on HTTP/1.1", |nginx, kind| {
        hyper(hyper_client(Version::Http1), kind, &nginx.http1)
    })
    .await;
    check("hyper on HTTP/2 with TLS", |nginx, kind| {
        let mut roots = RootCertStore::empty();
        roots.add(nginx.certificate.clone()).unwrap();
        hyper(tls_client(roots), kind, &nginx.tls)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs nginx: use tests/run"]
async fn nginx_reqwest_connection_close_safety() {
    let builder = reqwest::Client::builder;
    check("reqwest on HTTP/1.1", |nginx, kind| reqwest(builder(), kind, &nginx.http1)).await;
    check("reqwest on HTTP/2", |nginx, kind| {
        reqwest(builder().http2_prior_knowledge(), kind, &nginx.http2)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs nginx: use tests/run"]
async fn nginx_tonic_connection_close_safety() {
    check("tonic", |nginx, kind| tonic(kind, &nginx.http2)).await;
}

#[tokio::test]
#[ignore = "needs nginx: use tests/run"]
async fn nginx_untrusted_certificate_not_retried() {
    let nginx = Nginx::start(DEFAULT_IDLE).await;
    let client = preset(Kind::Read).layer(tls_client(RootCertStore::empty()));
    let error = client.oneshot(request("GET", &nginx.tls)).await.unwrap_err();
    assert!(matches!(error.find(), Some(rustls::Error::InvalidCertificate(_))), "{error:?}");
    assert_eq!((error.attempts(), error.may_have_run()), (1, false));
}
