//! The headers against NCCL's own, and against what the library exports.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use crate::support::{Process, tools};

const NCCL_H: &str = include_str!("../../include/nccl.h");
const CONVOKE_H: &str = include_str!("../../include/convoke.h");

/// Changing this list changes the ABI.
const SYMBOLS: &str = include_str!("symbols.txt");

#[test]
fn the_exported_symbols_are_those_of_the_snapshot() {
    let Some(exported) = exports(&tools::library()) else { return };
    let has_alias = |name: &&str| name.starts_with("nccl") || name.starts_with("msccl");
    let aliases = SYMBOLS.lines().filter(has_alias).map(|name| format!("p{name}"));
    let expected = SYMBOLS.lines().map(String::from).chain(aliases).collect();
    assert_eq!(exported.symmetric_difference(&expected).collect::<Vec<_>>(), [""; 0]);
    assert_eq!(functions().difference(&expected).collect::<Vec<_>>(), [""; 0]);
}

/// A client that imports one function more than we export does not load at all.
#[test]
fn every_symbol_of_nccls_newest_wheel_is_exported() {
    let Some(real) = tools::nccl_library() else { return };
    let (Some(theirs), Some(ours)) = (exports(&real), exports(&tools::library())) else { return };
    assert!(theirs.contains("ncclAllReduce"), "{theirs:?}");
    assert_eq!(theirs.difference(&ours).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn a_cpp_program_gets_rccls_dump() {
    let Some(_) = tools::program("c++") else { return };
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("dump");
    tools::compile_c("tests/abi/dump.cc", &program, &["-DCONVOKE_NO_VENDOR_HEADERS", "-lstdc++"]);
    Process::run(std::process::Command::new(program).env("CONVOKE_DEVICE", "host")).success();
}

#[test]
fn every_value_layout_and_signature_is_nccls() {
    let (Some(real), Some(_)) = (tools::nccl_header(), tools::program("c++")) else { return };
    let folder = tempfile::tempdir().unwrap();
    let types = "typedef struct CUstream_st *cudaStream_t; typedef struct CUevent_st *cudaEvent_t;";
    fs::write(folder.path().join("cuda_runtime.h"), format!("#include <stddef.h>\n{types}")).unwrap();
    fs::write(folder.path().join("cuda_fp16.h"), "").unwrap();
    fs::write(folder.path().join("facts.inc"), facts(&fs::read_to_string(&real).unwrap())).unwrap();

    let describe = |header: &Path| {
        let program = folder.path().join("describe");
        let mut compiler = tools::program("c++").unwrap();
        compiler.args(["-w", "-DNCCL_OS_LINUX", "-I"]).arg(folder.path()).arg("-include").arg(header);
        Process::run(
            compiler.arg(tools::project_dir().join("tests/abi/describe.cc")).arg("-o").arg(&program),
        )
        .success();
        Process::run(&mut std::process::Command::new(program)).success()
    };
    let (ours, theirs) = (describe(&tools::project_dir().join("include/nccl.h")), describe(&real));
    assert!(ours.lines().count() > 120, "{ours}");
    ours.lines().zip(theirs.lines()).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
}

#[test]
fn the_headers_compile_as_strict_c_and_cpp() {
    for (compiler, language, standard) in [("cc", "c", "-std=c99"), ("c++", "c++", "-std=c++11")] {
        let Some(mut compiler) = tools::program(compiler) else { return };
        compiler.current_dir(tools::project_dir().join("include")).args([
            "-x",
            language,
            standard,
            "-fsyntax-only",
        ]);
        Process::run(compiler.args([
            "-Wall",
            "-Wextra",
            "-Wundef",
            "-pedantic",
            "-Werror",
            "convoke.h",
            "rccl/rccl.h",
        ]))
        .success();
    }
}

#[test]
fn a_hip_program_gets_its_runtimes_header_and_stream_type() {
    let (Some(hip), Some(mut compiler)) = (tools::hip6(), tools::program("c++")) else { return };
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("hip.cc");
    fs::write(&source, "#include <rccl/rccl.h>\nconvokeStream_t *stream = (hipStream_t *)0;\n").unwrap();
    compiler.args(["-fsyntax-only", "-D__HIP_PLATFORM_AMD__", "-isystem"]).arg(hip.join("include"));
    Process::run(compiler.arg("-I").arg(tools::project_dir().join("include")).arg(source)).success();
}

fn exports(library: &Path) -> Option<BTreeSet<String>> {
    let listed =
        Process::run(tools::program("nm")?.args(["--dynamic", "--defined-only"]).arg(library)).success();
    Some(listed.lines().filter_map(|line| line.split(' ').nth(2)).map(String::from).collect())
}

/// The functions that the headers declare.
pub fn functions() -> BTreeSet<String> {
    let declared = |line: &str| {
        let rest =
            ["ncclResult_t ", "const char *", "void "].iter().find_map(|result| line.strip_prefix(result))?;
        Some(rest.split_once('(')?.0.to_owned())
    };
    NCCL_H.lines().chain(CONVOKE_H.lines()).filter_map(declared).collect()
}

pub fn words(text: &str) -> BTreeSet<String> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').map(String::from).collect()
}

/// A line of `describe.cc` for each constant, field and function of our header.
fn facts(real: &str) -> String {
    const DIFFERENT: &str = "NCCL_H_ NCCL_MAJOR NCCL_MINOR NCCL_PATCH NCCL_SUFFIX NCCL_VERSION_CODE";
    let (mut facts, mut fields) = (Vec::new(), Vec::new());
    for line in NCCL_H.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["#define", name, ..]
                if DIFFERENT.contains(name) || name.contains('(') || name.ends_with("INITIALIZER") => {}
            ["#define", name, ..] | [name, "=", ..] => facts.push(format!("VALUE({name})")),
            ["}", name] if name.ends_with(';') => {
                let name = name.trim_end_matches(';');
                facts.push(format!("VALUE(sizeof({name}))"));
                facts.extend(fields.drain(..).map(|field| format!("FIELD({name}, {field})")));
            }
            ["size_t" | "int" | "unsigned" | "const" | "float", ..]
                if line.starts_with("    ") && !line.starts_with("     ") =>
            {
                fields.extend(line.split(';').next().and_then(|field| field.rsplit([' ', '*']).next()));
            }
            _ => {}
        }
    }
    facts.extend(functions().intersection(&words(real)).map(|name| format!("FUNCTION({name})")));
    facts.join("\n")
}
