//! Partial and short faults cost no more calls than they do with no middleware.

use keel_sim::named::list_scenarios;
use keel_sim::{Subject, evaluate};

#[test]
fn partial_faults_meet_targets() {
    for name in ["batch_short_outage", "batch_broken_items", "broken_tenant"] {
        let named = list_scenarios().into_iter().find(|named| named.name == name).unwrap();
        let misses = named.list_misses(&evaluate(&named.scenario, Subject::Presets));
        assert!(misses.is_empty(), "{name}: {misses:?}");
    }
}
