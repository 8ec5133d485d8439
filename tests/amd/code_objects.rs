//! Reads each embedded code object for what LLVM's AMDGPU memory model asks around a flag, and for
//! anything that a card in a chipset slot, or an old runtime, could not provide.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::code_dir;
use crate::support::{Process, skip, tools};

const KERNELS: [&str; 6] = [
    "ncclKernel_convoke_flagged",
    "ncclKernel_convoke_group",
    "ncclKernel_convoke_collective",
    "ncclKernel_convoke_wait",
    "ncclKernel_convoke_probe",
    "ncclKernel_convoke_stamp",
];
/// Every runtime gives a queue this much scratch for each thread without fuss.
const MOST_SCRATCH: usize = 256;

// Whatever their spelling, waits until none of these is outstanding. gfx9 counts its stores as loads.
const LOADS_DONE: &str = "(loads done)";
const STORES_DONE: &str = "(stores done)";

/// What the memory model prescribes at system scope. An instruction is its mnemonic and cache controls.
struct Family {
    /// How the names of its targets begin.
    prefixes: &'static [&'static str],
    wave: usize,
    load: &'static str,
    /// A volatile load of 16 bytes. On gfx11 it has `dlc` too, which an atomic load lacks there.
    poll: &'static str,
    store: &'static str,
    store_register: &'static str,
    /// After the load of a flag.
    acquire: &'static [&'static str],
    /// Before the store of a flag. The last is the wait.
    release: &'static [&'static str],
}

const GFX908: Family = Family {
    prefixes: &["gfx908", "gfx906", "gfx9-generic"],
    wave: 64,
    load: "global_load_dwordx2 glc",
    poll: "global_load_dwordx4 glc",
    store: "global_store_dwordx2",
    store_register: "global_store_dword",
    acquire: &[LOADS_DONE, "buffer_wbinvl1_vol"],
    release: &[LOADS_DONE],
};

const GFX10: Family = Family {
    prefixes: &["gfx10"],
    wave: 32,
    load: "global_load_dwordx2 glc dlc",
    poll: "global_load_dwordx4 glc dlc",
    acquire: &[LOADS_DONE, "buffer_gl1_inv", "buffer_gl0_inv"],
    release: &[STORES_DONE],
    ..GFX908
};

#[test]
fn gfx906_and_gfx908_keep_to_the_memory_model() {
    check(&GFX908);
}

#[test]
fn gfx90a_keeps_to_the_memory_model() {
    check(&Family {
        prefixes: &["gfx90a"],
        acquire: &[LOADS_DONE, "buffer_invl2", "buffer_wbinvl1_vol"],
        release: &["buffer_wbl2", LOADS_DONE],
        ..GFX908
    });
}

#[test]
fn gfx942_and_gfx950_keep_to_the_memory_model() {
    check(&Family {
        prefixes: &["gfx942", "gfx950", "gfx9-4"],
        wave: 64,
        load: "global_load_dwordx2 sc0 sc1",
        poll: "global_load_dwordx4 sc0 sc1",
        store: "global_store_dwordx2 sc0 sc1",
        store_register: "global_store_dword sc0 sc1",
        acquire: &[LOADS_DONE, "buffer_inv sc0 sc1"],
        release: &["buffer_wbl2 sc0 sc1", LOADS_DONE],
    });
}

#[test]
fn gfx10_keeps_to_the_memory_model() {
    check(&GFX10);
}

#[test]
fn gfx11_keeps_to_the_memory_model() {
    check(&Family {
        prefixes: &["gfx11"],
        load: "global_load_b64 glc",
        poll: "global_load_b128 glc dlc",
        store: "global_store_b64",
        store_register: "global_store_b32",
        ..GFX10
    });
}

#[test]
fn gfx12_keeps_to_the_memory_model() {
    check(&Family {
        prefixes: &["gfx12"],
        wave: 32,
        load: "global_load_b64 scope:SCOPE_SYS",
        poll: "global_load_b128 scope:SCOPE_SYS",
        store: "global_store_b64 scope:SCOPE_SYS",
        store_register: "global_store_b32 scope:SCOPE_SYS",
        acquire: &[LOADS_DONE, "global_inv scope:SCOPE_SYS"],
        release: &["global_wb scope:SCOPE_SYS", STORES_DONE],
    });
}

fn check(family: &Family) {
    let mut objects: Vec<_> = fs::read_dir(code_dir()).unwrap().map(|entry| entry.unwrap().path()).collect();
    let name = |path: &Path| path.file_name().unwrap().to_string_lossy().into_owned();
    objects.retain(|path| family.prefixes.iter().any(|prefix| name(path).starts_with(prefix)));
    if objects.is_empty() {
        skip(format_args!("this build has no code for {}", family.prefixes[0]));
    }
    for object in objects {
        let Some(headers) = output("llvm-readelf", &["--notes", "--dyn-syms"], &object) else { return };
        let Some(listing) = output("llvm-objdump", &["--disassemble"], &object) else { return };
        println!("{}", object.display());
        check_needs(family, &headers, &listing);
        for kernel in KERNELS {
            println!("  {kernel}");
            let code = instructions(&listing, kernel);
            let code: Vec<_> = code.iter().map(String::as_str).collect();
            match kernel {
                "ncclKernel_convoke_flagged"
                | "ncclKernel_convoke_group"
                | "ncclKernel_convoke_collective" => check_polls(family, &code),
                "ncclKernel_convoke_stamp" => {}
                _ => check_acquires(family, &code),
            }
            check_updates(&code);
            if name(&object).starts_with("gfx125") {
                check_cache_controls(&code);
            }
            if kernel != "ncclKernel_convoke_wait" {
                // A flagged line is valid by itself, and a stamp goes to the host. Neither needs a peer's flush.
                let has_slots = !matches!(
                    kernel,
                    "ncclKernel_convoke_flagged" | "ncclKernel_convoke_group" | "ncclKernel_convoke_stamp"
                );
                check_releases(family, &code, has_slots);
            }
        }
    }
}

fn check_needs(family: &Family, headers: &str, listing: &str) {
    let values = |key| headers.lines().filter_map(move |line| Some(line.split_once(key)?.1.trim()));
    let numbers = |key| values(key).map(|value| value.parse().unwrap()).collect::<Vec<usize>>();
    assert_eq!(numbers(".wavefront_size:"), [family.wave; KERNELS.len()]);
    // Hostcall's buffer would be a hidden argument.
    assert_eq!(values(".value_kind:").collect::<Vec<_>>(), ["by_value"; KERNELS.len()]);
    let scratch = numbers(".private_segment_fixed_size:");
    assert!(
        scratch.len() == KERNELS.len() && scratch.iter().all(|&bytes| bytes <= MOST_SCRATCH),
        "{scratch:?}"
    );
    assert!(!listing.contains("s_swappc"), "a call needs a stack");
    assert!(!listing.contains("MSG_INTERRUPT"), "an interrupt needs the host");
    let undefined: Vec<_> = values(" UND").filter(|name| !name.is_empty()).collect();
    assert!(undefined.is_empty(), "undefined: {undefined:?}");
}

fn check_acquires(family: &Family, code: &[&str]) {
    let acquire = [&[family.load], family.acquire].concat();
    assert!(code.windows(acquire.len()).any(|window| window == acquire), "no {acquire:?}");
}

/// Headers and lines cross a link 16 bytes at a time, and a poll invalidates no cache until it has found its flag.
fn check_polls(family: &Family, code: &[&str]) {
    let wide_store = family.store.replace("dwordx2", "dwordx4").replace("b64", "b128");
    assert!(code.contains(&&*wide_store), "no store of 16 bytes");
    let (wait, invalidation) = family.acquire.split_first().unwrap();
    assert!(code.windows(invalidation.len()).any(|window| window == invalidation), "no {invalidation:?}");

    let polls: Vec<_> = (0..code.len()).filter(|&at| code[at] == family.poll).collect();
    assert!(!polls.is_empty(), "no poll of 16 bytes");
    for at in polls {
        let before_test =
            code[at..].split(|instruction| instruction.starts_with("s_cbranch")).next().unwrap();
        assert!(before_test.contains(wait) && !before_test.contains(&invalidation[0]), "{before_test:?}");
    }
}

fn check_releases(family: &Family, code: &[&str], has_slots: bool) {
    let is_write = |instruction: &&str| instruction.contains("_store_") || instruction.contains("_atomic_");
    let is_release = |stretch: &[&str]| {
        let mut rest = stretch.iter();
        family.release.iter().all(|wanted| rest.any(|found| found == wanted))
    };
    let places =
        |test: &dyn Fn(&str) -> bool| (0..code.len()).filter(|&at| test(code[at])).collect::<Vec<_>>();
    let before = |at: usize| code[..at].rsplit(is_write).next().unwrap();
    let after = |at: usize| code[at + 1..].split(is_write).next().unwrap();
    let wait = family.release.last().unwrap();

    // The one 4-byte atomic store is the HDP flush, which stands between the data and its flag.
    let flushes = places(&|instruction| instruction == family.store_register);
    assert_eq!(!flushes.is_empty(), has_slots, "whether there is a flush");
    assert!(code.contains(&family.store), "no flag");
    for at in flushes {
        assert!(is_release(before(at)) && is_release(after(at)), "{:?}, flush, {:?}", before(at), after(at));
    }
    for at in
        places(&|instruction| instruction.starts_with("buffer_wbl2") || instruction.starts_with("global_wb"))
    {
        let straight_on = after(at).split(|instruction| instruction.contains("branch")).next().unwrap();
        assert!(straight_on.contains(wait), "a write-back is not waited for: {:?}", after(at));
    }
    // Otherwise one thread's release would not cover the other waves' stores.
    for at in places(&|instruction| matches!(instruction, "s_barrier" | "s_barrier_signal")) {
        assert!(before(at).contains(wait), "stores may pass a barrier: {:?}", before(at));
    }
}

/// On gfx12.5 a write-back does not wait for earlier stores, nor a load for an earlier invalidation.
fn check_cache_controls(code: &[&str]) {
    let is_access = |instruction: &&str| instruction.contains("_load_") || instruction.contains("_store_");
    for (at, instruction) in code.iter().enumerate() {
        let (before, after) = (code[..at].rsplit(is_access).next(), code[at..].split(is_access).next());
        match instruction.split(' ').next() {
            Some("global_wb") => assert!(before.unwrap().contains(&STORES_DONE), "{before:?}, write-back"),
            Some("global_inv") => assert!(after.unwrap().contains(&LOADS_DONE), "{after:?}"),
            _ => {}
        }
    }
}

/// An update at system scope would need PCIe atomics. Only gfx942 and gfx12 spell the scope out.
fn check_updates(code: &[&str]) {
    for update in code.iter().filter(|instruction| instruction.contains("_atomic_")) {
        let is_ours = update.starts_with("global_atomic_add") || update.starts_with("global_atomic_swap");
        assert!(is_ours && !update.contains("sc1") && !update.contains("SCOPE_SYS"), "{update}");
    }
}

/// What `kernel` does to global memory, with its waits, barriers and branches, in the listing's order.
fn instructions(listing: &str, kernel: &str) -> Vec<String> {
    let (_, body) = listing.split_once(&format!("<{kernel}>:\n")).expect("a kernel is missing");
    let lines = body.lines().take_while(|line| !line.ends_with(">:"));
    lines.filter_map(|line| instruction(line.split("//").next()?)).collect()
}

fn instruction(line: &str) -> Option<String> {
    const KEPT: [&str; 8] =
        ["global_", "flat_", "buffer_wb", "buffer_inv", "buffer_gl", "s_barrier", "s_branch", "s_cbranch"];
    let mut words = line.split_whitespace();
    let mnemonic = words.next()?;
    let is_zero = line.trim_end().ends_with("0x0");
    match mnemonic {
        "s_waitcnt" => line.contains("vmcnt(0)").then(|| LOADS_DONE.into()),
        "s_wait_loadcnt" | "s_wait_loadcnt_dscnt" => is_zero.then(|| LOADS_DONE.into()),
        "s_waitcnt_vscnt" | "s_wait_storecnt" | "s_wait_storecnt_dscnt" => {
            is_zero.then(|| STORES_DONE.into())
        }
        _ if KEPT.iter().any(|prefix| mnemonic.starts_with(prefix)) => {
            let is_control =
                |word: &&str| matches!(*word, "glc" | "dlc" | "sc0" | "sc1") || word.starts_with("scope:");
            Some([mnemonic].into_iter().chain(words.filter(is_control)).collect::<Vec<_>>().join(" "))
        }
        _ => None,
    }
}

/// Runs the newest release of LLVM's `tool`, which has to know all that the compilers do.
fn output(tool: &str, flags: &[&str], object: &Path) -> Option<String> {
    let newest = (20..=30)
        .rev()
        .find(|major| Command::new(format!("{tool}-{major}")).arg("--version").output().is_ok());
    Some(
        Process::run(tools::program(&format!("{tool}-{}", newest.unwrap_or(19)))?.args(flags).arg(object))
            .success(),
    )
}
