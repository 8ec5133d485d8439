//! What each flag of the perf programs does, and what the table says.

use serde_json::{Value, json};

use crate::program::{assert_says, column, host, json, output, rows, stand_in};

/// The results of `convoke perf`, on host ranks.
#[track_caller]
fn results(flags: &str) -> Value {
    json(&mut host(&format!("convoke perf {flags} -n 1 -w 0 --json -")), 0)["results"].take()
}

#[test]
fn the_table_has_the_columns_of_rccl_tests_under_a_header_that_says_what_ran() {
    let table = output(&mut host("all_gather_perf -b 8 -e 1M -f 2 -g 2 -n 2 -w 1"), 0);
    let header = ["all_gather: 2 ranks in 1 process on 1 host", "device host", "Transports: shared memory"];
    assert_says(&table, &header);
    assert_says(&table, &["# Out of bounds values : 0 OK", "# Avg bus bandwidth"]);
    assert_eq!(table.contains("debug build"), cfg!(debug_assertions));
    let heads = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong";
    assert!(table.lines().any(|line| line.split_whitespace().eq(heads.split(' '))), "{table}");
    assert_eq!(rows(&table).len(), 18, "{table}");
    for (row, size) in rows(&table).iter().zip((3..).map(|power| 1 << power)) {
        assert_eq!(row[..5].join(" "), format!("{size} {} float none -1", size / 8));
        assert_eq!((row.len(), row[8], row[12]), (13, "0", "0"));
    }
}

#[test]
fn the_defaults_are_those_of_rccl_tests() {
    let help = output(&mut host("all_reduce_perf --help"), 0);
    let defaults = "b32M e32M i1M f1 g1 t1 n20 w5 m1 c1 osum dfloat r0 z0 G0 a1";
    for (flag, default) in defaults.split(' ').map(|pair| pair.split_at(1)) {
        let line = help.lines().find(|line| line.trim_start().starts_with(&format!("-{flag}, ")));
        assert_says(line.unwrap(), &[&format!("[default: {default}]")]);
    }
    assert_says(&output(&mut host("all_reduce_perf -b 8 -e 8"), 0), &["1 rank in", "ask for more with -g"]);
}

#[test]
fn sizes_go_up_by_a_step_or_a_factor_and_are_read_as_typed() {
    for (flags, sizes) in [
        ("-b 1k -e 3KB -i 1KiB", json!([1024, 2048, 3072])),
        ("-b 0 -e 20 -i 8", json!([0, 8, 16])),
        ("-b 0 -e 16 -f 4", json!([0, 0, 4, 16])),
        ("-b8 -e0.5K -f8 -i 4", json!([8, 64, 512])),
        ("--minbytes=1.5k --maxbytes 1536 --stepbytes 0", json!([1536])),
        ("-b 4 -b 16 -e 16", json!([16])),
    ] {
        assert_eq!(column(&results(&format!("all_reduce -g 2 {flags}")), "bytes"), sizes, "{flags}");
    }
}

#[test]
fn every_collective_is_checked_and_has_its_formula_for_bus_bandwidth() {
    for (collective, count, factor) in [
        ("all_reduce", 1024, 1.5),
        ("all_gather", 256, 0.75),
        ("reduce_scatter", 256, 0.75),
        ("broadcast", 1024, 1.0),
        ("reduce", 1024, 1.0),
        ("alltoall", 256, 0.75),
        ("gather", 256, 0.75),
        ("scatter", 256, 0.75),
        ("sendrecv", 1024, 1.0),
    ] {
        let row = &results(&format!("{collective} -b 4k -e 4k -g 4 -u 1"))[0];
        let figure = |name| row["out_of_place"][name].as_f64().unwrap();
        assert_eq!((&row["count"], figure("wrong")), (&json!(count), 0.0), "{collective}");
        assert!((figure("algbw_gb_s") * figure("time_us") - 4.096).abs() < 1e-9, "{row}");
        assert!((figure("busbw_gb_s") / figure("algbw_gb_s") - factor).abs() < 1e-9, "{collective}: {row}");
    }
}

#[test]
fn types_operators_and_roots_are_taken_singly_or_all_in_turn() {
    let row = &results("Reduce -b 64 -e 64 -g 3 -d BF16 -o max -r 2")[0];
    assert_eq!(json!([row["type"], row["count"], row["op"], row["root"]]), json!(["bfloat16", 32, "max", 2]));
    assert_eq!(column(&results("broadcast -b 64 -e 64 -g 3 -r all"), "root"), json!([0, 1, 2]));

    let table = output(&mut host("all_reduce_perf -b 1k -e 1k -g 3 -n 1 -w 0 -d all -o all"), 0);
    let kinds: std::collections::BTreeSet<_> = rows(&table).iter().map(|row| (row[2], row[3])).collect();
    assert_eq!(kinds.len(), 12 * 5, "{table}");
}

#[test]
fn a_run_without_checks_does_not_claim_to_be_right() {
    let table = output(&mut host("all_reduce_perf -b 8 -e 8 -g 2 -c 0"), 0);
    assert_says(&table, &["Out of bounds values : not checked"]);
    assert_eq!(rows(&table)[0][8], "N/A");
}

#[test]
fn the_header_and_the_json_name_the_settings() {
    let line = "all_reduce_perf -b 8 -e 8 -t 2 -g 2 -n 3 -w 2 -m 4 -c 2 -z 1 -a 3";
    let facts = ["4 ranks", "2 warm-up, 3 timed, 2 checked, 4 calls a group, blocking", "ranks: greatest"];
    assert_says(&output(&mut host(line), 0), &facts);
    for (flag, average) in ["rank 0", "mean", "least", "greatest"].into_iter().enumerate() {
        assert_eq!(json(&mut host(&format!("{line} -a {flag} --json -")), 0)["settings"]["average"], average);
    }
    assert_says(&output(&mut host("all_reduce_perf -b 8 -e 8 -g 2 -G 2"), 0), &["-G is ignored"]);
}

/// The stand-in says when a function has been called so many times.
#[test]
fn the_flags_that_count_lead_to_that_many_calls() {
    let reaches = |flags: &str, calls: &str| {
        let mut command = stand_in(&format!("all_reduce_perf -b 8 -e 8 -g 2 -n 1 -w 0 {flags}"))?;
        command.env("STAND_IN_SLOW", calls).env("STAND_IN_SLOW_MS", "0");
        Some(output(&mut command, 0).contains("stand-in: slow in"))
    };
    // Each count is doubled by the two ranks, and again by running in place too.
    const LAUNCHES: &str = "hipModuleLaunchKernel:200";
    for (flags, calls, expected) in [
        ("", LAUNCHES, false),
        ("-n 50", LAUNCHES, true),
        ("-w 50", LAUNCHES, true),
        // A group is one launch, unless its calls are in place: then each reads what the one before has written.
        ("-m 25", LAUNCHES, false),
        ("-m 50", LAUNCHES, true),
        ("-c 50", LAUNCHES, true),
        ("-n 50 -z 0", "hipStreamSynchronize:200", false),
        ("-n 50 -z 1", "hipStreamSynchronize:200", true),
        ("-G 5 -c 0", "hipGraphLaunch:20", true),
        ("-G 5 -c 0", "hipGraphLaunch:21", false),
    ] {
        let Some(reached) = reaches(flags, calls) else { return };
        assert_eq!(reached, expected, "{flags} and {calls}");
    }
}
