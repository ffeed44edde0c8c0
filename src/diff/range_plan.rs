//! The plans of all files, packed since there may be half a million.

use std::borrow::Cow;

use super::{FilePlan, FilePosition, Run};

/// One plan for each file of the target. It holds for any record of the two artifacts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RangePlan {
    files: Vec<PackedPlan>,
    /// Of the files that need more than a [`PackedPlan`].
    runs: Vec<Run>,
}

/// Most small files are one run, which is new or starts a file of the base. That is held here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct PackedPlan {
    base: FileNumber,
    /// The length of the only run, or 0 if the file's runs are in [`RangePlan::runs`].
    len: u32,
    source: FileNumber,
    runs_end: u32,
}

/// An `Option<u32>` in half the space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct FileNumber(u32);

impl FileNumber {
    fn new(number: Option<u32>) -> Self {
        Self(number.map_or(0, |number| number + 1))
    }

    fn get(self) -> Option<u32> {
        self.0.checked_sub(1)
    }
}

impl RangePlan {
    pub fn runs(&self, file: usize) -> Cow<'_, [Run]> {
        let PackedPlan { len, source, runs_end, .. } = self.files[file];
        if len > 0 {
            let source = source.get().map(|file| FilePosition { file, offset: 0 });
            return vec![Run { offset: 0, len: len.into(), source }].into();
        }
        let start = if file == 0 { 0 } else { self.files[file - 1].runs_end };
        self.runs[start as usize..runs_end as usize].into()
    }

    /// Copies the file's runs; [`Self::runs`] lends them.
    pub fn file(&self, file: usize) -> FilePlan {
        FilePlan { base: self.files[file].base.get(), runs: self.runs(file).into() }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = FilePlan> {
        (0..self.files.len()).map(|file| self.file(file))
    }
}

impl FromIterator<FilePlan> for RangePlan {
    fn from_iter<I: IntoIterator<Item = FilePlan>>(plans: I) -> Self {
        let mut packed = Self::default();
        for FilePlan { base, runs } in plans {
            let (len, source) = match runs[..] {
                [Run { len, source, .. }]
                    if len <= u32::MAX.into() && source.is_none_or(|place| place.offset == 0) =>
                {
                    (len as u32, source.map(|place| place.file))
                }
                _ => {
                    packed.runs.extend(runs);
                    (0, None)
                }
            };
            let (base, source) = (FileNumber::new(base), FileNumber::new(source));
            packed.files.push(PackedPlan { base, len, source, runs_end: packed.runs.len() as u32 });
        }
        packed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plans_come_back_as_they_were_packed() {
        let from = |file, offset| Some(FilePosition { file, offset });
        let plan = |base, runs: &[(u64, Option<FilePosition>)]| {
            let mut plan = FilePlan { base, runs: Vec::new() };
            runs.iter().for_each(|&(len, source)| plan.push(len, source));
            plan
        };
        let plans = [
            plan(Some(0), &[(5, from(0, 0)), (7, None)]),
            plan(None, &[]),
            plan(None, &[(5, None)]),
            plan(Some(3), &[(5, from(0, 0))]),
            plan(Some(1), &[(5, from(1, 9))]),
            plan(Some(2), &[(1 << 32, from(2, 0))]),
        ];
        assert_eq!(RangePlan::from_iter(plans.clone()).iter().collect::<Vec<_>>(), plans);
    }
}
