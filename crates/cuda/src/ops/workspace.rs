//! Places temporaries in the workspace. Two share bytes only if no launch uses both.

use std::ops::Range;

const ALIGNMENT: usize = 1024;

#[derive(Default)]
pub struct Workspace {
    temporaries: Vec<Temporary>,
}

struct Temporary {
    bytes: Range<usize>,
    /// The index of the first launch that is known not to use it.
    end: usize,
}

/// Stands for the temporaries that are allocated after it was taken.
#[derive(Clone, Copy)]
pub struct Mark(usize);

impl Workspace {
    /// The offset of a temporary that launches use from `first_launch` on, until it is released.
    pub fn allocate(&mut self, bytes: usize, first_launch: usize) -> usize {
        let in_use = self.temporaries.iter().filter(|it| it.end > first_launch);
        let mut taken = Vec::from_iter(in_use.map(|it| &it.bytes));
        taken.sort_by_key(|range| range.start);
        let (mut start, length) = (0, bytes.next_multiple_of(ALIGNMENT));
        for range in taken {
            if range.start < start + length {
                start = start.max(range.end);
            }
        }
        self.temporaries.push(Temporary { bytes: start..start + length, end: usize::MAX });
        start
    }

    pub fn mark(&self) -> Mark {
        Mark(self.temporaries.len())
    }

    /// Frees the temporaries since a mark, for launches from `next_launch` on.
    pub fn release(&mut self, Mark(first): Mark, next_launch: usize) {
        self.temporaries[first..].iter_mut().for_each(|it| it.end = it.end.min(next_launch));
    }

    /// How large the workspace has to be.
    pub fn bytes(&self) -> usize {
        self.temporaries.iter().map(|it| it.bytes.end).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_reused_only_by_later_launches() {
        let mut workspace = Workspace::default();
        let start = workspace.mark();
        assert_eq!([workspace.allocate(1, 0), workspace.allocate(2048, 1)], [0, 1024]);
        workspace.release(start, 3);
        assert_eq!(workspace.allocate(1024, 2), 3072);
        assert_eq!(workspace.allocate(3072, 3), 0);
        assert_eq!(workspace.allocate(1, 3), 4096);
        assert_eq!(workspace.bytes(), 5120);
    }
}
