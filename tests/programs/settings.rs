//! The page of settings keeps up with the code.

use std::fs;

use crate::program::assert_says;
use crate::support::tools::project_dir;

#[test]
fn every_variable_that_the_library_and_its_build_read_is_on_the_page() {
    let read = |path: &str| fs::read_to_string(project_dir().join(path)).unwrap();
    let sources =
        ["src/config.rs", "src/device/mod.rs", "build/cache.rs", "build/compiler.rs", "build/target.rs"];
    let code = sources.map(read).concat();
    let is_variable = |text: &&str| {
        text.trim_end_matches('_').contains('_')
            && text.chars().all(|c| matches!(c, 'A'..='Z' | '0'..='9' | '_'))
    };
    let variables: Vec<_> = code.split('"').filter(is_variable).collect();
    assert!(
        variables.contains(&"CONVOKE_TIMEOUT") && variables.contains(&"CONVOKE_GPU_ARCHS"),
        "{variables:?}"
    );
    assert_says(&read("docs/settings.md"), &variables);
}
