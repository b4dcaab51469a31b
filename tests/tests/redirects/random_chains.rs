//! Random redirect chains over three origins, through every client.

use std::sync::{Arc, Mutex};

use http::{Method, Request};
use keel_tests::call;
use keel_tests::loopback::{Version, hyper_client};
use keel_tests::messages::{RecordedRequest, request};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use reqwest::redirect::Policy;
use tower::Layer;
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_keel::Error;

use crate::*;

const CHAIN_COUNT: u64 = 120;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Client {
    Hyper,
    OuterFollower,
    InnerFollower,
    Reqwest,
    ReqwestPolicy,
    Middleware,
    MiddlewarePolicy,
}

/// Request `index` goes to path `/{index}`. The caller addresses origin 0, which alone honours keys.
#[derive(Clone, Debug, Default)]
struct Chain {
    method: Method,
    is_keyed: bool,
    is_signed: bool,
    has_endpoints: bool,
    /// The status and the URL of each redirect.
    redirects: Vec<(u16, String)>,
    /// `None` closes the connection.
    final_status: Option<u16>,
}

impl Chain {
    fn generate(seed: u64, origins: &[String]) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut redirects = Vec::new();
        for index in 1..=rng.random_range(0..4) {
            let status = *[301, 302, 303, 307, 307, 308].choose(&mut rng).unwrap();
            redirects.push((status, format!("{}/{index}", origins.choose(&mut rng).unwrap())));
        }
        if !redirects.is_empty() && rng.random_bool(0.3) {
            // It ends with a GET of the very URL that the caller addressed.
            redirects.push((303, format!("{}/0", origins[0])));
        }
        Self {
            method: [Method::POST, Method::PATCH].choose(&mut rng).unwrap().clone(),
            is_keyed: rng.random_bool(0.7),
            is_signed: rng.random_bool(0.5),
            has_endpoints: rng.random_bool(0.3),
            redirects,
            final_status: *[Some(200), Some(401), Some(503), None].choose(&mut rng).unwrap(),
        }
    }

    fn respond(&self, request: &RecordedRequest) -> Option<Response<Body>> {
        let index: usize = request.head.uri.path()[1..].parse().unwrap();
        let has_returned = index == 0 && request.head.method == Method::GET;
        let response = match self.redirects.get(index) {
            Some((status, url)) if !has_returned => {
                Response::builder().status(*status).header("location", url)
            }
            _ => Response::builder().status(self.final_status?),
        };
        Some(response.body(Body::empty()).unwrap())
    }

    /// Returns the error, if there is no response.
    async fn send(&self, client: Client, origin: &str) -> Option<Error> {
        let mut builder = create_builder().bearer_token(create_token().for_any_origin());
        if self.is_keyed {
            builder = builder.idempotency_keys();
        }
        if self.is_signed {
            builder = add_signing(builder);
        }
        if self.has_endpoints {
            builder = builder.endpoints([origin]);
        }
        if matches!(client, Client::Hyper | Client::Reqwest | Client::Middleware) {
            builder = builder.follow_redirects(10);
        }
        let url = format!("{origin}/0");
        let request = request(self.method.as_str(), &url);
        let hyper = hyper_client::<Body>(Version::Http1);
        match client {
            Client::Hyper => call(&builder.build().unwrap().layer(hyper), request).await.err(),
            Client::OuterFollower => {
                let layers = (FollowRedirectLayer::new(), builder.build().unwrap());
                call(&layers.layer(hyper), request).await.err()
            }
            Client::InnerFollower => {
                let layers = (builder.build().unwrap(), FollowRedirectLayer::new());
                call(&layers.layer(hyper), request).await.err()
            }
            Client::Reqwest | Client::ReqwestPolicy => {
                let request = build_reqwest(builder).request(self.method.clone(), url);
                request.body("order").send().await.err()
            }
            Client::Middleware | Client::MiddlewarePolicy => {
                let policy =
                    if client == Client::Middleware { Policy::none() } else { Policy::default() };
                let reqwest = create_reqwest_builder().redirect(policy);
                let client = build_middleware(builder.build().unwrap(), reqwest);
                match client.request(self.method.clone(), url).body("order").send().await.err()? {
                    reqwest_middleware::Error::Middleware(error) => Some(error.downcast().unwrap()),
                    error => panic!("{error}"),
                }
            }
        }
    }
}

async fn check_chains(client: Client) {
    let current_chain = Arc::new(Mutex::new(Chain::default()));
    let log = Arc::new(Mutex::new(Vec::new()));
    let mut origins = Vec::new();
    for origin_index in 0..3 {
        let current_chain = current_chain.clone();
        let log = log.clone();
        let backend = Backend::new(move |_, request: Request<Body>| {
            let chain = current_chain.lock().unwrap().clone();
            let log = log.clone();
            async move {
                let request = RequestLog::default().read(request).await?;
                let response = chain.respond(&request);
                log.lock().unwrap().push((origin_index, request));
                Ok(response.ok_or("the connection is closed")?)
            }
        });
        origins.push(serve(&backend).await);
    }

    let mut cross_origin_count = 0;
    let mut signed_count = 0;
    for seed in 0..CHAIN_COUNT {
        let chain = Chain::generate(seed, &origins);
        *current_chain.lock().unwrap() = chain.clone();
        let error = chain.send(client, &origins[0]).await;
        let requests = std::mem::take(&mut *log.lock().unwrap());
        let context = format!("seed {seed}: {chain:?}");

        if let Some(error) = error {
            assert_eq!(error.may_have_run(), !requests.is_empty(), "{context}");
        }
        let mut written_paths = Vec::new();
        for (origin_index, request) in &requests {
            let is_deduplicated = *origin_index == 0 && request.header("idempotency-key").is_some();
            if !request.head.method.is_safe() && !is_deduplicated {
                let path = request.head.uri.path();
                assert!(!written_paths.contains(&path), "{path} was written twice; {context}");
                written_paths.push(path);
            }
            if *origin_index != 0 {
                cross_origin_count += 1;
                assert_eq!(request.header("authorization"), None, "{context}");
                assert_eq!(request.header("x-signature"), None, "{context}");
            }
            signed_count += usize::from(request.header("x-signature").is_some());
        }
        if let Some((_, first_request)) = requests.first() {
            assert_eq!(first_request.header("authorization"), Some("Bearer secret"), "{context}");
        }
    }
    assert_eq!(cross_origin_count == 0, client == Client::Middleware);
    let rejects_signing = matches!(client, Client::InnerFollower | Client::MiddlewarePolicy);
    assert_eq!(signed_count == 0, rejects_signing);
}

#[tokio::test]
async fn hyper() {
    check_chains(Client::Hyper).await;
}

#[tokio::test]
async fn hyper_with_outer_follower() {
    check_chains(Client::OuterFollower).await;
}

#[tokio::test]
async fn hyper_with_inner_follower() {
    check_chains(Client::InnerFollower).await;
}

#[tokio::test]
async fn reqwest() {
    check_chains(Client::Reqwest).await;
}

#[tokio::test]
async fn reqwest_with_policy() {
    check_chains(Client::ReqwestPolicy).await;
}

#[tokio::test]
async fn middleware() {
    check_chains(Client::Middleware).await;
}

#[tokio::test]
async fn middleware_with_policy() {
    check_chains(Client::MiddlewarePolicy).await;
}
