//! The parts of a range plan that a filesystem can carry out by moving whole blocks.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use super::{FilePosition, Run};

/// Anything shorter is copied as fast, and would leave the file in many pieces.
pub const SHORTEST_MOVE: u64 = 64 << 10;
/// Each shift renumbers all the extents behind it.
const MOST_SHIFTS: usize = 1024;

/// Whole blocks of a base's file, and the offset in the new file at which they belong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub from: FilePosition,
    pub to: u64,
    pub len: u64,
}

impl Move {
    /// In the new file.
    pub fn range(&self) -> Range<u64> {
        self.to..self.to + self.len
    }

    fn shift(&self) -> i64 {
        self.to as i64 - self.from.offset as i64
    }

    /// The part whose source lies in `window`, if that is still worth moving.
    fn clipped(&self, window: Range<u64>) -> Option<Self> {
        let start = self.from.offset.max(window.start);
        let len = (self.from.offset + self.len).min(window.end).checked_sub(start)?;
        let skipped = start - self.from.offset;
        (len >= SHORTEST_MOVE).then(|| Self {
            from: self.from.ahead(skipped),
            to: self.to + skipped,
            len,
        })
    }
}

/// A change to a file's length at `offset`, which shifts all that follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shift {
    Insert { offset: u64, len: u64 },
    Collapse { offset: u64, len: u64 },
}

pub fn moved_bytes(moves: &[Move]) -> u64 {
    moves.iter().map(|it| it.len).sum()
}

/// The whole blocks of the runs that move by whole blocks, in the order of the new file.
pub fn block_moves(runs: &[Run], block: u64) -> Vec<Move> {
    let of_run = |run: &Run| {
        let whole = Move { from: run.source?, to: run.offset, len: run.len };
        let (start, end) = (whole.from.offset, whole.from.offset + whole.len);
        let inner = whole.clipped(start.next_multiple_of(block)..end - end % block)?;
        inner.to.is_multiple_of(block).then_some(inner)
    };
    runs.iter().filter_map(of_run).collect()
}

/// Those of one file's `moves` that shifts can make, which never change the order of its bytes.
pub fn in_order(mut moves: Vec<Move>) -> Vec<Move> {
    // Moves by one distance never cross each other, so the distance with most bytes goes first.
    let mut by_shift = BTreeMap::<i64, u64>::new();
    moves.iter().for_each(|it| *by_shift.entry(it.shift()).or_default() += it.len);
    moves.sort_by_key(|it| (Reverse(by_shift[&it.shift()]), it.shift()));

    let mut chosen = BTreeMap::<u64, Move>::new();
    for next in moves {
        let before = chosen.range(..next.to).next_back().map(|(_, it)| it.from.offset + it.len);
        let after = chosen.range(next.to..).next().map(|(_, it)| it.from.offset);
        let fitting = next.clipped(before.unwrap_or(0)..after.unwrap_or(u64::MAX));
        chosen.extend(fitting.map(|it| (it.to, it)));
    }

    let chosen: Vec<_> = chosen.into_values().collect();
    let mut stretches: Vec<_> = chosen.chunk_by(|a, b| a.shift() == b.shift()).collect();
    stretches.sort_by_key(|stretch| Reverse(moved_bytes(stretch)));
    stretches.truncate(MOST_SHIFTS);
    stretches.sort_by_key(|stretch| stretch[0].to);
    stretches.concat()
}

/// What brings the moves of [`in_order`] about, if it is done in this order.
pub fn shifts(moves: &[Move]) -> impl Iterator<Item = Shift> {
    let so_far = [0].into_iter().chain(moves.iter().map(Move::shift));
    moves.iter().zip(so_far).filter_map(|(next, so_far)| {
        let (now_at, to) = (next.from.offset.strict_add_signed(so_far), next.to);
        match now_at.cmp(&to) {
            std::cmp::Ordering::Less => Some(Shift::Insert { offset: now_at, len: to - now_at }),
            std::cmp::Ordering::Equal => None,
            std::cmp::Ordering::Greater => Some(Shift::Collapse { offset: to, len: now_at - to }),
        }
    })
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    const UNIT: u64 = SHORTEST_MOVE;

    /// Each is a source, a place and a length, in units.
    fn moves(list: &[(u64, u64, u64)]) -> Vec<Move> {
        let in_bytes = |&(from, to, len): &(u64, u64, u64)| Move {
            from: FilePosition { file: 0, offset: from * UNIT },
            to: to * UNIT,
            len: len * UNIT,
        };
        list.iter().map(in_bytes).collect()
    }

    #[test]
    fn only_the_whole_blocks_of_long_runs_that_move_by_whole_blocks_count() {
        let run = |offset, len, from| Run {
            offset,
            len,
            source: Some(FilePosition { file: 0, offset: from }),
        };
        let runs = [
            run(UNIT - 5, 2 * UNIT + 9, 3 * UNIT - 5),
            run(4 * UNIT, 9 * UNIT, 1),
            run(13 * UNIT, UNIT - 1, 0),
            Run { offset: 14 * UNIT, len: 9 * UNIT, source: None },
        ];
        assert_eq!(block_moves(&runs, 4096), moves(&[(3, 1, 2)]));
    }

    #[test]
    fn a_long_move_gives_way_to_the_many_short_ones_that_it_crosses() {
        let all = moves(&[(9, 0, 4), (0, 4, 2), (3, 7, 2), (6, 10, 2)]);
        assert_eq!(in_order(all.clone()), all[1..]);
    }

    #[test]
    fn bytes_that_are_needed_twice_are_moved_once() {
        assert_eq!(in_order(moves(&[(0, 0, 5), (4, 5, 4)])), moves(&[(0, 0, 5), (5, 6, 3)]));
    }

    #[test]
    fn the_number_of_shifts_is_bounded() {
        let spread: Vec<_> = (0..3000).map(|n| (n, 2 * n + 1, 1)).collect();
        assert_eq!(shifts(&in_order(moves(&spread))).count(), MOST_SHIFTS);
    }

    #[test]
    fn the_shifts_put_every_chosen_move_in_its_place() {
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..500 {
            let (mut list, mut to) = (Vec::new(), 0);
            for _ in 0..rng.random_range(1..12) {
                let (gap, len) = (rng.random_range(0..3), rng.random_range(1..8));
                list.push((rng.random_range(0..40), to + gap, len));
                to += gap + len;
            }
            let chosen = in_order(moves(&list));
            assert!(!chosen.is_empty());
            let mut file: Vec<_> = (0..48).map(Some).collect();
            let units = |bytes| (bytes / UNIT) as usize;
            for shift in shifts(&chosen) {
                // The kernel refuses a range that reaches the end of the file.
                match shift {
                    Shift::Insert { offset, len } => {
                        assert!(units(offset) < file.len());
                        file.splice(units(offset)..units(offset), vec![None; units(len)]);
                    }
                    Shift::Collapse { offset, len } => {
                        assert!(units(offset + len) < file.len());
                        file.drain(units(offset)..units(offset + len));
                    }
                }
            }
            for it in &chosen {
                let source = (units(it.from.offset)..).take(units(it.len)).map(Some);
                assert!(source.eq(file[units(it.to)..][..units(it.len)].to_vec()), "{list:?}");
            }
        }
    }
}
