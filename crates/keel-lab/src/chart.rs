//! A scenario's timelines as SVG: a small panel for each subject, all on the same axes.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::sim::subjects;

pub struct Timeline {
    pub name: &'static str,
    pub fault: String,
    pub rate: f64,
    pub fault_window: Range<Duration>,
    pub duration: Duration,
    pub panels: Vec<Panel>,
}

/// One subject's calls.
pub struct Panel {
    pub subject: &'static str,
    pub failed: usize,
    /// When each call that succeeded arrived.
    pub successes: Vec<Duration>,
    /// When each attempt reached the backend.
    pub attempts: Vec<Duration>,
}

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const COLUMN_COUNT: usize = 4;
const PANEL_SIZE: (u32, u32) = (240, 190);
const HEADING_HEIGHT: u32 = 62;

const TEXT_COLOR: RGBColor = RGBColor(0x1f, 0x23, 0x28);
const SECONDARY_TEXT_COLOR: RGBColor = RGBColor(0x65, 0x6d, 0x76);
const GRID_COLOR: RGBColor = RGBColor(0xe6, 0xe9, 0xed);
const FAULT_COLOR: RGBAColor = RGBAColor(0xcf, 0x22, 0x2e, 0.09);
const SUCCESS_COLOR: RGBColor = RGBColor(0x09, 0x69, 0xda);
const LOAD_COLOR: RGBColor = RGBColor(0xe1, 0x6f, 0x24);

/// Writes `<name>.svg`.
pub fn draw(directory: &Path, timeline: &Timeline) -> anyhow::Result<()> {
    let Timeline { name, fault, rate, fault_window, panels, .. } = timeline;
    std::fs::create_dir_all(directory)
        .with_context(|| format!("cannot create {}", directory.display()))?;
    let path = directory.join(name).with_extension("svg");
    // The legend takes the cell after the last panel.
    let rows = (panels.len() + 1).div_ceil(COLUMN_COUNT);
    let size = (PANEL_SIZE.0 * COLUMN_COUNT as u32, HEADING_HEIGHT + PANEL_SIZE.1 * rows as u32);
    let canvas = SVGBackend::new(&path, size).into_drawing_area();
    canvas.fill(&WHITE)?;
    let title = format!(
        "{name}: {fault} from {} s to {} s",
        fault_window.start.as_secs(),
        fault_window.end.as_secs()
    );
    canvas.draw_text(&title, &bold_font(22, &TEXT_COLOR), (14, 12))?;
    let subtitle = format!("Calls per second, at an offered rate of {rate:.0}");
    canvas.draw_text(&subtitle, &plain_font(15, &SECONDARY_TEXT_COLOR), (14, 37))?;

    let loads = panels.iter().flat_map(|panel| count_per_second(&panel.attempts, timeline));
    let y_max = loads.map(|(_, calls)| calls).fold(0.0, f64::max) * 1.05;
    let cells = canvas.margin(HEADING_HEIGHT, 0, 0, 0).split_evenly((rows, COLUMN_COUNT));
    for (cell, panel) in cells.iter().zip(panels) {
        draw_panel(cell, panel, timeline, y_max)?;
    }
    draw_legend(&cells[panels.len()])?;
    Ok(canvas.present()?)
}

fn draw_panel(cell: &Area, panel: &Panel, timeline: &Timeline, y_max: f64) -> anyhow::Result<()> {
    let color = if panel.subject == subjects::KEEL.name { &SUCCESS_COLOR } else { &TEXT_COLOR };
    cell.draw_text(panel.subject, &bold_font(16, color), (44, 4))?;
    cell.draw_text(
        &format!("{} failed", panel.failed),
        &plain_font(14, &SECONDARY_TEXT_COLOR),
        (44, 21),
    )?;

    let Timeline { duration, fault_window, .. } = timeline;
    let mut chart = ChartBuilder::on(cell)
        .margin_top(38)
        .margin_right(16)
        .x_label_area_size(28)
        .y_label_area_size(44)
        .build_cartesian_2d(0.0..duration.as_secs_f64(), 0.0..y_max)?;
    chart
        .configure_mesh()
        .disable_x_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID_COLOR)
        .axis_style(GRID_COLOR)
        .label_style(plain_font(13, &SECONDARY_TEXT_COLOR))
        .x_labels(4)
        .y_labels(4)
        .x_label_formatter(&|seconds| format!("{seconds} s"))
        .y_label_formatter(&|calls| format!("{calls}"))
        .draw()?;

    let corners =
        [(fault_window.start.as_secs_f64(), 0.0), (fault_window.end.as_secs_f64(), y_max)];
    chart.draw_series([Rectangle::new(corners, FAULT_COLOR.filled())])?;
    let successes = || count_per_second(&panel.successes, timeline);
    let load = count_per_second(&panel.attempts, timeline);
    chart.draw_series(AreaSeries::new(successes(), 0.0, SUCCESS_COLOR.mix(0.18)))?;
    chart.draw_series(LineSeries::new(load, LOAD_COLOR.stroke_width(2)))?;
    chart.draw_series(LineSeries::new(successes(), SUCCESS_COLOR.stroke_width(2)))?;
    Ok(())
}

fn draw_legend(cell: &Area) -> anyhow::Result<()> {
    let entries = [
        ("calls that succeeded", SUCCESS_COLOR.filled(), 1),
        ("load on the backend", LOAD_COLOR.filled(), 1),
        ("the fault", FAULT_COLOR.filled(), 7),
    ];
    for (y, (label, style, half_height)) in (70..).step_by(26).zip(entries) {
        cell.draw(&Rectangle::new([(44, y - half_height), (68, y + half_height)], style))?;
        cell.draw_text(label, &plain_font(15, &TEXT_COLOR), (76, y - 5))?;
    }
    Ok(())
}

/// Counts `times` in 1 s buckets, and returns a point at the centre of each bucket.
fn count_per_second(times: &[Duration], timeline: &Timeline) -> Vec<(f64, f64)> {
    let seconds = 0..timeline.duration.as_secs();
    let mut points: Vec<_> = seconds.map(|second| (second as f64 + 0.5, 0.0)).collect();
    for time in times {
        if let Some(point) = points.get_mut(time.as_secs() as usize) {
            point.1 += 1.0;
        }
    }
    points
}

fn plain_font(size: u32, color: &RGBColor) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(color)
}

fn bold_font(size: u32, color: &RGBColor) -> TextStyle<'static> {
    ("sans-serif", size, FontStyle::Bold).into_font().color(color)
}
