//! A closure as the attempts of a call.

use std::marker::PhantomData;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use crate::context::Link;
use crate::driver::{
    Assessment, Attempt, AttemptOutcome, AttemptStages, CallFuture, CallStages, CallState, Ending,
    Resend, RetryResources, RetrySource, RetryTerms,
};
use crate::error::{BoxError, Error, Limit};
use crate::gate::AttemptPermit;
use crate::observe::{Facts, Observation, ResponseSummary};
use crate::pipeline::{Admission, CallLimits, Permit, Pipeline, PresetCall, Target, Tenants};
use crate::retry::RetrySettings;
use crate::route::Route;
use crate::time::Moment;
use crate::timeout::{Terms, TimeLimit};
use crate::verdict::Verdict;

/// One call's overrides of the preset's settings.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Options<'a> {
    pub(super) route: Option<&'a str>,
    pub(super) tenant: Option<&'a str>,
    pub(super) deadline: Option<Duration>,
    pub(super) attempts: Option<u32>,
}

/// What may be done with a call that may have run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Repeatability {
    Never,
    Retry,
    RetryAndHedge,
}

/// Runs the futures of `make_future` through `pipeline`. `default_target` is the state of a call
/// that names no route.
#[inline]
pub(super) async fn run_call<T, E, F>(
    pipeline: &Pipeline,
    default_target: &Target,
    options: Options<'_>,
    repeatability: Repeatability,
    make_future: impl FnMut() -> F,
    classify: impl Fn(Result<&T, &E>) -> Verdict,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, E>>,
    E: Into<BoxError> + 'static,
{
    // The user's future is not a `Service`, so no report from it is trusted.
    let mut link = Link::join::<Pipeline, F>();
    let start = link.context.began();
    let mut observation =
        pipeline.observer.begin_call(&mut link.context, |_| describe(options.route));
    let named_target = options.route.map(|name| {
        pipeline.find_target(None, &Route::Named { method: "", name: name.into() }, start)
    });

    let mut future = pin!({
        let settings = pipeline.settings.load();
        let mut terms = Terms::new(Limit::Deadline, link.context.priority(), start);
        terms.time = options.deadline;
        let deadline = TimeLimit::new(&terms, settings.deadline, start, &link.context);
        let limits =
            CallLimits { deadline, attempt_timeout: None, idle_timeout: None, route_rule: None };
        let target = named_target.as_ref().unwrap_or(default_target);
        let mut stages = ClosureStages {
            call: PresetCall::new(pipeline, target, &settings, limits),
            make_future,
            classify,
            route: options.route,
            tenant: TenantName(options.tenant),
            attempts: options.attempts,
            repeatability,
            has_started: false,
            future: PhantomData,
        };
        let hedge_schedule =
            stages.call.begin_retries(&settings, &stages.get_terms(), &mut link.context);
        let attempt = Observation::in_span(Some(&observation), || stages.start_first_attempt(link));
        CallFuture::new(stages, link, hedge_schedule, attempt)
    });
    let (mut result, outcome) = std::future::poll_fn(|cx| {
        Observation::in_span(Some(&observation), || future.as_mut().poll(cx))
    })
    .await;
    let summary = result.as_mut().map(|_| ResponseSummary::new(outcome.get_verdict(), None));
    pipeline.observer.finish_call(&mut observation, summary);
    result
}

fn describe(route: Option<&str>) -> Facts<'_> {
    Facts { route: route.map(Into::into), ..Facts::default() }
}

struct ClosureStages<'a, Make, Classify, F> {
    call: PresetCall<&'a Pipeline, &'a Target>,
    make_future: Make,
    classify: Classify,
    route: Option<&'a str>,
    tenant: TenantName<'a>,
    attempts: Option<u32>,
    repeatability: Repeatability,
    has_started: bool,
    future: PhantomData<fn() -> F>,
}

struct TenantName<'a>(Option<&'a str>);

impl Tenants for TenantName<'_> {
    fn get_tenant(&self) -> Option<String> {
        self.0.map(str::to_owned)
    }
}

struct Guard<'a> {
    admission: Admission,
    permit: Permit<&'a Target>,
    span: Option<Observation>,
    /// The verdict on the future's result, taken before its error is boxed.
    verdict: Verdict,
}

impl<'a, Make: FnMut() -> F, Classify, F> ClosureStages<'a, Make, Classify, F> {
    #[inline]
    fn new_guard(&self, link: Link) -> Guard<'a> {
        Guard {
            admission: Admission::new(&self.call, link, Moment::NEVER),
            permit: Permit::new(self.call.target),
            span: None,
            verdict: Verdict::TRANSIENT,
        }
    }

    #[inline]
    fn start_first_attempt(&mut self, link: Link) -> Attempt<F, (), Guard<'a>> {
        let mut guard = self.new_guard(link);
        match guard.admission.advance(&self.call, &mut guard.permit, &self.tenant) {
            Ok(true) => Attempt::sent(self.send(&mut guard), guard),
            Ok(false) => Attempt::queued((), guard),
            Err(rejection) => Attempt::rejected(rejection, guard),
        }
    }

    #[inline]
    fn send(&mut self, guard: &mut Guard<'a>) -> F {
        let link = &mut guard.admission.link;
        guard.span =
            self.call.pipeline.observer.begin_attempt(&mut link.context, |_| describe(self.route));
        self.has_started = true;
        Observation::in_span(guard.span.as_ref(), || link.run(&mut self.make_future))
    }
}

impl<Make, Classify, F> RetrySource for ClosureStages<'_, Make, Classify, F> {
    #[inline]
    fn get_resources(&self) -> RetryResources<'_> {
        self.call.get_resources()
    }

    fn load_settings(&self) -> RetrySettings {
        self.call.load_settings()
    }
}

impl<'a, Make, Classify, F, T, E> AttemptStages for ClosureStages<'a, Make, Classify, F>
where
    Make: FnMut() -> F,
    Classify: Fn(Result<&T, &E>) -> Verdict,
    F: Future<Output = Result<T, E>>,
    E: Into<BoxError> + 'static,
{
    type Request = ();
    type Guard = Guard<'a>;
    type Future = F;
    type Response = T;
    type Output = (Result<T, Error>, AttemptOutcome);

    fn poll_send(
        &mut self,
        (): &mut (),
        guard: &mut Guard<'a>,
        call: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<Result<F, Error>> {
        ready!(guard.admission.poll(
            &self.call,
            &mut guard.permit,
            &self.tenant,
            &mut call.alarm,
            cx
        ))?;
        Poll::Ready(Ok(self.send(guard)))
    }

    #[inline]
    fn poll_response(
        &mut self,
        future: Pin<&mut F>,
        guard: &mut Guard<'a>,
        _: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<Result<T, Error>> {
        let link = &guard.admission.link;
        let polled = Observation::in_span(guard.span.as_ref(), || link.poll_unchanged(future, cx));
        let Poll::Ready(result) = polled else {
            guard.permit.record_pending(link);
            return Poll::Pending;
        };
        guard.verdict = (self.classify)(result.as_ref());
        Poll::Ready(result.map_err(Error::from_nested_call))
    }

    #[inline]
    fn check_timeouts(&mut self, guard: &mut Guard<'a>, call: &mut CallState) -> Option<Error> {
        guard.admission.watch.check_pending(&call.link, &mut call.alarm)
    }

    #[inline]
    fn finish(
        &mut self,
        result: Result<T, Error>,
        mut guard: Guard<'a>,
        call: &mut CallState,
    ) -> Self::Output {
        let verdict = guard.verdict;
        let mut result =
            result.map_err(|error| guard.admission.watch.attribute_error(error, &call.link));
        let outcome = match &mut result {
            Ok(_) => AttemptOutcome::from_assessment(Assessment::new(verdict)),
            Err(error) => classify_error(error, verdict),
        };
        if let Some(span) = &mut guard.span {
            span.report_result(result.as_ref().map(|_| ResponseSummary::new(verdict, None)));
        }
        guard.permit.record_ending(outcome.ending, Some(&call.link));
        guard.admission.finish(&self.call, outcome.ending);
        (result, outcome)
    }
}

#[cold]
fn classify_error(error: &mut Error, verdict: Verdict) -> AttemptOutcome {
    // An error that is not transient is a response, and so shows that the backend is up.
    let ending =
        Ending::of(
            error,
            |_| if verdict == Verdict::CallerFault { Verdict::Success } else { verdict },
        );
    AttemptOutcome {
        assessment: Assessment::from_error(error, |_| Assessment::new(verdict)),
        ending,
    }
}

impl<Make, Classify, F, T, E> CallStages for ClosureStages<'_, Make, Classify, F>
where
    Make: FnMut() -> F,
    Classify: Fn(Result<&T, &E>) -> Verdict,
    F: Future<Output = Result<T, E>>,
    E: Into<BoxError> + 'static,
{
    type CallResponse = T;

    #[inline]
    fn get_terms(&self) -> RetryTerms {
        let is_read = self.repeatability == Repeatability::RetryAndHedge;
        RetryTerms { is_read, attempts: self.attempts, ..RetryTerms::default() }
    }

    fn is_repeatable(&self) -> bool {
        self.repeatability != Repeatability::Never
    }

    #[inline]
    fn may_have_run_before(&self) -> bool {
        false
    }

    fn replay_request(&mut self, _: Resend) -> Option<()> {
        (self.is_repeatable() || !self.has_started).then_some(())
    }

    fn begin_attempt(&mut self, call: &mut CallState) -> Self::Guard {
        self.new_guard(call.link)
    }

    fn attach_history(&self, _: &mut T, _: impl FnOnce() -> Vec<crate::error::attempt::Attempt>) {}
}
