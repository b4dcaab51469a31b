//! Property: after any sequence of setters, each field has the last value that was given for it.

use std::fmt::Debug;
use std::rc::Rc;

use keel_tests::ms;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde::de::DeserializeOwned;
use tower_keel::breaker::Window;
use tower_keel::preset::{
    ClientBuilder, ClientSettings, HttpOptions, ServerBuilder, ServerSettings,
};
use tower_keel::{
    BreakerSettings, BudgetSettings, BulkheadLayer, BulkheadSettings, Keel, RateLimitLayer,
    RateLimitSettings, RetryLayer, RetrySettings, RouteSettings,
};

const SEED_COUNT: u64 = 300;

type HttpBuilder = ClientBuilder<HttpOptions>;

/// One value of one field of the settings `S`, in each form that sets it. `B` is the builder.
struct Setter<S, B = S> {
    toml: String,
    /// The model: a plain assignment, which involves no merge.
    assign: Rc<dyn Fn(&mut S)>,
    on_settings: Rc<dyn Fn(S) -> S>,
    on_builder: Rc<dyn Fn(B) -> B>,
}

/// Fields that have a default are listed with it, since it must win like any other value.
macro_rules! setters {
    ($settings:ty, $builder:ty; $($field:ident: $($value:expr => $toml:literal),+;)+) => {
        vec![$($(Setter::<$settings, $builder> {
            toml: format!("{} = {}", stringify!($field), $toml),
            assign: Rc::new(|settings| settings.$field = $value.into()),
            on_settings: Rc::new(|settings| settings.$field($value)),
            on_builder: Rc::new(|builder| builder.$field($value)),
        }),+),+]
    };
}

/// Turns the setters of a section into those of the enclosing settings.
macro_rules! in_section {
    ($settings:ty, $builder:ty, $section:ident $(.$unwrap:ident())?, $setters:expr) => {
        $setters.into_iter().map(|Setter { toml, assign, on_settings, on_builder }| {
            Setter::<$settings, $builder> {
                toml: format!("{}.{toml}", stringify!($section)),
                assign: Rc::new(move |all| assign(&mut *(&mut all.$section)$(.$unwrap())?)),
                on_settings: Rc::new(move |all| all.$section(on_settings(Default::default()))),
                on_builder: Rc::new(move |all| all.$section(on_builder(Default::default()))),
            }
        })
    };
}

macro_rules! in_route {
    ($settings:ty, $builder:ty, $pattern:expr) => {
        list_route_setters().into_iter().map(|Setter { toml, assign, on_settings, on_builder }| {
            Setter::<$settings, $builder> {
                toml: format!("routes.'{}'.{toml}", $pattern),
                assign: Rc::new(move |all| {
                    assign(all.routes.0.entry($pattern.into()).or_default())
                }),
                on_settings: Rc::new(move |all| {
                    let mut routes = tower_keel::preset::Routes::default();
                    routes.add($pattern, on_settings(RouteSettings::default()));
                    all.routes(routes)
                }),
                on_builder: Rc::new(move |all| all.route($pattern, on_builder(Default::default()))),
            }
        })
    };
}

fn list_retry_setters() -> Vec<Setter<RetrySettings>> {
    let mut setters = setters! { RetrySettings, RetrySettings;
        attempts: 3u32 => "3", 5u32 => "5";
        backoff: ms(100) => "'100ms'", ms(250) => "'250ms'";
        multiplier: 2.0 => "2", 3.0 => "3";
        max_wait: ms(10_000) => "'10s'", ms(500) => "'500ms'";
        jitter: true => "true", false => "false";
        hedge_percentile: 0.9 => "0.9", 0.95 => "0.95";
    };
    setters.push(Setter {
        toml: "fixed_wait = '100ms'".into(),
        assign: Rc::new(|retry| {
            retry.backoff = ms(100);
            retry.multiplier = 1.0;
            retry.jitter = false;
        }),
        on_settings: Rc::new(|retry| retry.fixed_wait(ms(100))),
        on_builder: Rc::new(|retry| retry.fixed_wait(ms(100))),
    });
    setters
}

fn list_breaker_setters() -> Vec<Setter<BreakerSettings>> {
    setters! { BreakerSettings, BreakerSettings;
        window: Window::Calls(100) => "100", Window::Time(ms(10_000)) => "'10s'";
        failure_rate: 0.7 => "0.7", 0.5 => "0.5";
        per_route: true => "true", false => "false";
        failing_for: ms(1000) => "'1s'", ms(2000) => "'2s'";
        confirm: true => "true", false => "false";
    }
}

fn list_budget_setters() -> Vec<Setter<BudgetSettings>> {
    setters! { BudgetSettings, BudgetSettings;
        enabled: true => "true", false => "false";
        ratio: 0.2 => "0.2", 0.1 => "0.1";
    }
}

fn list_bulkhead_setters() -> Vec<Setter<BulkheadSettings>> {
    setters! { BulkheadSettings, BulkheadSettings;
        limit: 100_000u32 => "100000", 64u32 => "64";
        adaptive: true => "true", false => "false";
        queue: 0u32 => "0", 8u32 => "8";
    }
}

fn list_rate_setters() -> Vec<Setter<RateLimitSettings>> {
    setters! { RateLimitSettings, RateLimitSettings;
        calls: 100u32 => "100", 7u32 => "7";
        per: ms(1000) => "'1s'", ms(60_000) => "'1m'";
        burst: 1u32 => "1", 2u32 => "2";
    }
}

fn list_route_setters() -> Vec<Setter<RouteSettings>> {
    setters! { RouteSettings, RouteSettings;
        deadline: ms(4000) => "'4s'", ms(5000) => "'5s'";
        limit: 1u32 => "1", 2u32 => "2";
    }
}

/// Applies random groups of `setters` to `builder`, each group in a random form, and makes the same
/// assignments to `expected`. Returns the builder, and the steps for a failure message.
fn apply_random_setters<S: Default + DeserializeOwned, B, Unused>(
    seed: u64,
    setters: &[Setter<S, Unused>],
    expected: &mut S,
    mut builder: B,
    call_setter: impl Fn(B, &Setter<S, Unused>) -> B,
    call_with: impl Fn(B, S) -> B,
) -> (B, String) {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut steps = format!("seed {seed}");
    for _ in 0..rng.random_range(1..12) {
        let form = *["builder", "with", "file"].choose(&mut rng).unwrap();
        let mut group = S::default();
        steps += &format!("\n{form}:");
        for _ in 0..rng.random_range(0..4) {
            let setter = setters.choose(&mut rng).unwrap();
            steps += &format!(" {};", setter.toml);
            (setter.assign)(expected);
            match form {
                "builder" => builder = call_setter(builder, setter),
                "with" => group = (setter.on_settings)(group),
                _ => builder = call_with(builder, toml::from_str(&setter.toml).unwrap()),
            }
        }
        builder = call_with(builder, group);
    }
    (builder, steps)
}

#[test]
fn client_preset() {
    let mut setters = setters! { ClientSettings, HttpBuilder;
        deadline: ms(30_000) => "'30s'", ms(9000) => "'9s'";
        attempt_timeout: ms(1000) => "'1s'", ms(2000) => "'2s'";
        connect_timeout: ms(2000) => "'2s'", ms(500) => "'500ms'";
        buffered: 0usize => "0", 1024usize => "1024";
    };
    setters.extend(in_section!(ClientSettings, HttpBuilder, retry, list_retry_setters()));
    setters.extend(in_section!(ClientSettings, HttpBuilder, budget, list_budget_setters()));
    setters.extend(in_section!(ClientSettings, HttpBuilder, breaker, list_breaker_setters()));
    setters.extend(in_section!(ClientSettings, HttpBuilder, bulkhead, list_bulkhead_setters()));
    setters.extend(in_section!(
        ClientSettings,
        HttpBuilder,
        rate_limit.get_or_insert_default(),
        list_rate_setters()
    ));
    setters.extend(in_route!(ClientSettings, HttpBuilder, "/a"));
    setters.extend(in_route!(ClientSettings, HttpBuilder, "GET /b"));

    for seed in 0..SEED_COUNT {
        let rate = RateLimitSettings::default().calls(1);
        let mut expected = ClientSettings::default().rate_limit(rate.clone());
        let (builder, steps) = apply_random_setters(
            seed,
            &setters,
            &mut expected,
            Keel::http().rate_limit(rate),
            |builder, setter| (setter.on_builder)(builder),
            HttpBuilder::with,
        );
        let handle = builder.build().unwrap().handle();
        assert_eq!(handle.settings(), expected, "{steps}");
        handle.update(handle.settings()).unwrap();
        assert_eq!(handle.settings(), expected, "{steps}");
    }
}

#[test]
fn server_preset() {
    let mut setters = setters! { ServerSettings, ServerBuilder;
        timeout: ms(30_000) => "'30s'", ms(9000) => "'9s'";
    };
    setters.extend(in_section!(ServerSettings, ServerBuilder, bulkhead, list_bulkhead_setters()));
    setters.extend(in_section!(
        ServerSettings,
        ServerBuilder,
        rate_limit.get_or_insert_default(),
        list_rate_setters()
    ));
    setters.extend(in_route!(ServerSettings, ServerBuilder, "/a"));

    for seed in 0..SEED_COUNT {
        let rate = RateLimitSettings::default().calls(1);
        let mut expected = ServerSettings::default().rate_limit(rate.clone());
        let (builder, steps) = apply_random_setters(
            seed,
            &setters,
            &mut expected,
            Keel::server().rate_limit(rate),
            |builder, setter| (setter.on_builder)(builder),
            ServerBuilder::with,
        );
        let handle = builder.build().unwrap().handle();
        assert_eq!(handle.settings(), expected, "{steps}");
        handle.update(handle.settings()).unwrap();
        assert_eq!(handle.settings(), expected, "{steps}");
    }
}

fn check_layer<S: Debug + Default + DeserializeOwned + PartialEq, L>(
    setters: &[Setter<S>],
    create_layer: impl Fn() -> L,
    call_with: impl Fn(L, S) -> L,
    get_settings: impl Fn(&L) -> S,
) {
    for seed in 0..SEED_COUNT {
        let layer = create_layer();
        let mut expected = get_settings(&layer);
        let (layer, steps) = apply_random_setters(
            seed,
            setters,
            &mut expected,
            layer,
            |layer, setter| call_with(layer, (setter.on_builder)(S::default())),
            &call_with,
        );
        assert_eq!(get_settings(&layer), expected, "{steps}");
    }
}

#[test]
fn retry_layer() {
    check_layer(
        &list_retry_setters(),
        RetryLayer::http,
        |layer, settings| layer.with(settings).unwrap(),
        |layer| layer.handle().settings(),
    );
}

#[test]
fn bulkhead_layer() {
    check_layer(
        &list_bulkhead_setters(),
        || BulkheadLayer::call(5).adaptive(),
        |layer, settings| layer.with(settings).unwrap(),
        |layer| layer.handle().settings(),
    );
}

#[test]
fn rate_limit_layer() {
    check_layer(
        &list_rate_setters(),
        || RateLimitLayer::new(5, ms(500)).unwrap(),
        |layer, settings| layer.with(settings).unwrap(),
        |layer| layer.handle().settings(),
    );
}

#[test]
fn breaker_layer() {
    check_layer(
        &list_breaker_setters(),
        tower_keel::CircuitBreakerLayer::call,
        |layer, settings| layer.with(settings).unwrap(),
        |layer| layer.handle().settings(),
    );
}
