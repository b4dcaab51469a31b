//! Compiles and runs every snippet in the README and the docs.

macro_rules! pages {
    ($($name:ident $path:literal,)*) => {$(
        #[doc = include_str!(concat!("../../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme "README.md",
    architecture "docs/architecture.md",
    axum "docs/axum.md",
    bulkhead "docs/bulkhead.md",
    calls "docs/calls.md",
    circuit_breaker "docs/circuit-breaker.md",
    errors "docs/errors.md",
    hyper "docs/hyper.md",
    idempotency "docs/idempotency.md",
    more_layers "docs/more-layers.md",
    ordering "docs/ordering.md",
    quotas "docs/quotas.md",
    recipes "docs/recipes.md",
    redirects "docs/redirects.md",
    replicas "docs/replicas.md",
    reqwest "docs/reqwest.md",
    resilience4j "docs/resilience4j.md",
    retry "docs/retry.md",
    settings "docs/settings.md",
    telemetry "docs/telemetry.md",
    timeouts "docs/timeouts.md",
    tonic "docs/tonic.md",
    tutorial "docs/tutorial.md",
    verdicts "docs/verdicts.md",
}
