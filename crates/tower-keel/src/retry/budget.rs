//! The retry budget, which has a token bucket for each key.

use std::fmt;
use std::sync::Arc;

pub(crate) use tower_keel_core::retry::Balance;
pub use tower_keel_core::retry::BudgetSettings;

use crate::key::Key;
use crate::registry::{Entry, Registry, State};
use crate::settings::SettingsError;
use crate::telemetry::Reporter;

/// Limits retries and hedges to a ratio of calls, so that they cannot overload a failing backend.
///
/// Each call through a retry layer deposits a fraction of a token, and each retry withdraws one.
/// Clones share one balance; give them to several layers with `paid_by`.
#[derive(Clone, Debug)]
pub struct Budget {
    unkeyed: Arc<Balance>,
    balances: Arc<dyn Balances>,
}

/// The balance of a [`Budget`] for one key.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct BudgetSnapshot {
    /// The key, or `None` for requests that have none.
    pub key: Option<String>,
    /// Retries that can be made now, or `None` if they are not limited.
    pub balance: Option<f64>,
}

impl Budget {
    /// A budget with the given settings.
    ///
    /// # Errors
    /// Names a field that is out of range.
    pub fn new(settings: BudgetSettings) -> Result<Self, SettingsError> {
        settings.validate().map(|()| Self::from_registry(Registry::<Arc<Balance>>::new(settings)))
    }

    /// A budget that allows every retry.
    pub fn unlimited() -> Self {
        Self::from_registry(Registry::<Arc<Balance>>::new(BudgetSettings::default().enabled(false)))
    }

    /// Retries that requests with no key can make now, or `None` if they are not limited.
    pub fn balance(&self) -> Option<f64> {
        self.unkeyed.get_token_count()
    }

    /// The balance for requests with no key, then for each key.
    pub fn snapshot(&self) -> Vec<BudgetSnapshot> {
        self.balances.take_snapshot()
    }

    /// The settings in force.
    pub fn settings(&self) -> BudgetSettings {
        self.balances.get_settings()
    }

    /// Replaces the settings. Balances are kept, up to the new cap.
    ///
    /// # Errors
    /// Names a field that is out of range, and changes nothing.
    pub fn update(&self, settings: BudgetSettings) -> Result<(), SettingsError> {
        settings.validate().map(|()| self.balances.update_settings(settings))
    }

    /// The balances that the entries of `registry` hold.
    pub(crate) fn from_registry<T: KeyedBalance>(registry: Arc<Registry<T>>) -> Self {
        Self { unkeyed: registry.unkeyed.state.get_balance().clone(), balances: registry }
    }

    #[inline]
    pub(crate) fn get_unkeyed(&self) -> &Balance {
        &self.unkeyed
    }

    pub(crate) fn get_balance(&self, key: &Key<'_>) -> Arc<Balance> {
        self.balances.get_balance(key)
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::from_registry(Registry::<Arc<Balance>>::new(BudgetSettings::default()))
    }
}

/// State for one key that holds a balance: a budget's own, or a preset's origin.
pub(crate) trait KeyedBalance:
    State<Settings: Send + Sync> + fmt::Debug + Send + Sync + 'static
{
    fn get_balance(&self) -> &Arc<Balance>;

    fn get_budget_settings(settings: &mut Self::Settings) -> &mut BudgetSettings;
}

/// A registry of [`KeyedBalance`]s, whatever else they hold.
trait Balances: fmt::Debug + Send + Sync {
    fn get_balance(&self, key: &Key<'_>) -> Arc<Balance>;
    fn take_snapshot(&self) -> Vec<BudgetSnapshot>;
    fn get_settings(&self) -> BudgetSettings;
    fn update_settings(&self, settings: BudgetSettings);
}

impl<T: KeyedBalance> Balances for Registry<T> {
    fn get_balance(&self, key: &Key<'_>) -> Arc<Balance> {
        self.get(Some(key.clone())).state.get_balance().clone()
    }

    fn take_snapshot(&self) -> Vec<BudgetSnapshot> {
        let take_snapshot = |entry: Arc<Entry<T>>| BudgetSnapshot {
            key: entry.reporter.key_text(),
            balance: entry.state.get_balance().get_token_count(),
        };
        self.all().into_iter().map(take_snapshot).collect()
    }

    fn get_settings(&self) -> BudgetSettings {
        T::get_budget_settings(&mut self.settings()).clone()
    }

    fn update_settings(&self, budget: BudgetSettings) {
        self.modify(|settings| *T::get_budget_settings(settings) = budget);
    }
}

impl State for Arc<Balance> {
    type Settings = BudgetSettings;

    fn max_keys(settings: &BudgetSettings) -> u32 {
        settings.max_keys
    }

    fn new(settings: &Arc<BudgetSettings>, _: &Reporter, _: Option<&Self>) -> Self {
        Arc::new(Balance::new(settings))
    }

    fn update(&self, settings: &Arc<BudgetSettings>) {
        Balance::update(self, settings);
    }

    fn is_holding_back(&self) -> bool {
        self.is_empty()
    }
}

impl KeyedBalance for Arc<Balance> {
    fn get_balance(&self) -> &Arc<Balance> {
        self
    }

    fn get_budget_settings(settings: &mut BudgetSettings) -> &mut BudgetSettings {
        settings
    }
}
