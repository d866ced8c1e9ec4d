//! Projections of one input that a file may store as one matrix.
//!
//! Layers declare each projection by itself, and say which joined matrices could hold it. A joined
//! matrix is split by selecting rows, which works in every quantised format of GGUF.

/// A joined matrix. Its rows are `groups` repetitions of its segments.
#[derive(Clone, Debug, PartialEq)]
pub struct Join {
    /// Its name in GGUF, without `.weight` or `.bias`.
    pub module: String,
    pub groups: usize,
    /// The module that each segment belongs to, and the rows that it has in one group.
    pub segments: Vec<(String, usize)>,
    /// Whether llama.cpp knows these projections only in joined form.
    pub is_required_in_gguf: bool,
    /// If there is one, each part is a stack with a matrix for each group, and this part's matrices
    /// are transposed.
    pub transposed_part: Option<String>,
}

impl Join {
    pub fn rows(&self) -> usize {
        self.groups * self.group_rows()
    }

    /// The modules that it holds.
    pub fn parts(&self) -> Vec<&str> {
        let mut parts = Vec::from_iter(self.segments.iter().map(|(part, _)| part.as_str()));
        parts.dedup();
        parts
    }

    /// Where each row of `part` is: those of its first segment in all groups, then those of its
    /// next.
    pub fn rows_of(&self, part: &str) -> Vec<usize> {
        let (mut rows, mut offset) = (vec![], 0);
        for (module, length) in &self.segments {
            if module == part {
                let starts = (0..self.groups).map(|group| group * self.group_rows() + offset);
                rows.extend(starts.flat_map(|start| start..start + length));
            }
            offset += length;
        }
        rows
    }

    fn group_rows(&self) -> usize {
        self.segments.iter().map(|(_, rows)| rows).sum()
    }
}
