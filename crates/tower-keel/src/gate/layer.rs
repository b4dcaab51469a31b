//! The generic layer for all gates.

use std::marker::PhantomData;
use std::sync::Arc;

use tower_layer::Layer;

use super::{Gate, GateHandle, Gated};
use crate::registry::Registry;
use crate::rules::{Plain, Unpartitioned};
use crate::settings::SettingsError;

/// Puts the gate `G` in front of a service. Clones share its state and settings.
///
/// `P` is the protocol's [rules](super::GateRules), `K` splits the state by key, and `Q` determines
/// whether calls can wait.
pub struct GateLayer<G: Gate, P = Plain, K = Unpartitioned, Q = <G as Gate>::Queue> {
    pub(crate) rules: P,
    pub(super) partition: K,
    pub(super) states: Arc<Registry<G>>,
    pub(crate) unready_when_refusing: bool,
    queue: PhantomData<Q>,
}

opaque_debug!(GateLayer<G: Gate, P, K, Q>);

impl<G: Gate> GateLayer<G> {
    /// For a plain call, with the given settings. [`rules`](Self::rules) adapts it to a protocol.
    ///
    /// # Errors
    /// Names a field that is out of range.
    pub fn from_settings(settings: G::Settings) -> Result<Self, SettingsError> {
        G::validate(&settings, G::Queue::CAN_WAIT).map(|()| Self::unchecked(Plain, settings))
    }
}

impl<G: Gate, P, Q> GateLayer<G, P, Unpartitioned, Q> {
    pub(crate) fn unchecked(rules: P, settings: G::Settings) -> Self {
        let states = Registry::new(settings);
        let queue = PhantomData;
        Self { rules, partition: Unpartitioned, states, unready_when_refusing: false, queue }
    }
}

impl<G: Gate, P, K, Q: Queue> GateLayer<G, P, K, Q> {
    /// Merges `settings` into the current ones with [`Gate::combine`], so a limit that was given to
    /// the constructor stays unless they set another. If the gate has settings that make calls wait,
    /// the inner service must then be `Clone`.
    ///
    /// # Errors
    /// Names a field that is out of range.
    pub fn with(self, settings: G::Settings) -> Result<GateLayer<G, P, K>, SettingsError> {
        let layer: GateLayer<G, P, K> = self.map(|rules, partition| (rules, partition));
        layer.handle().update(G::combine(layer.handle().settings(), settings))?;
        Ok(layer)
    }

    /// Replaces the rules, which define when a call ends and how its response is classified.
    pub fn rules<P2>(self, rules: P2) -> GateLayer<G, P2, K, Q> {
        self.map(|_, partition| (rules, partition))
    }

    /// Keeps a state for each key. Readiness comes before the key is known, so it is then always
    /// the inner service's.
    pub fn per_key<K2>(self, partition: K2) -> GateLayer<G, P, K2, Q> {
        self.map(|rules, _| (rules, partition))
    }

    listener_methods!(states.listeners);

    /// A handle on the state that every service made from this layer shares.
    pub fn handle(&self) -> GateHandle<G> {
        GateHandle::new(self.states.clone(), Q::CAN_WAIT)
    }

    pub(crate) fn map<P2, K2, Q2>(
        self,
        change: impl FnOnce(P, K) -> (P2, K2),
    ) -> GateLayer<G, P2, K2, Q2> {
        let Self { rules, partition, states, unready_when_refusing, .. } = self;
        let (rules, partition) = change(rules, partition);
        GateLayer { rules, partition, states, unready_when_refusing, queue: PhantomData }
    }
}

impl<G: Gate, P: Clone, K: Clone, Q> Clone for GateLayer<G, P, K, Q> {
    fn clone(&self) -> Self {
        let rules = self.rules.clone();
        let partition = self.partition.clone();
        Self { rules, partition, states: self.states.clone(), ..*self }
    }
}

impl<S, G: Gate, P: Clone, K: Clone, Q> Layer<S> for GateLayer<G, P, K, Q> {
    type Service = Gated<S, G, P, K, Q>;

    fn layer(&self, inner: S) -> Self::Service {
        Gated::new(inner, Arc::new(self.clone()))
    }
}

/// Whether a gate's layer can make calls wait: [`NoQueue`] or [`Queued`].
pub trait Queue {
    /// True for [`Queued`].
    const CAN_WAIT: bool;
}

/// Marks a layer whose calls never wait, so the inner service need not be `Clone`.
#[derive(Clone, Copy, Debug)]
pub struct NoQueue;

/// Marks a layer whose calls may wait. A queued call owns the inner service, so it must be `Clone`.
#[derive(Clone, Copy, Debug)]
pub struct Queued;

impl Queue for NoQueue {
    const CAN_WAIT: bool = false;
}

impl Queue for Queued {
    const CAN_WAIT: bool = true;
}

/// How a queued call obtains its service.
pub trait TakeService<S> {
    /// Takes the ready service, and leaves a clone in its place.
    fn take(service: &mut S) -> S;
}

impl<S> TakeService<S> for NoQueue {
    fn take(_: &mut S) -> S {
        panic!("a gate whose `Queue` is `NoQueue` made a call wait")
    }
}

impl<S: Clone> TakeService<S> for Queued {
    fn take(service: &mut S) -> S {
        let unready = service.clone();
        std::mem::replace(service, unready)
    }
}
