//! What the commands print: results on stdout, progress on stderr.

use std::io::{self, IsTerminal};

use comfy_table::presets::ASCII_MARKDOWN;
use comfy_table::{CellAlignment, Row, Table};
use serde::Serialize;

/// Prints a Markdown table. Its first `label_count` columns are text, and the rest are numeric.
pub fn table(
    title: &str,
    label_count: usize,
    header: impl Into<Row>,
    rows: impl IntoIterator<Item: Into<Row>>,
) {
    let mut table = Table::new();
    table.load_style(ASCII_MARKDOWN).set_header(header).add_rows(rows);
    for column in table.column_iter_mut().skip(label_count) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    println!("{title}\n\n{table}\n");
}

pub fn json(rows: &[impl Serialize]) -> anyhow::Result<()> {
    println!("{}", serde_json::to_string_pretty(rows)?);
    Ok(())
}

/// Shows a running count on a terminal, and a line for every 10% in a log.
pub fn progress(label: &str, done: usize, total: usize) {
    if io::stderr().is_terminal() {
        eprint!("\r{label}: {done} of {total}{}", if done == total { "\n" } else { "" });
    } else if done.is_multiple_of(total.div_ceil(10)) || done == total {
        eprintln!("{label}: {done} of {total}");
    }
}

/// The goals that a command missed.
#[derive(Default)]
pub struct MissedGoals(Vec<String>);

impl MissedGoals {
    /// Records `description` unless `is_met`, and returns the status for a table cell.
    pub fn check(&mut self, is_met: bool, description: String) -> String {
        if is_met {
            return "ok".into();
        }
        self.0.push(description);
        "MISS".into()
    }

    /// Returns an error if any goal was missed.
    pub fn into_result(self) -> anyhow::Result<()> {
        anyhow::ensure!(self.0.is_empty(), "missed goals:\n  {}", self.0.join("\n  "));
        Ok(())
    }
}
