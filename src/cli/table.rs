//! Columns for people, aligned in any script, and wrapped to fit a terminal.

use std::os::fd::AsFd;

use comfy_table::{ColumnConstraint, ContentArrangement, presets};

use crate::text::escaped;

#[derive(Default)]
pub struct Table {
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<const N: usize>(headings: [&str; N]) -> Self {
        let mut table = Self::default();
        table.row(headings);
        table
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = impl std::fmt::Display>) {
        self.rows.push(cells.into_iter().map(escaped).collect());
    }

    /// For standard output. A pipe gets one line for each row.
    pub fn render(&self) -> String {
        self.render_within(terminal_width(std::io::stdout()))
    }

    pub fn render_for_stderr(&self) -> String {
        self.render_within(terminal_width(std::io::stderr()))
    }

    fn render_within(&self, width: Option<u16>) -> String {
        if self.rows.is_empty() {
            return String::new();
        }
        let mut table = comfy_table::Table::new();
        table.load_style(presets::NOTHING).add_rows(&self.rows);
        if let Some(width) = width {
            table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width);
        }
        let columns = table.column_count();
        for (index, column) in table.column_iter_mut().enumerate() {
            column.set_padding((0, if index + 1 == columns { 0 } else { 2 }));
            // A short digest stays in one piece, to be copied.
            let is_short_digest = |cell: &String| cell.starts_with("sha256:") && cell.len() < 24;
            if self.rows.iter().rev().filter_map(|row| row.get(index)).any(is_short_digest) {
                column
                    .set_constraint(ColumnConstraint::LowerBoundary(comfy_table::Width::Fixed(21)));
            }
        }
        table.trim_fmt() + "\n"
    }
}

fn terminal_width(stream: impl AsFd) -> Option<u16> {
    rustix::termios::tcgetwinsize(stream).ok().map(|size| size.ws_col).filter(|&width| width > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_characters_line_up() {
        let mut table = Table::new(["REF", "SIZE"]);
        table.row(["라마", "1"]);
        table.row(["a\tb", "2"]);
        assert_eq!(table.render_within(None), "REF   SIZE\n라마  1\na\\tb  2\n");
    }

    #[test]
    fn a_narrow_terminal_gets_all_the_text_and_whole_digests() {
        let (name, digest) = ("llama/".repeat(12), "sha256:0123456789ab");
        let mut table = Table::new(["REF", "DIGEST", "SIZE"]);
        table.row([&name, digest, "274.1 MB"]);
        let text = table.render_within(Some(50));
        assert!(text.lines().all(|line| line.len() <= 50) && text.contains(digest), "{text}");
        let pieces = text.lines().skip(1).map(|line| line.split(' ').next().unwrap());
        assert_eq!(pieces.collect::<String>(), name);
        assert_eq!(table.render_within(None).lines().count(), 2);
    }
}
