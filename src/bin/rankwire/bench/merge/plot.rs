//! The merged results as SVG: a group of bars for each comparison, and a chart for each sweep.
//! Each setting has a colour, and every figure is our time over the peer's.

use std::io::Write;
use std::ops::Range;
use std::path::Path;

use plotters::prelude::*;
use rankwire::internals::Size;

use super::results::{Results, Row, Setting, figure_text, spread};
use crate::Outcome;
use crate::bench::plot::{Area, FONT, SWEEP_HEIGHT, WIDTH, create};

const LINE_HEIGHT: u32 = 22;
const BAR_HEIGHT: u32 = 15;
const AXIS_HEIGHT: u32 = 50;
const NAME_WIDTH: i32 = 240;
const SMALL_FONT: (&str, u32) = ("sans-serif", 14);
/// Okabe and Ito's colours, which stay distinct with colour blindness.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
];

pub fn draw(path: &Path, Results { settings, rows }: &Results) -> Outcome {
    if settings.len() > COLOURS.len() {
        return Err(format!("a plot has colours for {} files: merge fewer", COLOURS.len()).into());
    }
    let (mut points, bars): (Vec<_>, Vec<_>) = rows
        .iter()
        .filter(|row| medians(row).next().is_some())
        .partition(|row| row.bytes.is_some());
    points.sort_by_key(|point| (&point.name, point.bytes));
    let sweeps: Vec<_> = points.chunk_by(|a, b| a.name == b.name).collect();
    let legend_height = LINE_HEIGHT * (settings.len() as u32 + 1) + 10;
    let bars_height = match bars.len() {
        0 => 0,
        groups => AXIS_HEIGHT + BAR_HEIGHT * (groups * (settings.len() + 1)) as u32,
    };
    let mut svg = String::new();
    {
        let size = (WIDTH, legend_height + bars_height + SWEEP_HEIGHT * sweeps.len() as u32);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let (legend, rest) = page.split_vertically(legend_height);
        draw_legend(&legend, settings)?;
        let (top, rest) = rest.split_vertically(bars_height);
        if !bars.is_empty() {
            draw_bars(&top, &bars, settings.len())?;
        }
        for (area, sweep) in rest.split_evenly((sweeps.len().max(1), 1)).iter().zip(sweeps) {
            draw_sweep(area, sweep, settings.len())?;
        }
        page.present()?;
    }
    Ok(create(path)?.write_all(svg.as_bytes())?)
}

/// Each setting that has a ratio in this row, and the median of its ratios.
fn medians(row: &Row) -> impl Iterator<Item = (usize, f64)> {
    row.cells.iter().enumerate().filter_map(|(nth, cell)| Some((nth, spread(&cell.ratios)?[1])))
}

/// Returns an axis that holds 1 and all ratios of `rows` with a margin, and the marks on it.
fn ratio_axis(rows: &[&Row], margin: f64) -> (Range<f64>, Vec<f64>) {
    let ratios = || rows.iter().flat_map(|row| medians(row)).map(|(_, ratio)| ratio);
    let range = ratios().fold(1.0, f64::min) / margin..ratios().fold(1.0, f64::max) * margin;
    let steps: &[f64] = if range.end / range.start > 300.0 { &[1.0] } else { &[1.0, 2.0, 5.0] };
    let marks = (-12..12).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power)));
    (range.clone(), marks.filter(|mark| range.contains(mark)).collect())
}

fn draw_legend(area: &Area<'_>, settings: &[Setting]) -> Outcome {
    area.draw(&Text::new(
        "rankwire's time over the peer's: below 1, rankwire is faster",
        (10, 10),
        FONT,
    ))?;
    for (nth, (Setting { name, jobs }, colour)) in settings.iter().zip(COLOURS).enumerate() {
        let (top, job) = (10 + (nth as i32 + 1) * LINE_HEIGHT as i32, &jobs[0]);
        area.draw(&Rectangle::new([(10, top - 1), (30, top + 11)], colour.filled()))?;
        let text = format!(
            "{name}: {} ranks over {}, {}, {}",
            job.ranks,
            job.transport,
            job.cpu,
            job.peer()
        );
        area.draw(&Text::new(text, (38, top), SMALL_FONT))?;
    }
    Ok(())
}

fn draw_bars(area: &Area<'_>, rows: &[&Row], settings: usize) -> Outcome {
    // A unit of height is one bar, and a group has one more to set it apart.
    let group = (settings + 1) as f64;
    let height = group * rows.len() as f64;
    let (range, marks) = ratio_axis(rows, 2.0);
    let left = range.start;
    let mut chart = ChartBuilder::on(area)
        .margin(10)
        .x_label_area_size(AXIS_HEIGHT - 20)
        .y_label_area_size(NAME_WIDTH)
        .build_cartesian_2d(range.log_scale().with_key_points(marks), 0.0..height)?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_y_mesh().disable_y_axis().label_style(FONT);
    mesh.x_label_formatter(&|&ratio| (ratio as f32).to_string()).draw()?;
    let plot = chart.plotting_area();
    for (nth, row) in rows.iter().enumerate() {
        let top = height - group * nth as f64 - 0.5;
        let name = format!("{} / {}", row.name, row.peer.as_deref().unwrap_or_default());
        let middle = EmptyElement::at((left, top - settings as f64 / 2.0));
        plot.draw(&(middle + Text::new(name, (-NAME_WIDTH, -6), FONT)))?;
        for (setting, ratio) in medians(row) {
            let top = top - setting as f64;
            plot.draw(&Rectangle::new(
                [(1.0, top), (ratio, top - 0.9)],
                COLOURS[setting].filled(),
            ))?;
            let end = EmptyElement::at((ratio.max(1.0), top));
            plot.draw(&(end + Text::new(figure_text(ratio), (5, 2), SMALL_FONT)))?;
        }
    }
    Ok(plot.draw(&PathElement::new([(1.0, 0.0), (1.0, height)], BLACK))?)
}

fn draw_sweep(area: &Area<'_>, sweep: &[&Row], settings: usize) -> Outcome {
    let sizes: Vec<_> = sweep.iter().filter_map(|point| Some(point.bytes? as f64)).collect();
    let (left, right) = (sizes[0] / 2.0, sizes[sizes.len() - 1] * 2.0);
    let (range, marks) = ratio_axis(sweep, 1.5);
    let peer = sweep[0].peer.as_deref().unwrap_or_default();
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{} each size / {peer}", sweep[0].name), FONT)
        .margin(10)
        .x_label_area_size(30)
        .y_label_area_size(60)
        .build_cartesian_2d(
            (left..right).log_scale().with_key_points(sizes.clone()),
            range.log_scale().with_key_points(marks),
        )?;
    chart
        .configure_mesh()
        .label_style(FONT)
        .x_label_formatter(&|&bytes| Size(bytes as usize).to_string())
        .y_label_formatter(&|&ratio| (ratio as f32).to_string())
        .draw()?;
    chart.draw_series(LineSeries::new([(left, 1.0), (right, 1.0)], BLACK))?;
    for (setting, colour) in COLOURS[..settings].iter().enumerate() {
        let points = sweep
            .iter()
            .zip(&sizes)
            .filter_map(|(point, &bytes)| Some((bytes, spread(&point.cells[setting].ratios)?[1])));
        chart
            .draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3))?;
    }
    Ok(())
}
