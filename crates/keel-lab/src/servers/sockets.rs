//! The main scenarios over loopback. The server has a runtime of its own, with one thread.

use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use http::Uri;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use keel_scenarios::server::{Callers, Scenario, Shape};
use tokio::runtime::{Builder, Runtime};
use tonic::transport::server::{Server, TcpIncoming};
use tower::ServiceExt;

use super::subjects::{self, map_errors_to_503};
use super::{LEGEND, describe_outcome};
use crate::report::{self, MissedGoals};
use crate::sockets;

const SCENARIO_NAMES: [&str; 5] =
    ["with-health", "noisy-tenant", "priority", "healthy", "healthy-bursts"];
const RUN_DURATION: Duration = Duration::from_secs(15);
/// A server allows 200 streams on each, and the rest would queue in the client.
const CONNECTIONS: usize = 16;

#[derive(Clone, Copy, Debug)]
enum Host {
    Bare,
    Axum,
    Tonic,
}

pub(super) fn run(shape: Shape, missed_goals: &mut MissedGoals) -> anyhow::Result<()> {
    const HOSTS: [Host; 3] = [Host::Bare, Host::Axum, Host::Tonic];
    let scenarios = SCENARIO_NAMES.map(|name| Scenario::new(name, shape));
    let mut rows = Vec::new();
    for scenario in scenarios.iter().chain([&Scenario::busy_threads()]) {
        // CPU-bound servers run sequentially, so that they do not compete for cores.
        let concurrency = if scenario.name == "busy-threads" { 1 } else { HOSTS.len() };
        let mut row = vec![scenario.name.to_owned()];
        let mut is_met = true;
        for hosts in HOSTS.chunks(concurrency) {
            let server = || Builder::new_multi_thread().worker_threads(1).enable_all().build();
            let servers = hosts.iter().map(|_| server()).collect::<Result<Vec<_>, _>>()?;
            let runs = hosts.iter().zip(&servers).map(|(&host, server)| {
                scenario.run(Callers::SendDeadline, RUN_DURATION, move |app| {
                    let _entered = server.enter();
                    create_client(serve(app, host, scenario).expect("a port on loopback"), host)
                })
            });
            let outcomes = Runtime::new()?.block_on(futures_util::future::join_all(runs));
            for (host, outcome) in hosts.iter().zip(outcomes) {
                is_met &= matches!(host, Host::Bare) || outcome.meets_goal(scenario);
                row.push(describe_outcome(&outcome, scenario));
            }
        }
        row.push(missed_goals.check(is_met, scenario.name.into()));
        rows.push(row);
        report::progress("scenarios", rows.len(), SCENARIO_NAMES.len() + 1);
    }
    report::table(LEGEND, 1, ["scenario", "bare", "axum", "tonic", ""], rows);
    Ok(())
}

fn serve(app: Router, host: Host, scenario: &Scenario) -> anyhow::Result<Uri> {
    match host {
        Host::Bare => sockets::serve(app),
        Host::Axum => sockets::serve((subjects::KEEL.apply_middleware)(app, scenario)),
        Host::Tonic => {
            let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?.with_nodelay(Some(true));
            let uri = format!("http://{}/", incoming.local_addr()?).parse()?;
            let routes = Server::builder().layer(scenario.preset().build()?).add_routes(app.into());
            tokio::spawn(routes.serve_with_incoming(incoming));
            Ok(uri)
        }
    }
}

/// A router that forwards each request over HTTP/2, as a gRPC call if the host is tonic.
fn create_client(server: Uri, host: Host) -> Router {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let client =
        |_| Client::builder(TokioExecutor::new()).http2_only(true).build(connector.clone());
    let clients: std::sync::Arc<[_]> = (0..CONNECTIONS).map(client).collect();
    map_errors_to_503(tower::service_fn(move |mut request: Request| {
        let mut uri = server.clone().into_parts();
        uri.path_and_query = request.uri().path_and_query().cloned();
        *request.uri_mut() = uri.try_into().expect("an absolute URI");
        if matches!(host, Host::Tonic) {
            let grpc = http::HeaderValue::from_static("application/grpc");
            request.headers_mut().insert(http::header::CONTENT_TYPE, grpc);
        }
        let sent = clients[rand::random_range(0..CONNECTIONS)].clone().oneshot(request);
        async {
            let response = sent.await.ok().filter(|r| !r.headers().contains_key("grpc-status"));
            response.map(|response| response.map(Body::new)).ok_or(())
        }
    }))
}
