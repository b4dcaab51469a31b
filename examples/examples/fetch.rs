//! Sends one request through the default HTTP preset.

use std::process::ExitCode;
use std::time::Duration;

use bytes::Bytes;
use clap::Parser;
use http::{HeaderName, HeaderValue, Method, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::io::AsyncWriteExt;
use tower_keel::preset::{ClientSettings, HttpPreset};
use tower_keel::telemetry::Event;
use tower_keel::{BoxError, Error, Keel, SettingsError};

/// Writes the response body to standard output, and a line for each attempt to standard error.
///
/// Exits 0 on a complete 2xx, 1 on any other complete response, and 3 when there is none.
#[derive(Parser)]
struct Args {
    /// GET, or POST if there is a body
    #[arg(short = 'X', value_parser = method)]
    method: Option<Method>,
    /// 'Name: value'
    #[arg(short = 'H', value_name = "HEADER", value_parser = header)]
    headers: Vec<(HeaderName, HeaderValue)>,
    /// The request body
    #[arg(short = 'd', allow_hyphen_values = true)]
    body: Option<String>,
    /// The limit on the whole call, such as 10s
    #[arg(long, value_parser = humantime::parse_duration)]
    deadline: Option<Duration>,
    /// The limit on each attempt, such as 2s
    #[arg(long, value_parser = humantime::parse_duration)]
    attempt_timeout: Option<Duration>,
    /// The server honours Idempotency-Key, so a POST may be retried with one
    #[arg(long)]
    idempotency_keys: bool,
    /// Follow up to 10 redirects
    #[arg(short = 'L')]
    follow_redirects: bool,
    #[arg(value_parser = url)]
    url: Uri,
}

fn method(text: &str) -> Result<Method, BoxError> {
    Ok(text.to_ascii_uppercase().parse()?)
}

fn header(line: &str) -> Result<(HeaderName, HeaderValue), BoxError> {
    let (name, value) = line.split_once(':').ok_or("expected 'Name: value'")?;
    Ok((name.trim().parse()?, value.trim().parse()?))
}

fn url(text: &str) -> Result<Uri, BoxError> {
    let url: Uri = text.parse()?;
    let is_web = matches!(url.scheme_str(), Some("http" | "https"));
    if is_web { Ok(url) } else { Err("expected it to start with http:// or https://".into()) }
}

fn preset(args: &Args) -> Result<HttpPreset, SettingsError> {
    let mut settings = ClientSettings::default();
    settings.deadline =
        args.deadline.unwrap_or(settings.deadline.max(args.attempt_timeout.unwrap_or_default()));
    settings.attempt_timeout = args.attempt_timeout.map(|time| time.min(settings.deadline));
    let keel = Keel::http().with(settings).listen(|_, event| {
        if let Event::Attempted { attempt, .. } = event {
            eprintln!("{attempt}");
        }
    });
    let keel = if args.follow_redirects { keel.follow_redirects(10) } else { keel };
    if args.idempotency_keys { keel.idempotency_keys() } else { keel }.build()
}

async fn fetch(keel: HttpPreset, args: Args) -> Result<StatusCode, Error> {
    let method =
        args.method.unwrap_or(if args.body.is_some() { Method::POST } else { Method::GET });
    let body = Full::new(Bytes::from(args.body.unwrap_or_default()));
    let mut request = Request::builder().method(method).uri(args.url).body(body)?;
    for (name, value) in args.headers {
        request.headers_mut().append(name, value);
    }

    #[allow(deprecated, reason = "ring has no post-quantum ciphers, but builds far faster")]
    let crypto = rustls::crypto::ring::default_provider();
    let connector = HttpsConnectorBuilder::new()
        .with_provider_and_webpki_roots(crypto)
        .map_err(Error::other)?
        .https_or_http()
        .enable_http1();
    let client = keel.layer(Client::builder(TokioExecutor::new()).build(connector.build()));
    let mut response = client.request(request).await?;

    let mut stdout = tokio::io::stdout();
    while let Some(frame) = response.frame().await {
        stdout.write_all(&frame?.into_data().unwrap_or_default()).await.map_err(Error::other)?;
        stdout.flush().await.map_err(Error::other)?;
    }
    Ok(response.status())
}

#[tokio::main]
async fn main() -> ExitCode {
    let args = Args::parse();
    let keel = preset(&args).unwrap_or_else(|error| {
        clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("{error}\n")).exit()
    });
    match fetch(keel, args).await {
        Ok(status) => ExitCode::from(u8::from(!status.is_success())),
        Err(error) => {
            let cause = error.causes().skip(1).last().map(|cause| format!(": {cause}"));
            let fate = if error.may_have_run() { "may have run" } else { "was never sent" };
            eprintln!("error: {error}{}; the request {fate}", cause.unwrap_or_default());
            ExitCode::from(3)
        }
    }
}
