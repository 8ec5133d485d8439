//! The structs that Rust and the kernels share agree field by field.

#[allow(dead_code, reason = "only the layouts matter")]
#[path = "../src/executor/gpu/layout.rs"]
mod launch;
#[allow(dead_code, reason = "only the layouts matter")]
#[path = "../src/status/layout.rs"]
mod status;
#[path = "support/mod.rs"]
mod support;

use std::mem::offset_of;

use convoke_transports::{CELLS, Geometry};
use status::{Head, Record};
use support::{Ended, Process, tools};

macro_rules! offsets {
    ($ours:ident as $theirs:ident: $($field:ident),*) => {[
        format!("sizeof({}) == {}", stringify!($theirs), size_of::<$ours>()),
        $(format!("offsetof({}, {}) == {}", stringify!($theirs), stringify!($field), offset_of!($ours, $field))),*
    ]};
}

#[test]
fn every_field_has_the_same_place_and_size_in_the_kernels() {
    let mut claims = vec![
        format!("kMaxLanes == {} && kMaxLinks == {}", launch::MAX_LANES, launch::MAX_LINKS),
        format!("kPeerBits == {}", status::PEER_BITS),
        format!("kCells == {CELLS} && kCellsAt + kCells * kCellBytes == {}", Geometry::SLOTS_AT),
        format!(
            "sizeof(State) <= {} && offsetof(State, closed) == {}",
            launch::STATE_BYTES,
            launch::CLOSED_AT
        ),
    ];
    launch::for_each_field(|name, bytes, field, offset, size| {
        claims.push(format!("sizeof({name}) == {bytes}"));
        claims.push(format!("offsetof({name}, {field}) == {offset} && sizeof({name}::{field}) == {size}"));
    });
    claims.extend(offsets!(Record as Record: beat, ended, call, delay_ns, came_last));
    claims.extend(
        offsets!(Head as Status: abort, faulted, mine, theirs, waited, reading, waited_ns, awaited, abort_copies),
    );
    if let Some(ended) = compile(&claims) {
        ended.success();
    }
}

#[test]
fn a_field_in_another_place_is_found() {
    let Some(ended) = compile(&["offsetof(Link, theirs) == 0".into()]) else { return };
    assert!(!ended.status.success() && ended.output.contains("static assert"), "{ended}");
}

fn compile(claims: &[String]) -> Option<Ended> {
    let checks: String = claims.iter().map(|claim| format!("static_assert({claim});\n")).collect();
    let source = tempfile::Builder::new().suffix(".cc").tempfile().unwrap();
    let head = "#include <cstddef>\n#include \"layout.h\"\nusing Run = Outline::Run;\n";
    std::fs::write(&source, format!("{head}{checks}")).unwrap();
    let flags = "-std=c++17 -fsyntax-only -DCONVOKE_STAND_IN -iquote tests/stand_in -iquote kernels";
    let mut compiler = tools::program("c++")?;
    Some(Process::run(
        compiler.current_dir(env!("CARGO_MANIFEST_DIR")).args(flags.split(' ')).arg(source.path()),
    ))
}
