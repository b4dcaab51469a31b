//! A custom gate: a tenant is locked out for a time after consecutive failed calls.
//! It protects a login backend from password guessing, without a rate limit on the other tenants.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tower::{Layer, ServiceExt, service_fn};
use tower_keel::context::CallContext;
use tower_keel::gate::{Decision, Ending, Gate, GateLayer, Labels, NoQueue};
use tower_keel::telemetry::{Event, Reporter};
use tower_keel::time::Moment;
use tower_keel::{BoxError, Error, ErrorKind, Refusal, Verdict};

const COOL_OFF: Duration = Duration::from_secs(60);

static LOCKED_OUT: Refusal = Refusal::new("locked_out", "too many failed attempts").throttle();

struct Lockout {
    state: Mutex<State>,
    reporter: Reporter,
}

struct State {
    allowed: u32,
    failures: u32,
    locked_until: Moment,
}

impl Gate for Lockout {
    /// The consecutive failures that lock a tenant out.
    type Settings = u32;
    type Pass = ();
    type Queue = NoQueue;
    type Snapshot = (Option<String>, u32);

    fn new(allowed: &Arc<u32>, reporter: Reporter) -> Self {
        let state = State { allowed: **allowed, failures: 0, locked_until: Moment::PAST };
        Self { state: Mutex::new(state), reporter }
    }

    fn update(&self, allowed: &Arc<u32>) {
        self.state.lock().unwrap().allowed = **allowed;
    }

    fn admit(&self, call: &mut CallContext, _: &impl Labels) -> Decision<()> {
        match self.state.lock().unwrap().locked_until - call.began() {
            Duration::ZERO => Decision::Admit(()),
            wait => Decision::Refuse(
                Error::not_started(ErrorKind::Refused(&LOCKED_OUT)).with_retry_after(wait),
            ),
        }
    }

    fn judge(&self, (): &mut (), ending: Ending) -> Option<Moment> {
        let Ending::Answered(verdict) = ending else { return None };
        let mut state = self.state.lock().unwrap();
        state.failures = if verdict == Verdict::Success { 0 } else { state.failures + 1 };
        let until = (state.failures >= state.allowed).then(|| Moment::now() + COOL_OFF)?;
        state.locked_until = until;
        drop(state);
        self.reporter.emit(|| Event::Custom { name: "lockout", value: None });
        Some(until)
    }

    fn snapshot(&self, tenant: Option<String>) -> Self::Snapshot {
        (tenant, self.state.lock().unwrap().failures)
    }

    fn is_holding_back(&self) -> bool {
        self.state.lock().unwrap().locked_until > Moment::now()
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let lockout = GateLayer::<Lockout>::from_settings(2)?
        .per_key(|&(tenant, _): &(&'static str, &str)| tenant)
        .listen(|source, event| println!("event for {}: {event:?}", source.key.unwrap()));
    let login = lockout.layer(service_fn(async |(_, password)| match password {
        "open sesame" => Ok("welcome"),
        _ => Err(io::Error::other("wrong password")),
    }));

    for attempt in [("a", "1234"), ("a", "12345"), ("a", "open sesame"), ("b", "open sesame")] {
        match login.clone().oneshot(attempt).await {
            Ok(greeting) => println!("{}: {greeting}", attempt.0),
            Err(error) => println!("{}: {error}", attempt.0),
        }
    }
    println!("failures: {:?}", lockout.handle().for_key("a").snapshot());
    Ok(())
}
