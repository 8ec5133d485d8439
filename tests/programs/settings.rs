//! Where settings come from, and the page that lists them.

use std::fs;

use crate::program::{assert_refused, assert_says, host, output};
use crate::support::tools::project_dir;

#[test]
fn nccls_file_sets_what_the_environment_leaves_unset() {
    let home = tempfile::tempdir().unwrap();
    let lines = "# NCCL_MAX_CTAS=1\nNCCL_DEBUG=VERSION\n\nNCCL_MAX_CTAS=many\r\nNCCL_SOCKET_IFNAME==none\n";
    fs::write(home.path().join(".nccl.conf"), lines).unwrap();
    let mut command = host("all_reduce_perf -b 8 -e 8");
    command.env("HOME", home.path());
    assert_refused(command.env("NCCL_DEBUG", "NONE"), &["NCCL_MAX_CTAS is \"many\""]);
    assert_says(&output(command.env_remove("NCCL_DEBUG").env("NCCL_MAX_CTAS", "2"), 0), &["INFO version"]);
    output(command.env_remove("NCCL_MAX_CTAS").env("NCCL_CONF_FILE", home.path().join("other")), 0);
}

#[test]
fn a_line_of_nccls_file_that_is_no_setting_gets_a_warning() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "# A comment\n\nNCCL_MAX_CTAS=0x10\nexport NCCL_IB_DISABLE=1\n").unwrap();
    let text = output(host("all_reduce_perf -b 8 -e 8 -g 2").env("NCCL_CONF_FILE", file.path()), 0);
    assert_says(&text, &["line 4 of", "export NCCL_IB_DISABLE=1"]);
    assert_eq!(text.matches("is ignored, since").count(), 1);
}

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
