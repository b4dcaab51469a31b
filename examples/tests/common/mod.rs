use std::path::PathBuf;

/// The path of the example `name`, in the output directory of the profile that built this test.
pub fn find_example(name: &str) -> PathBuf {
    let test = std::env::current_exe().unwrap();
    let mut candidates = test.ancestors().map(|directory| directory.join("examples").join(name));
    let built = candidates.find(|candidate| candidate.is_file());
    built.unwrap_or_else(|| panic!("{name} is missing: cargo build --examples --all-features"))
}
