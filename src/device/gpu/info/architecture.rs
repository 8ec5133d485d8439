//! What LLVM says of AMD's architectures. The build script includes this file too.

/// Each generic target, with the architectures that run its code.
const GENERIC: &[(&str, &[&str])] = &[
    ("gfx9-generic", &["gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c"]),
    ("gfx9-4-generic", &["gfx942", "gfx950"]),
    ("gfx10-1-generic", &["gfx1010", "gfx1011", "gfx1012", "gfx1013"]),
    ("gfx10-3-generic", &["gfx1030", "gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036"]),
    (
        "gfx11-generic",
        &["gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"],
    ),
    ("gfx12-generic", &["gfx1200", "gfx1201"]),
    ("gfx12-5-generic", &["gfx1250", "gfx1251"]),
];

/// The oldest clang that builds the kernels.
pub const OLDEST_CLANG: u32 = 19;

/// The architectures that run the code of `target`. None unless it is generic.
pub fn covered_by(target: &str) -> &'static [&'static str] {
    GENERIC.iter().find(|(name, _)| *name == target).map_or(&[], |(_, covered)| covered)
}

/// The first release of clang that builds for `target`, or `None` for a target that is newer than this list.
pub fn first_clang(target: &str) -> Option<u32> {
    match target {
        "gfx950" | "gfx1153" | "gfx9-4-generic" => Some(20),
        // Support for these was under way when LLVM 21 branched.
        "gfx1250" | "gfx1251" => Some(22),
        "gfx12-5-generic" | "gfx1154" | "gfx1170" | "gfx1171" | "gfx1172" => Some(23),
        "gfx908" | "gfx90a" => Some(OLDEST_CLANG),
        _ => {
            let is_listed =
                GENERIC.iter().any(|(name, covered)| *name == target || covered.contains(&target));
            (is_listed || target.starts_with("gfx8")).then_some(OLDEST_CLANG)
        }
    }
}

/// What to install to build for `target`, as words for a message.
pub fn compiler_for(target: &str) -> String {
    match first_clang(target) {
        Some(OLDEST_CLANG) => format!("clang and lld {OLDEST_CLANG} or later, or ROCm"),
        Some(major) => format!("clang and lld {major} or later, or a ROCm whose clang is that new"),
        None => format!("a release of clang and lld, or of ROCm, that knows {target}"),
    }
}
