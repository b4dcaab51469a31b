//! The rules of [`Store`], as checks that any store can be run against.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderMap, StatusCode};
use tokio::time::sleep;

use crate::outcome::Outcome;
use crate::record::{Claim, Fingerprint, FormatVersion, Record, ScopeId, Token};
use crate::store::Store;

/// The checks wait for `SHORT` to elapse, and never reach `LONG`. None depends on an operation being
/// fast, so a slow machine cannot fail them.
const SHORT: Duration = Duration::from_millis(200);
const LONG: Duration = Duration::from_secs(600);

/// Checks that `store` follows the rules of [`Store`].
///
/// It waits about two seconds on tokio's clock, which must advance with the store's. It uses
/// random keys, so the store need not be empty, and leaves a few dozen records behind.
///
/// ```
/// use tower_keel_store::{MemoryStore, conformance};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() {
/// conformance::check(&MemoryStore::new()).await;
/// # }
/// ```
///
/// # Panics
///
/// At the first rule that the store breaks, with a message that states the rule.
pub async fn check(store: &impl Store) {
    let store = &CheckedStore(store);
    check_concurrent_claims(store).await;
    check_outcome_round_trip(store).await;
    check_token_required(store).await;
    check_completed_record_immutable(store).await;
    check_lease_renewal(store).await;
    check_expiry(store).await;
    check_retention_follows_lease(store).await;
    check_max_durations(store).await;
}

async fn check_concurrent_claims(store: &CheckedStore<'_, impl Store>) {
    for _ in 0..10 {
        let first = create_claim(LONG, LONG);
        let competitors: Vec<_> = (0..20).map(|_| create_competitor(&first)).collect();
        let records = join_all(competitors.iter().map(|claim| store.claim(claim))).await;
        let winner = records[0].token;
        assert!(
            records.iter().all(|record| record.token == winner),
            "concurrent claims must see one record"
        );
        let winner = competitors.iter().find(|claim| claim.token == winner);
        let winner = winner.expect("a new record must have the token of the claim that made it");
        assert!(store.try_acquire(winner).await, "repeating a claim must find its own record");
        assert!(store.release(winner).await, "the holder must be able to release");
        assert!(store.try_acquire(&first).await, "a released key must be free");
    }
}

async fn check_outcome_round_trip(store: &CheckedStore<'_, impl Store>) {
    for length in [0, 256, 1 << 20] {
        let body: Bytes = (0..length).map(|index| index as u8).collect();
        let outcome = Outcome::from_response(StatusCode::OK, &HeaderMap::new(), &body, None);
        let claim = store.acquire_new_record(LONG, LONG).await;
        assert!(store.complete(&claim, &outcome).await, "the holder must be able to complete");
        let record = store.read_record(&claim).await;
        assert_eq!(record.token, claim.token, "a completed record must keep its token");
        let actual = record.outcome.map(|outcome| outcome.to_bytes());
        assert!(actual == Some(outcome.to_bytes()), "an outcome must be returned byte for byte");
    }
}

async fn check_token_required(store: &CheckedStore<'_, impl Store>) {
    let holder = store.acquire_new_record(LONG, LONG).await;
    let other = Claim { lease: Duration::ZERO, ..create_competitor(&holder) };
    assert!(!store.try_modify(&other).await, "another token must change nothing");
    let record = store.read_record(&holder).await;
    assert!(
        record.token == holder.token && !record.lease_ended && record.outcome.is_none(),
        "a rejected change must leave the record as it was"
    );

    let absent = create_claim(LONG, LONG);
    assert!(!store.try_modify(&absent).await, "an absent record must not be changed");
    assert!(
        store.try_acquire(&create_competitor(&absent)).await,
        "only a claim may create a record"
    );
}

async fn check_completed_record_immutable(store: &CheckedStore<'_, impl Store>) {
    let claim = store.acquire_new_record(LONG, LONG).await;
    let outcome = Outcome::not_stored(StatusCode::CREATED);
    store.complete(&claim, &outcome).await;
    assert!(!store.try_modify(&claim).await, "a completed record must reject even its own token");
    let actual = store.read_record(&claim).await.outcome.map(|outcome| outcome.to_bytes());
    assert_eq!(actual, Some(outcome.to_bytes()), "the first outcome must stay");
}

async fn check_lease_renewal(store: &CheckedStore<'_, impl Store>) {
    let claim = store.acquire_new_record(SHORT, LONG).await;
    sleep(SHORT * 2).await;
    for _ in 0..2 {
        let record = store.read_record(&claim).await;
        assert_eq!(record.token, claim.token, "a record must outlive its lease");
        assert!(record.lease_ended, "a lease must end, and another claim must not renew it");
    }
    assert!(store.renew(&Claim { lease: LONG, ..claim }).await, "a late renewal must count");
    assert!(!store.read_record(&claim).await.lease_ended, "a renewal must start a new lease");
    store.renew(&Claim { lease: Duration::ZERO, ..claim }).await;
    assert!(
        store.read_record(&claim).await.lease_ended,
        "a renewal with a zero lease must end the lease"
    );
    assert!(store.complete(&claim, &Outcome::failed()).await, "a late outcome must count");
}

async fn check_expiry(store: &CheckedStore<'_, impl Store>) {
    let abandoned = create_claim(SHORT, SHORT);
    store.claim(&abandoned).await;
    let completed = store.acquire_new_record(LONG, SHORT).await;
    store.complete(&completed, &Outcome::failed()).await;
    sleep(SHORT * 3).await;
    for old in [abandoned, completed] {
        assert!(!store.try_modify(&old).await, "an expired record must count as absent");
        let new = Claim { lease: LONG, ..create_competitor(&old) };
        assert!(
            store.try_acquire(&new).await,
            "an expired key must be free, with no outcome left over"
        );
    }
}

async fn check_retention_follows_lease(store: &CheckedStore<'_, impl Store>) {
    let claimed = store.acquire_new_record(LONG, SHORT).await;
    let renewed = store.acquire_new_record(LONG, SHORT).await;
    store.renew(&renewed).await;
    sleep(SHORT * 2).await;
    for claim in [claimed, renewed] {
        assert_eq!(
            store.read_record(&claim).await.token,
            claim.token,
            "retention must follow the lease"
        );
    }
}

async fn check_max_durations(store: &CheckedStore<'_, impl Store>) {
    let claim = store.acquire_new_record(Duration::MAX, Duration::MAX).await;
    assert!(store.renew(&claim).await, "the maximum durations must not expire a record");
    assert!(!store.read_record(&claim).await.lease_ended, "the maximum lease must not end");
    store.release(&claim).await;
}

fn create_claim(lease: Duration, retention: Duration) -> Claim {
    Claim { scope: Some(ScopeId::from_identity(b"conformance")), ..Claim::random(lease, retention) }
}

/// Creates a claim on the same record with another token.
fn create_competitor(claim: &Claim) -> Claim {
    let fingerprint = Fingerprint { version: FormatVersion::CanonicalBody, hash: [0; 16] };
    Claim { token: Token::new(fingerprint, true), ..*claim }
}

/// Panics on any error of the store.
struct CheckedStore<'a, S>(&'a S);

impl<S: Store> CheckedStore<'_, S> {
    async fn claim(&self, claim: &Claim) -> Record {
        self.0.claim(claim).await.expect("claim must not fail")
    }

    async fn renew(&self, claim: &Claim) -> bool {
        self.0.renew(claim).await.expect("renew must not fail")
    }

    async fn complete(&self, claim: &Claim, outcome: &Outcome) -> bool {
        self.0.complete(claim, outcome).await.expect("complete must not fail")
    }

    async fn release(&self, claim: &Claim) -> bool {
        self.0.release(claim).await.expect("release must not fail")
    }

    async fn try_acquire(&self, claim: &Claim) -> bool {
        let record = self.claim(claim).await;
        record.token == claim.token && record.outcome.is_none()
    }

    async fn acquire_new_record(&self, lease: Duration, retention: Duration) -> Claim {
        let claim = create_claim(lease, retention);
        assert!(self.try_acquire(&claim).await, "a claim on a new key must win");
        claim
    }

    async fn read_record(&self, claim: &Claim) -> Record {
        self.claim(&Claim { lease: LONG, ..create_competitor(claim) }).await
    }

    async fn try_modify(&self, claim: &Claim) -> bool {
        self.renew(claim).await
            || self.complete(claim, &Outcome::failed()).await
            || self.release(claim).await
    }
}
