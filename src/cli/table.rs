//! Columns for people, aligned in any script.

use unicode_width::UnicodeWidthStr;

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

    pub fn render(&self) -> String {
        let mut widths = Vec::new();
        for row in &self.rows {
            widths.resize(widths.len().max(row.len()), 0);
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = cell.width().max(*width);
            }
        }
        let mut text = String::new();
        for row in &self.rows {
            let padded = |(cell, width): (&String, &usize)| {
                format!("{cell}{}", " ".repeat(width - cell.width() + 2))
            };
            text += row.iter().zip(&widths).map(padded).collect::<String>().trim_end();
            text.push('\n');
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_characters_line_up() {
        let mut table = Table::new(["REF", "SIZE"]);
        table.row(["라마", "1"]);
        table.row(["a\tb", "2"]);
        assert_eq!(table.render(), "REF   SIZE\n라마  1\na\\tb  2\n");
    }
}
