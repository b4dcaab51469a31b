//! A reqwest client under the HTTP preset.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use reqwest::{Body, IntoUrl, Request, Response};
use serde::Serialize;

use crate::{CallOptions, Error};

/// Sends reqwest's requests through the layers, and returns reqwest's responses.
///
/// ```no_run
/// # use tower_keel::Keel;
/// # async fn run() -> Result<(), tower_keel::BoxError> {
/// let client = Keel::http().build()?.reqwest(reqwest::Client::builder(), Default::default())?;
/// let text = client.get("http://127.0.0.1:3000/prices").send().await?.text().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Client(Arc<Shared>);

opaque_debug!(Client);

type Sending = BoxFuture<'static, Result<Response, Error>>;

struct Shared {
    /// Only builds requests. It is not exposed, since its requests would bypass the layers.
    plain: reqwest::Client,
    send: Box<dyn Fn(http::Request<Body>) -> Sending + Send + Sync>,
}

macro_rules! methods {
    ($($name:ident $method:ident),*) => {$(
        #[doc = concat!("Starts a ", stringify!($method), " request.")]
        pub fn $name(&self, url: impl IntoUrl) -> RequestBuilder {
            self.request(Method::$method, url)
        }
    )*};
}

impl Client {
    pub(crate) fn new(
        plain: reqwest::Client,
        send: impl Fn(http::Request<Body>) -> Sending + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Shared { plain, send: Box::new(send) }))
    }

    methods!(get GET, post POST, put PUT, patch PATCH, delete DELETE, head HEAD);

    /// Starts a request.
    pub fn request(&self, method: Method, url: impl IntoUrl) -> RequestBuilder {
        RequestBuilder {
            client: self.clone(),
            builder: self.0.plain.request(method, url),
            options: None,
        }
    }

    /// Sends a request that was built elsewhere.
    ///
    /// # Errors
    /// If there is no response. [`Error::find`] gives reqwest's own error, if there was one.
    pub async fn execute(&self, request: Request) -> Result<Response, Error> {
        self.send(request, None).await
    }

    async fn send(
        &self,
        request: Request,
        options: Option<CallOptions>,
    ) -> Result<Response, Error> {
        (self.0.send)(with_options(request, options)?).await
    }
}

pub(crate) fn with_options(
    mut request: Request,
    mut options: Option<CallOptions>,
) -> Result<http::Request<Body>, Error> {
    // reqwest would restart its own timeout for each attempt.
    if let Some(time) = request.timeout_mut().take() {
        options = Some(CallOptions::new().deadline(time).and(options.unwrap_or_default()));
    }
    let mut request = http::Request::try_from(request)?;
    if let Some(options) = options {
        request.extensions_mut().insert(options);
    }
    Ok(request)
}

/// A request that will go through the layers.
#[derive(Debug)]
#[must_use = "it does nothing until you `send` it"]
pub struct RequestBuilder {
    client: Client,
    builder: reqwest::RequestBuilder,
    options: Option<CallOptions>,
}

impl RequestBuilder {
    /// Applies any of reqwest's own methods, as in `.with(|request| request.version(version))`.
    pub fn with(
        self,
        change: impl FnOnce(reqwest::RequestBuilder) -> reqwest::RequestBuilder,
    ) -> Self {
        Self { builder: change(self.builder), ..self }
    }

    /// Adds a header.
    pub fn header<K, V>(self, name: K, value: V) -> Self
    where
        HeaderName: TryFrom<K, Error: Into<http::Error>>,
        HeaderValue: TryFrom<V, Error: Into<http::Error>>,
    {
        self.with(|request| request.header(name, value))
    }

    /// Adds headers, in place of any of the same names.
    pub fn headers(self, headers: HeaderMap) -> Self {
        self.with(|request| request.headers(headers))
    }

    /// Adds a user name and a password.
    pub fn basic_auth(self, user: impl Display, password: Option<impl Display>) -> Self {
        self.with(|request| request.basic_auth(user, password))
    }

    /// Limits the whole call, with its retries and its response body, in place of the preset's deadline.
    pub fn timeout(self, time: Duration) -> Self {
        Self { options: Some(self.options.unwrap_or_default().deadline(time)), ..self }
    }

    /// Sets a multipart body. Like any stream, it can be retried only within the replay limit.
    pub fn multipart(self, form: reqwest::multipart::Form) -> Self {
        self.with(|request| request.multipart(form))
    }

    /// Adds a bearer token.
    pub fn bearer_auth(self, token: impl Display) -> Self {
        self.with(|request| request.bearer_auth(token))
    }

    /// Sets the body.
    pub fn body(self, body: impl Into<Body>) -> Self {
        self.with(|request| request.body(body))
    }

    /// Sets a JSON body.
    pub fn json(self, json: &(impl Serialize + ?Sized)) -> Self {
        self.with(|request| request.json(json))
    }

    /// Sets a form body.
    pub fn form(self, form: &(impl Serialize + ?Sized)) -> Self {
        self.with(|request| request.form(form))
    }

    /// Adds to the query string.
    pub fn query(self, query: &(impl Serialize + ?Sized)) -> Self {
        self.with(|request| request.query(query))
    }

    /// Merges `options` into this request's options.
    pub fn options(self, options: CallOptions) -> Self {
        Self { options: Some(self.options.unwrap_or_default().and(options)), ..self }
    }

    /// The request, which keeps its options for [`Client::execute`].
    ///
    /// # Errors
    /// If a part of it, such as its URL, was invalid.
    pub fn build(self) -> Result<Request, Error> {
        Ok(with_options(self.builder.build()?, self.options)?.try_into()?)
    }

    /// Sends the request.
    ///
    /// # Errors
    /// If there is no response. [`Error::find`] gives reqwest's own error, if there was one.
    pub async fn send(self) -> Result<Response, Error> {
        self.client.send(self.builder.build().map_err(Error::other)?, self.options).await
    }
}
