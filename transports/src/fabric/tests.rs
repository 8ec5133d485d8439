//! What can be tested without a provider. The tests of whole jobs on test hosts do the rest.

use std::fmt::Write as _;
use std::io::Write as _;
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};
use std::{env, fs, io};

use super::offer::nearness;
use super::sys::*;

#[test]
fn our_declarations_agree_with_the_headers() {
    let mut source = String::new();
    for header in ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_tagged"] {
        writeln!(source, "#include <rdma/{header}.h>").unwrap();
    }
    if compile(&source).is_err() {
        assert!(env::var_os("CONVOKE_TEST_NO_SKIP").is_none_or(|value| value != "1"), "may not skip");
        return writeln!(io::stderr(), "skipped: there is no C compiler with libfabric's headers").unwrap();
    }

    let mut check = |claim: String| writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    for (name, value) in CONSTANTS {
        check(format!("{name} == {value}ull"));
    }
    for (name, field, offset, size) in FIELDS {
        let field = field.trim_start_matches("r#");
        check(format!("offsetof(struct {name}, {field}) == {offset}"));
        check(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
    }
    // We allocate these, so they must be whole.
    check(format!("sizeof(struct fi_av_attr) == {}", size_of::<fi_av_attr>()));
    check(format!("sizeof(struct fi_cq_attr) == {}", size_of::<fi_cq_attr>()));
    check(format!("sizeof(struct fi_cq_msg_entry) == {}", size_of::<fi_cq_msg_entry>()));
    check(format!("sizeof(struct fi_cq_err_entry) <= {}", 2 * size_of::<fi_cq_err_entry>()));
    check(format!("sizeof(struct fi_context2) == {}", size_of::<fi_context2>()));
    compile(&source).unwrap_or_else(|complaints| panic!("{complaints}"));
}

#[test]
fn a_card_behind_the_same_switch_is_nearest_and_one_on_another_socket_farthest() {
    let root = tempfile::tempdir().unwrap();
    let places = [
        ("0000:1a:00.0", "root0/port/switch/left", 0),
        ("0000:1b:00.0", "root0/port/switch/right", 0),
        ("0000:2c:00.0", "root0/other", 0),
        ("0000:4d:00.0", "root1/port", 0),
        ("0000:8e:00.0", "root2/port", 1),
    ];
    for (id, bridges, node) in places {
        let device = root.path().join(bridges).join(id);
        fs::create_dir_all(&device).unwrap();
        fs::write(device.join("numa_node"), node.to_string()).unwrap();
        symlink(device, root.path().join(id)).unwrap();
    }
    let scores = places.map(|(id, ..)| nearness(root.path(), id, "0000:1A:00.0"));
    assert!(scores.is_sorted_by(|a, b| a > b), "{scores:?}");
    assert_eq!(nearness(root.path(), "0000:ff:00.0", "0000:1a:00.0"), 0);
}

fn compile(source: &str) -> io::Result<()> {
    let mut compiler = Command::new("cc");
    let mut child =
        compiler.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    child.stdin.take().unwrap().write_all(source.as_bytes())?;
    let output = child.wait_with_output()?;
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| io::Error::other(String::from_utf8_lossy(&output.stderr)))
}
