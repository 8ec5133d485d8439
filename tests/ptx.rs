//! The PTX suits every driver that convoke runs on, whichever compiler made it.

#[path = "../build/ptx.rs"]
mod ptx;
#[path = "support/mod.rs"]
mod support;

use std::fs;
use std::path::Path;

#[test]
fn the_embedded_ptx_has_the_version_of_the_oldest_driver() {
    let Ok(text) = fs::read_to_string(Path::new(env!("CONVOKE_CODE_DIR")).join("cuda.ptx")) else {
        return support::skip("this build has no code for NVIDIA GPUs");
    };
    let stamps: Vec<_> = text.lines().filter_map(|line| line.strip_prefix(".version ")).collect();
    assert_eq!(stamps, ["7.8"]);
}

#[test]
fn restamping_changes_only_the_version_and_a_hint_that_older_drivers_lack() {
    let from_nvcc = ".version 9.2\n.target sm_75\n\t.pragma \"nounroll\";\n\
                     \t.pragma \"used_bytes_mask 255\";\n\tld.v4.u32 {%r1, %r2, %r3, %r4}, [%rd1];\n";
    let wanted = ".version 7.8\n.target sm_75\n\t.pragma \"nounroll\";\n\
                  \tld.v4.u32 {%r1, %r2, %r3, %r4}, [%rd1];\n";
    assert_eq!(ptx::restamp(from_nvcc), wanted);
}
