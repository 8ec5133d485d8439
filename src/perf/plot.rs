//! Bandwidth and latency against size, as SVG. Pure.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::record::{Row, Run, Timing};
use super::size;
use crate::cli::output::counted;
use crate::error::{Result, error};

const WIDTH: u32 = 1100;
const TITLE_HEIGHT: u32 = 44;
const CHART_HEIGHT: u32 = 400;
const LEGEND_ROW: u32 = 22;
const TICKS: usize = 8;
const FONT: &str = "sans-serif";

/// The characters of a legend's entry that fit the width.
const LONGEST_ENTRY: usize = 140;

/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

/// The rows of one run that differ only in size.
struct Series<'a> {
    name: String,
    rows: Vec<&'a Row>,
}

/// One of the two charts.
struct Panel {
    axis: &'static str,
    figure: fn(&Timing) -> f64,
    logarithmic: bool,
}

/// Refuses a name that promises another format, or that is more likely one of the inputs.
pub(super) fn check_name(path: &Path) -> Result<()> {
    match path.extension() {
        Some(ending) if !ending.eq_ignore_ascii_case("svg") => {
            Err(error!(InvalidArgument, "a plot is SVG, so {} should end in .svg", path.display()))
        }
        _ => Ok(()),
    }
}

pub(super) fn draw(runs: &[Run]) -> Result<String> {
    let series: Vec<_> = runs.iter().flat_map(Series::of).collect();
    if series.is_empty() {
        return Err(error!(
            InvalidArgument,
            "there is nothing to plot: no result has a size and a time above 0"
        ));
    }
    let mut collectives: Vec<_> = runs.iter().map(|run| run.collective.as_str()).collect();
    collectives.sort_unstable();
    collectives.dedup();
    let mut svg = String::new();
    let height = TITLE_HEIGHT + CHART_HEIGHT + LEGEND_ROW * (series.len() as u32 + 2);
    page(
        SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area(),
        &collectives.join(", "),
        &series,
    )
    .map_err(|why| error!(Internal, "cannot draw the plot: {why}"))?;
    Ok(svg)
}

impl<'a> Series<'a> {
    fn of(run: &'a Run) -> Vec<Self> {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for row in run.results.iter().filter(|row| row.bytes > 0 && row.out_of_place.time_us > 0.0) {
            groups.entry((&row.data_type, &row.op, row.root)).or_default().push(row);
        }
        let device = run.ranks.first().map_or("", |rank| &rank.name);
        let place = format!("{} on {device}", counted(run.ranks.len(), "rank"));
        let series =
            |((data_type, op, root), mut rows): ((&String, &Option<String>, Option<usize>), Vec<&'a Row>)| {
                rows.sort_by_key(|row| row.bytes);
                let mut parts = vec![run.collective.clone(), data_type.clone()];
                parts.extend(op.clone().into_iter().chain(root.map(|root| format!("root {root}"))));
                parts.extend(std::iter::once(place.clone()).chain(run.transports.clone()));
                let label = run.label.as_deref().unwrap_or("this run");
                let warning = if run.wrong() > 0 { "WRONG RESULTS: " } else { "" };
                Self { name: format!("{warning}{label} ({})", parts.join(", ")), rows }
            };
        groups.into_iter().map(series).collect()
    }
}

fn page(area: Area<'_>, title: &str, series: &[Series<'_>]) -> Drawn {
    area.fill(&WHITE)?;
    let (head, rest) = area.split_vertically(TITLE_HEIGHT);
    let (charts, foot) = rest.split_vertically(CHART_HEIGHT);
    let centred = TextStyle::from((FONT, 26)).pos(Pos::new(HPos::Center, VPos::Center));
    head.draw_text(&printable(title), &centred, (WIDTH as i32 / 2, 26))?;

    // One rank has no bus.
    let bandwidth = if series
        .iter()
        .flat_map(|series| &series.rows)
        .any(|row| row.out_of_place.busbw_gb_s > 0.0)
    {
        Panel { axis: "bus bandwidth (GB/s)", figure: |timing| timing.busbw_gb_s, logarithmic: false }
    } else {
        Panel { axis: "algorithm bandwidth (GB/s)", figure: |timing| timing.algbw_gb_s, logarithmic: false }
    };
    let (left, right) = charts.split_horizontally(WIDTH / 2);
    bandwidth.draw(&left, series)?;
    Panel { axis: "time of a call (µs)", figure: |timing| timing.time_us, logarithmic: true }
        .draw(&right, series)?;
    legend(&foot, series)?;
    area.present()
}

impl Panel {
    /// Logarithms are taken here, so that ticks fall on whole powers of 2 and of 10.
    fn draw(&self, area: &Area<'_>, series: &[Series<'_>]) -> Drawn {
        let line = |series: &Series<'_>, timing: fn(&Row) -> Option<Timing>| -> Vec<(f64, f64)> {
            let figures =
                series.rows.iter().filter_map(|row| Some((row.bytes as f64, (self.figure)(&timing(row)?))));
            let scale =
                |y: f64| if self.logarithmic { y.clamp(1e-3, 1e12).log10() } else { y.clamp(0.0, 1e12) };
            figures.map(|(bytes, y)| (bytes.log2(), scale(y))).collect()
        };
        let lines =
            series.iter().map(|it| [line(it, |row| Some(row.out_of_place)), line(it, |row| row.in_place)]);
        let lines: Vec<_> = lines.collect();
        let points = || lines.iter().flatten().flatten();
        let (xs, ys) = (whole_range(points().map(|point| point.0)), points().map(|point| point.1));
        let ys = if self.logarithmic { whole_range(ys) } else { 0.0..ys.fold(1e-3, f64::max) * 1.05 };
        let whole_ticks = |range: &Range<f64>| ((range.end - range.start) as usize + 1).min(TICKS);
        let (x_ticks, y_ticks) = (whole_ticks(&xs), if self.logarithmic { whole_ticks(&ys) } else { TICKS });

        let mut chart = ChartBuilder::on(area);
        let mut chart = chart
            .margin(12)
            .margin_right(32)
            .x_label_area_size(48)
            .y_label_area_size(72)
            .build_cartesian_2d(xs, ys)?;
        let y_label =
            |y: &f64| ((if self.logarithmic { 10f64.powf(*y) } else { *y } * 1e4).round() / 1e4).to_string();
        chart
            .configure_mesh()
            .x_desc("size")
            .y_desc(self.axis)
            .x_labels(x_ticks)
            .y_labels(y_ticks)
            .x_label_formatter(&|x| size::show(x.exp2().round() as u64))
            .y_label_formatter(&y_label)
            .label_style((FONT, 15))
            .axis_desc_style((FONT, 17))
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.1))
            .draw()?;
        for ([apart, in_place], colour) in lines.into_iter().zip(COLOURS.iter().cycle()) {
            chart.draw_series(DashedLineSeries::new(in_place, 4, 4, colour.stroke_width(1)))?;
            chart.draw_series(LineSeries::new(apart, colour.filled().stroke_width(2)).point_size(3))?;
        }
        Ok(())
    }
}

fn legend(area: &Area<'_>, series: &[Series<'_>]) -> Drawn {
    let style = TextStyle::from((FONT, 16)).pos(Pos::new(HPos::Left, VPos::Center));
    let middle = |row: usize| (LEGEND_ROW as usize * row + LEGEND_ROW as usize / 2) as i32;
    for (row, (series, colour)) in series.iter().zip(COLOURS.iter().cycle()).enumerate() {
        area.draw(&PathElement::new([(40, middle(row)), (72, middle(row))], colour.stroke_width(3)))?;
        area.draw_text(&printable(&series.name), &style, (84, middle(row)))?;
    }
    let key = "Solid lines are out of place, dashed lines in place.";
    area.draw_text(key, &style.color(&RGBColor(100, 100, 100)), (84, middle(series.len())))
}

/// The smallest range between whole numbers that holds `values` and is not empty.
fn whole_range(values: impl Iterator<Item = f64>) -> Range<f64> {
    let (low, high) =
        values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)));
    low.floor()..high.ceil().max(low.floor() + 1.0)
}

/// The back end escapes markup, but XML has no way at all to write most control characters.
fn printable(text: &str) -> String {
    let is_banned = |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
    let mut characters = text.chars().map(|c| if is_banned(c) { ' ' } else { c });
    let shown: String = characters.by_ref().take(LONGEST_ENTRY).collect();
    shown + characters.next().map_or("", |_| "…")
}
