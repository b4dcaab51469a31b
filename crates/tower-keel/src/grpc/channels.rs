//! A tonic channel for each origin that requests name.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use crate::context::{Link, WhenReady};
use crate::time::Moment;
use crate::{BoxError, Error, ErrorKind, Refusal};
use futures_util::future::Either;
use hashbrown::HashMap;
use http::{Request, Response, Uri};
use parking_lot::Mutex;
use pin_project_lite::pin_project;
use tonic::body::Body;
use tonic::transport::channel::ResponseFuture;
use tonic::transport::{Channel, Endpoint};
use tower_service::Service;

use super::keep_alive::{KeepAlive, PingInterval, PingMonitor};
use super::tls::configure_tls;

/// A channel that has had no call for this long is dropped, when another is made.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);

static NO_CHANNEL: Refusal =
    Refusal::new("no_channel", "no channel could be made; check the preset's `endpoints`");

type Configure = dyn Fn(Endpoint) -> Result<Endpoint, BoxError> + Send + Sync;

/// Sends each call on a channel to the origin in its URI, which it makes when it first needs it.
#[derive(Clone)]
pub struct Channels(Arc<Shared>);

struct Shared {
    connect_timeout: Duration,
    configure: Box<Configure>,
    ping_interval: PingInterval,
    by_origin: Mutex<HashMap<Uri, Entry>>,
}

struct Entry {
    channel: Channel,
    keep_alive: Arc<KeepAlive>,
    last_used: Moment,
}

opaque_debug!(Channels, ChannelsFuture);

impl Channels {
    /// Each origin's endpoint gets `connect_timeout`, keep-alive pings, and TLS if it is `https`.
    /// `configure` runs last and can override them. Its error fails the call that needed it.
    pub fn new(
        connect_timeout: Duration,
        configure: impl Fn(Endpoint) -> Result<Endpoint, BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Shared {
            connect_timeout,
            configure: Box::new(configure),
            ping_interval: PingInterval::default(),
            by_origin: Mutex::default(),
        }))
    }

    fn get_or_create_channel(&self, uri: &Uri) -> Result<(Channel, PingMonitor), BoxError> {
        let Shared { connect_timeout, configure, ping_interval, by_origin } = &*self.0;
        let mut origin = uri.clone().into_parts();
        origin.path_and_query = Some(http::uri::PathAndQuery::from_static("/"));
        let origin = Uri::from_parts(origin)?;
        let now = Moment::now();
        let mut entries = by_origin.lock();
        // tonic fixes a channel's ping interval, so a new interval needs a new channel.
        if let Some(entry) = entries.get_mut(&origin)
            && entry.keep_alive.is_current()
        {
            entry.last_used = now;
            return Ok((entry.channel.clone(), PingMonitor::new(entry.keep_alive.clone(), now)));
        }
        entries.retain(|_, entry| now < entry.last_used + IDLE_TIMEOUT);
        let keep_alive = Arc::new(KeepAlive::new(ping_interval.clone()));
        let endpoint = Endpoint::from(origin.clone()).connect_timeout(*connect_timeout);
        let endpoint = configure_tls(keep_alive.configure_pings(endpoint), *connect_timeout)?;
        let channel = configure(endpoint)?.connect_lazy();
        let monitor = PingMonitor::new(keep_alive.clone(), now);
        entries.insert(origin, Entry { channel: channel.clone(), keep_alive, last_used: now });
        Ok((channel, monitor))
    }
}

impl Service<Request<Body>> for Channels {
    type Response = Response<Body>;
    type Error = Error;
    type Future = Either<ChannelsFuture, std::future::Ready<Result<Response<Body>, Error>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let link = Link::join::<Self, Channel>();
        match self.get_or_create_channel(request.uri()) {
            Ok((channel, monitor)) => {
                let inner = link.forward_when_ready(channel, request);
                Either::Left(ChannelsFuture { inner, monitor: Some(monitor) })
            }
            Err(cause) => {
                let error = Error::not_started(ErrorKind::Refused(&NO_CHANNEL)).caused_by(cause);
                Either::Right(std::future::ready(Err(link.raise(error))))
            }
        }
    }
}

pin_project! {
    /// The future of a call that [`Channels`] has a channel for.
    pub struct ChannelsFuture {
        #[pin]
        inner: WhenReady<ResponseFuture, Channel, Request<Body>>,
        monitor: Option<PingMonitor>,
    }
}

impl Future for ChannelsFuture {
    type Output = Result<Response<Body>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let result = ready!(this.inner.poll(cx));
        let monitor = this.monitor.take().expect("polled after completion");
        if let Err(error) = &result {
            monitor.record_error(error.causes());
        }
        Poll::Ready(result.map(|response| monitor.monitor_response(response)))
    }
}
