//! SentencePiece's merging: join the neighbours that make the best-scored piece, until none do.
//!
//! GGUF files hold the scores and no list of merges. Deriving one is slow, and loses the rule that
//! the leftmost pair wins a tie.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::{Error, Result};

/// Appends the ids of `text`. `piece` gives a piece's id and score.
pub fn encode(
    text: &str,
    piece: impl Fn(&str) -> Option<(u32, f32)>,
    ids: &mut Vec<u32>,
) -> Result<()> {
    // Pieces are linked by the byte offsets of their starts. One that is merged away has no end.
    let mut ends = vec![None; text.len() + 1];
    let mut before = vec![None; text.len() + 1];
    for (start, char) in text.char_indices() {
        ends[start] = Some(start + char.len_utf8());
        before[start + char.len_utf8()] = Some(start);
    }
    let pair_end = |ends: &[Option<usize>], start: usize| ends[ends[start]?];
    let candidate = |ends: &[Option<usize>], start: usize| {
        let end = pair_end(ends, start)?;
        Some((ordered(piece(&text[start..end])?.1), Reverse(start), end))
    };

    let mut queue =
        (0..text.len()).filter_map(|at| candidate(&ends, at)).collect::<BinaryHeap<_>>();
    while let Some((_, Reverse(start), end)) = queue.pop() {
        if let Some(middle) = ends[start].filter(|_| pair_end(&ends, start) == Some(end)) {
            (ends[start], ends[middle], before[end]) = (Some(end), None, Some(start));
            queue.extend(before[start].and_then(|left| candidate(&ends, left)));
            queue.extend(candidate(&ends, start));
        }
    }

    for part in ends.iter().enumerate().filter_map(|(start, &end)| Some(&text[start..end?])) {
        if let Some((id, _)) = piece(part) {
            ids.push(id);
            continue;
        }
        for byte in part.bytes() {
            let unspellable = || Error::Encode(format!("the vocabulary has no token for {part:?}"));
            ids.push(piece(&format!("<0x{byte:02X}>")).ok_or_else(unspellable)?.0);
        }
    }
    Ok(())
}

/// An integer that sorts as `score` does.
fn ordered(score: f32) -> i32 {
    let bits = (score + 0.0).to_bits() as i32;
    if bits < 0 { bits ^ i32::MAX } else { bits }
}
