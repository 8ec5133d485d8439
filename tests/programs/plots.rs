//! JSON files and the pictures drawn from them.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::program::{assert_refused, assert_says, host, output, rows};

/// As release 0.1.0 wrote it. Every later release must open it, so it is never to be changed.
const FORMAT_1: &str = include_str!("samples/format-1.json");

struct Folder(TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
        Self(folder)
    }

    fn command(&self, line: &str) -> Command {
        let mut command = host(line);
        command.current_dir(self.0.path());
        command
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    #[track_caller]
    fn plot(&self, arguments: &str) -> String {
        assert_eq!(output(&mut self.command(&format!("convoke plot {arguments} -o plot.svg")), 0), "");
        self.read("plot.svg")
    }
}

/// What a script has to write.
fn least(label: &str) -> Value {
    let row = |bytes, time_us| json!({"bytes": bytes, "out_of_place": {"time_us": time_us}});
    json!({"format": 1, "label": label, "collective": "all_reduce", "results": [row(1024, 5), row(1 << 20, 50)]})
}

#[test]
fn a_run_is_saved_with_the_figures_of_its_table_and_draws_the_same_picture_later() {
    let folder = Folder::with(&[]);
    let line = "all_reduce_perf -b 8 -e 32k -f 8 -g 2 -n 2 --label mine --json run.json --plot run.svg";
    let table = output(&mut folder.command(line), 0);
    let run: Value = serde_json::from_str(&folder.read("run.json")).unwrap();
    assert_eq!(run["results"].as_array().unwrap().len(), 5);
    for (row, saved) in rows(&table).iter().zip(run["results"].as_array().unwrap()) {
        assert_eq!(row[0], saved["bytes"].to_string());
        assert!(
            (row[9].parse::<f64>().unwrap() - saved["in_place"]["time_us"].as_f64().unwrap()).abs() <= 0.5
        );
    }
    assert_eq!(folder.plot("run.json"), folder.read("run.svg"));
}

#[test]
fn every_field_of_format_1_is_still_written() {
    fn fields(value: &Value, path: &str) -> BTreeSet<String> {
        match value {
            Value::Object(map) => {
                map.iter().flat_map(|(name, it)| fields(it, &format!("{path}.{name}"))).collect()
            }
            Value::Array(items) => fields(&items[0], path),
            _ => [path.into()].into(),
        }
    }
    let now = crate::program::json(&mut host("all_reduce_perf -b 8 -e 8 -g 2 --json -"), 0);
    let (then, now) = (fields(&serde_json::from_str(FORMAT_1).unwrap(), ""), fields(&now, ""));
    assert!(then.len() > 30 && then.is_subset(&now), "{:?}", then.difference(&now));
}

#[test]
fn earlier_runs_are_laid_over_a_new_one() {
    let folder = Folder::with(&[("monday.json", FORMAT_1), ("peer.json", &least("Open MPI").to_string())]);
    let line = "all_gather_perf -b 1k -e 4k -f 2 -g 2 -n 1 --plot new.svg --compare monday.json peer.json";
    output(&mut folder.command(line), 0);
    let legend = [
        "this run (all_gather, float, 2 ranks on",
        "monday (all_reduce, float, sum",
        "Open MPI (all_reduce)",
    ];
    assert_says(&folder.read("new.svg"), &legend);
    assert_says(&folder.plot("monday.json"), &["bus bandwidth (GB/s)", "time of a call", "1 KiB", "dashed"]);
}

#[test]
fn a_script_need_write_only_sizes_and_times() {
    let manual = include_str!("../../docs/programs.md");
    let sample = manual.split("```json").nth(1).unwrap().split("```").next().unwrap();
    let folder = Folder::with(&[("manual.json", sample), ("least.json", &least("peer").to_string())]);
    assert_says(&folder.plot("manual.json --title Heading"), &["bus bandwidth", "\nHeading\n"]);
    // 1 MiB in 50 µs is 21 GB/s.
    let picture = folder.plot("least.json");
    assert_says(&picture, &["algorithm bandwidth (GB/s)", "\n20\n", "\n10 µs\n", "\n1 MiB\n", "\npeer\n"]);
    assert!(!picture.contains("\n25\n") && !picture.contains("dashed"), "{picture}");
}

#[test]
fn text_from_users_stays_text() {
    let mut run = least("<b>R&D</b> \"naïve\"\u{1}");
    run["collective"] = "</text><i>".into();
    let picture = Folder::with(&[("run.json", &run.to_string())]).plot("run.json");
    assert_says(&picture, &["&lt;b&gt;R&amp;D&lt;/b&gt; &quot;naïve&quot;", "&lt;/text&gt;&lt;i&gt;"]);
    assert!(!["<b>", "<i>", "\u{1}"].iter().any(|raw| picture.contains(raw)), "{picture}");
}

#[test]
fn a_run_with_wrong_results_is_marked() {
    let mut run = least("fast");
    run["results"][1]["out_of_place"]["wrong"] = 3.into();
    assert_says(&Folder::with(&[("run.json", &run.to_string())]).plot("run.json"), &["WRONG RESULTS: fast"]);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let folder = Folder::with(&[("run.json", FORMAT_1)]);
    let picture = folder.plot("run.json");
    let windows = format!("\u{feff}{}", FORMAT_1.replace('\n', "\r\n"));
    let with_more_fields = FORMAT_1.replace("\"bytes\"", "\"later\": [1], \"bytes\"");
    let floats =
        FORMAT_1.replace("\"bytes\": 8,", "\"bytes\": 8.0,").replace("\"format\": 1", "\"format\": 1.0");
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [utf16, windows.into_bytes(), with_more_fields.into_bytes(), floats.into_bytes()] {
        fs::write(folder.0.path().join("run.json"), bytes).unwrap();
        assert_eq!(folder.plot("run.json"), picture);
    }
}

#[test]
fn a_file_that_cannot_be_plotted_is_named_with_the_cause() {
    let good = least("peer").to_string();
    for (text, cause) in [
        ("", "empty"),
        (&FORMAT_1[..300], "cut short"),
        ("# convoke 0.1.0 all_reduce", "not what convoke perf --json writes"),
        (&good.replace("\"format\":1", "\"format\":2"), "format 2"),
        (&good.replace("time_us", "time"), "time_us"),
        (&good.replace("out_of_place", "out-of-place"), "neither \"out_of_place\""),
        (&good.replace(":50", ":-50"), "1048576 bytes"),
        (&good.replace(":1024", ":10.5"), "10.5"),
        (r#"{"format": 1, "collective": "reduce", "results": []}"#, "no result"),
    ] {
        let folder = Folder::with(&[("good.json", &good), ("bad.json", text)]);
        assert_refused(
            &mut folder.command("convoke plot good.json bad.json -o out.svg"),
            &["bad.json", cause],
        );
        assert!(!folder.0.path().join("out.svg").exists());
    }
    let folder = Folder::with(&[("good.json", &good)]);
    assert_refused(&mut folder.command("all_reduce_perf --plot out.svg --compare gone.json"), &["gone.json"]);
    assert_refused(&mut folder.command("convoke plot good.json -o good.json"), &[".svg"]);
    assert_eq!(folder.read("good.json"), good);
}
