//! Sends 1,000 orders three ways to a payments server that returns 503, stalls, and drops
//! connections after it has charged. The counts come from the server's own ledger.

mod server;

use std::io::{IsTerminal, stderr};
use std::process::ExitCode;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::{Request, StatusCode};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::time::timeout;
use tower_keel::{BoxError, Keel, RetrySettings};

use self::server::Payments;

const ORDERS: usize = 1000;
const AT_ONCE: usize = 25;
const ATTEMPTS: u32 = 4;
const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(500);

struct Tally {
    confirmed: usize,
    double_charged: usize,
    requests: usize,
}

#[tokio::main]
async fn main() -> Result<ExitCode, BoxError> {
    let hyper = Client::builder(TokioExecutor::new()).build_http();
    let once = async |request| {
        let response = timeout(ATTEMPT_TIMEOUT, hyper.request(request)).await;
        matches!(response, Ok(Ok(response)) if response.status() == StatusCode::CREATED)
    };
    let naively = async |request: Request<String>| {
        stream::repeat(request).take(ATTEMPTS as usize).any(&once).await
    };
    let retry = RetrySettings::default().attempts(ATTEMPTS);
    let keel =
        Keel::http().attempt_timeout(ATTEMPT_TIMEOUT).retry(retry).idempotency_keys().build()?;
    let client = keel.layer(hyper.clone());
    let with_keel = async |request| {
        let response = client.request(request).await;
        response.is_ok_and(|response| response.status() == StatusCode::CREATED)
    };

    let tallies = [
        check_out("no retries", Payments::plain().await?, once).await,
        check_out("naive retries", Payments::plain().await?, naively).await,
        check_out("tower-keel", Payments::with_keel().await?, with_keel).await,
    ];

    println!("{:<14} {:>9} {:>14} {:>8}", "", "confirmed", "double charges", "requests");
    for (way, Tally { confirmed, double_charged, requests }) in &tallies {
        println!("{way:<14} {confirmed:>9} {double_charged:>14} {requests:>8}");
    }
    let [.., (_, Tally { confirmed, double_charged, .. })] = tallies;
    println!("orders={ORDERS} confirmed={confirmed} double_charged={double_charged}");
    Ok(if confirmed >= 990 && double_charged == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Places every order with `send`, which returns whether the server confirmed it.
async fn check_out(
    way: &'static str,
    payments: Payments,
    send: impl AsyncFn(Request<String>) -> bool,
) -> (&'static str, Tally) {
    let mut answers = stream::iter(0..ORDERS)
        .map(async |order| send(payments.request_for(order)).await.then_some(order))
        .buffer_unordered(AT_ONCE)
        .enumerate();
    let mut confirmed = Vec::new();
    while let Some((done, order)) = answers.next().await {
        confirmed.extend(order);
        if stderr().is_terminal() {
            eprint!("\r{way}: {done}/{ORDERS}");
        }
    }
    eprintln!("{}{way}: {ORDERS}/{ORDERS}", if stderr().is_terminal() { "\r" } else { "" });

    let ledger = payments.ledger();
    let tally = Tally {
        confirmed: confirmed.iter().filter(|order| ledger.charges.contains_key(order)).count(),
        double_charged: ledger.charges.values().filter(|&&charges| charges > 1).count(),
        requests: ledger.requests,
    };
    (way, tally)
}
