//! What a batch says about each token beyond its place in a sequence: its coordinates, how far it
//! sees, and whether it is text or a patch of an image.

use std::ops::Range;

use crate::{Batch, PAGE_TOKENS, Rows, Sequence};

/// The coordinates that a token has.
pub const AXES: usize = 4;

impl Batch {
    /// Appends a whole sequence for an encoder, and returns its rows. They see each other both
    /// ways, and take the next pages of a KV cache of [`crate::Limits::scratch_pages`].
    pub fn push_bidirectional(&mut self, tokens: impl IntoIterator<Item = u32>) -> Range<usize> {
        let first_page = self.pages.len();
        let rows = self.push(tokens, 0, []);
        self.pages.extend((first_page as u32..).take(rows.len().div_ceil(PAGE_TOKENS)));
        self.set_last_visible(rows.clone().map(|_| rows.len() - 1));
        rows
    }

    /// Sets [`Batch::coordinates`] for the rows of the sequence that was pushed last.
    pub fn set_coordinates(&mut self, coordinates: impl IntoIterator<Item = [u32; AXES]>) {
        let earlier = positions_before_last(&self.sequences, &mut self.coordinates);
        self.coordinates.extend(earlier.map(|position| [position as u32; AXES]).chain(coordinates));
    }

    /// Sets [`Batch::last_visible`] for the rows of the sequence that was pushed last.
    pub fn set_last_visible(&mut self, positions: impl IntoIterator<Item = usize>) {
        let earlier = positions_before_last(&self.sequences, &mut self.last_visible);
        self.last_visible.extend(earlier.chain(positions));
    }

    /// A token's position in its sequence, or 0 if it is in none.
    pub fn position_of(&self, token: usize) -> usize {
        let owner = self.sequences.partition_point(|sequence| sequence.rows.end <= token);
        self.sequences.get(owner).map_or(0, |sequence| sequence.position_of(token))
    }

    /// A token's coordinates.
    pub fn coordinates_of(&self, token: usize) -> [u32; AXES] {
        let given = self.coordinates.get(token).copied();
        given.unwrap_or_else(|| [self.position_of(token) as u32; AXES])
    }

    /// The last position that a token of this sequence sees in a layer with [`crate::Mask::ByRow`].
    pub fn last_visible_of(&self, sequence: &Sequence, token: usize) -> usize {
        self.last_visible.get(token).copied().unwrap_or_else(|| sequence.position_of(token))
    }

    /// Whether each row of a sequence sees just as far as its own position.
    pub fn is_causal(&self, sequence: &Sequence) -> bool {
        let given = self.last_visible.get(sequence.rows.start..).unwrap_or_default();
        given.iter().zip(sequence.position..sequence.end()).all(|(&last, own)| last == own)
    }

    /// The token that each row of a row space belongs to. Images have none.
    pub fn tokens_of(&self, rows: Rows) -> impl Iterator<Item = usize> {
        (0..rows.count(self)).map_while(move |row| self.token_of(rows, row))
    }

    /// The token that one row of a row space belongs to, unless it is an image.
    pub fn token_of(&self, rows: Rows, row: usize) -> Option<usize> {
        let mut patches = self.patches.iter();
        match rows {
            Rows::Tokens => Some(row),
            Rows::Outputs => Some(self.outputs[row].row),
            Rows::Images => None,
            Rows::Text => Some(patches.fold(row, |token, run| match run.start <= token {
                true => token + run.len(),
                false => token,
            })),
            Rows::Patches => {
                let mut left = row;
                patches.find_map(|run| {
                    let token = run.clone().nth(left);
                    left = left.saturating_sub(run.len());
                    token
                })
            }
        }
    }

    /// Whether a token is in [`Rows::Text`] or in [`Rows::Patches`], and its row there.
    pub fn own_row(&self, token: usize) -> (Rows, usize) {
        let before = |run: &Range<usize>| token.clamp(run.start, run.end) - run.start;
        let patches_before: usize = self.patches.iter().map(before).sum();
        match self.patches.iter().any(|run| run.contains(&token)) {
            true => (Rows::Patches, patches_before),
            false => (Rows::Text, token - patches_before),
        }
    }
}

/// Cuts a list with an entry for each token where the last sequence starts. If the list is shorter
/// than that, returns the positions of the tokens that it lacks.
fn positions_before_last<'a, T>(
    sequences: &'a [Sequence],
    list: &mut Vec<T>,
) -> impl Iterator<Item = usize> + use<'a, T> {
    let start = sequences.last().map_or(0, |last| last.rows.start);
    list.truncate(start);
    let positions = sequences.iter().flat_map(|sequence| sequence.position..sequence.end());
    positions.skip(list.len()).take(start - list.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_and_patches_divide_the_tokens_in_order() {
        let batch = Batch { patches: vec![0..2, 3..4, 4..6, 8..9], ..Batch::of_rows(10) };
        for (rows, tokens) in
            [(Rows::Text, &[2, 6, 7, 9][..]), (Rows::Patches, &[0, 1, 3, 4, 5, 8])]
        {
            assert_eq!(Vec::from_iter(batch.tokens_of(rows)), tokens);
            for (row, &token) in tokens.iter().enumerate() {
                assert_eq!(batch.own_row(token), (rows, row));
            }
        }
    }

    #[test]
    fn sequences_around_one_with_an_image_keep_their_own_positions() {
        let mut batch = Batch::default();
        batch.push([0], 70, []);
        batch.push([0; 2], 5, []);
        batch.set_coordinates([[5, 5, 5, 0], [5, 5, 6, 0]]);
        batch.set_last_visible([6, 6]);
        batch.push([0], 9, []);
        let coordinates = [0, 1, 2, 3].map(|token| batch.coordinates_of(token));
        assert_eq!(coordinates, [[70; AXES], [5, 5, 5, 0], [5, 5, 6, 0], [9; AXES]]);
        let causal = batch.sequences.iter().map(|sequence| batch.is_causal(sequence));
        assert_eq!(Vec::from_iter(causal), [true, false, true]);
    }
}
