//! A backend, the preset that calls it, and what the page shows of both.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, interval};
use tower_keel::observe::Outcome;
use tower_keel::preset::ClientHandle;
use tower_keel::telemetry::{self, Event, Source};
use tower_keel::{BoxError, Keel, Verdict};

use crate::backend::Route;

const CALL_GAP: Duration = Duration::from_millis(10);
const SECONDS_SHOWN: usize = 60;

pub struct Dependency {
    pub keel: ClientHandle,
    pub routes: BTreeMap<&'static str, Arc<Route>>,
    history: Arc<History>,
}

impl Dependency {
    /// Serves `paths`, and calls each 100 times a second.
    pub async fn start(name: &'static str, paths: &[&'static str]) -> Result<Self, BoxError> {
        let routes = BTreeMap::from_iter(paths.iter().map(|&path| (path, Arc::new(Route::new()))));
        let app = routes.clone().into_iter().fold(Router::new(), |app, (path, route)| {
            app.route(path, axum::routing::get(async move || route.answer().await))
        });
        let origin = keel_examples::serve(app).await?;

        let history = Arc::new(History { start: Instant::now(), routes: Mutex::default() });
        let recorder = history.clone();
        let keel = Keel::http()
            .name(name)
            .deadline(Duration::from_secs(2))
            // These paths hold no secrets, so telemetry may name them.
            .route_by(|head| Some(head.uri.path().to_owned()))
            .listen(telemetry::metrics)
            .listen(move |source, event| recorder.record(source, event))
            .build()?;
        for path in paths {
            let client = keel.reqwest(reqwest::Client::builder().no_proxy(), Default::default())?;
            let (url, mut ticks) = (format!("{origin}{path}"), interval(CALL_GAP));
            tokio::spawn(async move {
                loop {
                    ticks.tick().await;
                    tokio::spawn(client.get(&url).send());
                }
            });
        }
        Ok(Self { keel: keel.handle(), routes, history })
    }

    pub fn view(&self) -> Value {
        let route = |(path, route): (_, &Arc<Route>)| {
            let seconds = self.history.of(path, |seconds| seconds.clone());
            json!({ "path": path, "condition": route.condition(), "seconds": seconds })
        };
        let routes: Vec<_> = self.routes.iter().map(|(&path, it)| route((path, it))).collect();
        json!({ "snapshot": self.keel.snapshot(), "routes": routes })
    }
}

/// How each route's calls ended, in each of the last seconds.
struct History {
    start: Instant,
    routes: Mutex<BTreeMap<String, (u64, VecDeque<Second>)>>,
}

#[derive(Clone, Default, Serialize)]
struct Second {
    answered: u32,
    failed: u32,
    refused: u32,
}

impl History {
    fn of<T>(&self, route: &str, work: impl FnOnce(&mut VecDeque<Second>) -> T) -> T {
        let mut routes = self.routes.lock().unwrap();
        let empty = || (0, vec![Second::default(); SECONDS_SHOWN].into());
        let (latest, seconds) = routes.entry(route.to_owned()).or_insert_with(empty);
        while *latest < self.start.elapsed().as_secs() {
            seconds.pop_front();
            seconds.push_back(Second::default());
            *latest += 1;
        }
        work(seconds)
    }

    fn record(&self, source: &Source<'_>, event: &Event) {
        let (Some(route), Event::Called { outcome, .. }) = (source.route, event) else { return };
        self.of(route, |seconds| {
            let now = &mut seconds[SECONDS_SHOWN - 1];
            match outcome {
                Outcome::Answered { verdict: Verdict::Success, .. } => now.answered += 1,
                Outcome::Failed(kind) if kind.is_refusal() => now.refused += 1,
                _ => now.failed += 1,
            }
        });
    }
}
