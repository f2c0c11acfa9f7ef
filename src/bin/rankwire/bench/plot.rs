//! `--plot`: a bar for each comparison, and a chart for each sweep.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use plotters::coord::Shift;
use plotters::prelude::*;
use rankwire::internals::Size;

use super::{Measurement, Outcome};

pub const WIDTH: u32 = 800;
const BAR_HEIGHT: u32 = 26;
const MARGINS: u32 = 90;
pub const SWEEP_HEIGHT: u32 = 300;
const OURS: RGBColor = RGBColor(0, 102, 172);
const THEIRS: RGBColor = RGBColor(200, 90, 20);
pub const FONT: (&str, u32) = ("sans-serif", 16);

pub type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub fn create(path: &Path) -> Outcome<File> {
    Ok(File::create(path).map_err(|error| format!("cannot write {}: {error}", path.display()))?)
}

pub fn draw(path: &Path, caption: &str, measurements: &[Measurement]) -> Outcome {
    let (mut points, bars): (Vec<_>, Vec<_>) =
        measurements.iter().filter(|one| one.peer.is_some()).partition(|one| one.bytes.is_some());
    points.sort_by_key(|point| (&point.name, point.bytes));
    let sweeps: Vec<_> = points.chunk_by(|a, b| a.name == b.name).collect();
    let bars_height = MARGINS + BAR_HEIGHT * bars.len() as u32;
    let mut svg = String::new();
    {
        let size = (WIDTH, bars_height + SWEEP_HEIGHT * sweeps.len() as u32);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let (top, rest) = page.split_vertically(bars_height);
        draw_bars(&top.titled(caption, FONT)?, &bars)?;
        for (area, sweep) in rest.split_evenly((sweeps.len().max(1), 1)).iter().zip(sweeps) {
            draw_sweep(area, sweep)?;
        }
        page.present()?;
    }
    Ok(create(path)?.write_all(svg.as_bytes())?)
}

fn draw_bars(area: &Area<'_>, bars: &[&Measurement]) -> Outcome {
    if bars.is_empty() {
        return Ok(());
    }
    let speed_ups: Vec<_> = bars.iter().rev().filter_map(|bar| bar.speed_up()).collect();
    let least = speed_ups.iter().copied().fold(1.0, f64::min) / 1.3;
    let most = speed_ups.iter().copied().fold(1.0, f64::max) * 1.6;
    let mut chart = ChartBuilder::on(area)
        .margin(10)
        .x_label_area_size(45)
        .y_label_area_size(270)
        .build_cartesian_2d((least..most).log_scale(), 0.0..bars.len() as f64)?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_y_mesh().disable_y_axis().label_style(FONT).x_label_formatter(&|x| format!("{x}"));
    mesh.x_desc("times as fast as the peer").draw()?;
    for (row, (bar, speed_up)) in bars.iter().rev().zip(speed_ups).enumerate() {
        let (row, colour) = (row as f64, if speed_up >= 1.0 { OURS } else { THEIRS });
        let peer = bar.peer.as_ref().map_or("", |peer| &peer.name);
        let plot = chart.plotting_area();
        plot.draw(&Rectangle::new([(1.0, row + 0.15), (speed_up, row + 0.85)], colour.filled()))?;
        let label =
            |x, shift, text| EmptyElement::at((x, row + 0.5)) + Text::new(text, (shift, -6), FONT);
        plot.draw(&label(least, -270, format!("{} / {peer}", bar.name)))?;
        plot.draw(&label(speed_up.max(1.0), 6, format!("{speed_up:.1}")))?;
    }
    Ok(())
}

fn draw_sweep(area: &Area<'_>, sweep: &[&Measurement]) -> Outcome {
    let line = |median: fn(&Measurement) -> Option<f64>| -> Vec<_> {
        sweep.iter().filter_map(|point| Some((point.bytes? as f64, median(point)?))).collect()
    };
    let ours = line(|point| Some(point.rankwire.median));
    let theirs = line(|point| point.peer.as_ref().map(|peer| peer.spread.median));
    let values = || ours.iter().chain(&theirs).map(|&(_, value)| value);
    let heights = values().fold(f64::MAX, f64::min) / 1.5..values().fold(0.0, f64::max) * 1.5;
    let sizes: Vec<_> = ours.iter().map(|&(bytes, _)| bytes).collect();
    let widths = (sizes[0] / 2.0..sizes[sizes.len() - 1] * 2.0).log_scale().with_key_points(sizes);
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{}, in {}", sweep[0].name, sweep[0].unit), FONT)
        .margin(10)
        .x_label_area_size(30)
        .y_label_area_size(80)
        .build_cartesian_2d(widths, heights.log_scale())?;
    chart
        .configure_mesh()
        .label_style(FONT)
        .x_label_formatter(&|&bytes| Size(bytes as usize).to_string())
        .y_label_formatter(&|value| format!("{}", *value as f32))
        .draw()?;
    let peer = sweep[0].peer.as_ref().map_or("", |peer| &peer.name);
    for (name, points, colour) in [("rankwire", ours, OURS), (peer, theirs, THEIRS)] {
        let style = colour.stroke_width(2);
        let legend = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
        chart.draw_series(LineSeries::new(points, style))?.label(name).legend(legend);
    }
    let mut legend = chart.configure_series_labels();
    Ok(legend
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(FONT)
        .background_style(WHITE)
        .draw()?)
}
