//! A quick range of generated scenarios. `keel-lab scenarios` runs any range, with all goals.

use keel_sim::{Subject, generate_scenario, simulate};

/// The presets fail no call where no middleware fails none, and fewer calls in total.
#[test]
fn generated_scenarios() {
    let mut preset_total = 0;
    let mut baseline_total = 0;
    for seed in 0..16 {
        let scenario = generate_scenario(seed);
        let [preset, baseline] = [Subject::Presets, Subject::None]
            .map(|subject| simulate(&scenario, subject).count_failures());
        assert!(baseline > 0 || preset == 0, "seed {seed}: {preset} calls failed");
        preset_total += preset;
        baseline_total += baseline;
    }
    assert!(preset_total < baseline_total, "{preset_total} calls failed, of {baseline_total}");
}
