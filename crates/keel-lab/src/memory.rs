//! The memory that the HTTP preset retains after traffic of high cardinality.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http::header::LOCATION;
use http::{Request, Response, StatusCode};
use http_body_util::Empty;
use tower::{ServiceExt, service_fn};
use tower_keel::Keel;
use tower_keel::preset::HttpPreset;
use tower_keel::retry::RetrySettings;

use crate::allocator;
use crate::report::{self, MissedGoals};

const MAX_RETAINED_BYTES: isize = 64 << 20;
/// The clock advances by one second after this many calls, so that idle routes are pruned.
const CALLS_PER_SECOND: usize = 5_000;

struct Scenario {
    name: &'static str,
    call_count: usize,
    /// The URI of the call with an index, and the status of its response.
    get_call: fn(usize) -> (String, StatusCode),
}

const SCENARIOS: [Scenario; 6] = [
    Scenario {
        name: "1,000 hosts with 100 pages",
        call_count: 100_000,
        get_call: |index| (format_page_uri(index / 100, index % 100), StatusCode::OK),
    },
    Scenario {
        name: "1,000 hosts with 100 pages, each twice",
        call_count: 200_000,
        get_call: |index| (format_page_uri(index / 200, index / 2 % 100), StatusCode::OK),
    },
    Scenario {
        name: "One host with paths of 2 KB, each twice",
        call_count: 20_000,
        get_call: |index| {
            let segments = (0..8)
                .map(|digit| format!("{:x<250}", encode_word((index / 2) >> (2 * digit) & 3)));
            (format!("http://host.test/{}", Vec::from_iter(segments).join("/")), StatusCode::OK)
        },
    },
    Scenario {
        name: "12,000 hosts of 10 KB",
        call_count: 12_000,
        get_call: |index| (format!("http://{index:x<10000}.test/"), StatusCode::OK),
    },
    Scenario {
        name: "12,000 redirects from URIs of 10 KB",
        call_count: 12_000,
        get_call: |index| (format!("http://host.test/{index}?{:x<10000}", ""), StatusCode::FOUND),
    },
    Scenario {
        name: "2,500 hosts with 2 pages that fail 2 calls in 3",
        call_count: 500_000,
        get_call: |index| {
            let is_success = (index / 2).is_multiple_of(3);
            let status = if is_success { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
            (format_page_uri(index / 200, index % 2), status)
        },
    },
];

pub fn run() -> anyhow::Result<()> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
    let mut missed_goals = MissedGoals::default();
    let mut rows = Vec::new();
    for scenario in SCENARIOS {
        let (preset, usage) = allocator::count(|| runtime.block_on(run_scenario(&scenario)));
        preset?;
        let bytes = usage.retained_bytes;
        let is_within_bound = bytes <= MAX_RETAINED_BYTES;
        missed_goals
            .check(is_within_bound, format!("{}: {bytes} bytes are retained", scenario.name));
        rows.push([scenario.name.to_owned(), format!("{:.1}", bytes as f64 / f64::from(1 << 20))]);
    }
    report::table("Memory that the HTTP preset retains", 1, ["traffic", "MiB"], rows);
    missed_goals.into_result()
}

/// Returns the preset, so that its state is still allocated.
async fn run_scenario(scenario: &Scenario) -> anyhow::Result<HttpPreset> {
    let preset = Keel::http().retry(RetrySettings::default().attempts(1)).build()?;
    for index in 0..scenario.call_count {
        let (uri, status) = (scenario.get_call)(index);
        let backend = service_fn(move |_: Request<Empty<Bytes>>| async move {
            let mut response = Response::builder().status(status);
            if status.is_redirection() {
                response = response.header(LOCATION, format!("http://other.test/{index}"));
            }
            Ok::<_, Infallible>(response.body(Empty::<Bytes>::new()).expect("a valid response"))
        });
        // A rejection by an open breaker is part of the traffic.
        let _ = preset.layer(backend).oneshot(Request::get(uri).body(Empty::new())?).await;
        if index.is_multiple_of(CALLS_PER_SECOND) {
            tokio::time::advance(Duration::from_secs(1)).await;
        }
    }
    Ok(preset)
}

fn format_page_uri(host: usize, page: usize) -> String {
    format!("http://host-{host}.test/{}/{}", encode_word(page / 10), encode_word(page % 10))
}

/// A different word for each number. Digits would be recognized as an identifier.
fn encode_word(number: usize) -> String {
    number.to_string().bytes().map(|digit| char::from(digit - b'0' + b'a')).collect()
}
