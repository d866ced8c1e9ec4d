//! Batch invariance: a step is run again in pieces, and every row must get the bits that it had.
//!
//! Any step of any case can be cut up like this, so the sizes that probe a kernel's thresholds for
//! accuracy also probe them for invariance.

use std::ops::Range;

use crate::{Batch, Error, Executable, OutputRow, Program, Result, StateSlots};

/// The row counts of the pieces, from the step's last row backwards, since that row has the longest
/// context. They are single rows, decodes with drafts, and chunks that start and end inside tiles.
const PIECE_ROWS: [usize; 13] = [1, 3, 8, 2, 9, 1, 5, 17, 4, 70, 1, 130, 300];

/// Runs the step that `executable` has just run again in pieces, and fails if a row gets other
/// bits. No sequence may update its recurrent state in place. Images are not checked, and rows that
/// need each other stay in one piece.
pub fn check_invariance(
    program: &Program,
    executable: &mut dyn Executable,
    batch: &Batch,
    inputs: &[&[f32]],
) -> Result<()> {
    let rows = batch.tokens.len();
    if rows < 2 || batch.images > 0 {
        return Ok(());
    }
    let whole =
        Vec::from_iter((0..program.outputs().len()).map(|index| executable.output(index).to_vec()));
    executable.poison()?;
    for piece in pieces(&possible_cuts(program, batch)) {
        let inputs = Vec::from_iter(program.inputs().iter().zip(inputs).map(|(&value, input)| {
            let rows = batch.tokens_of(program[value].rows).zip(input.chunks(program[value].width));
            let own = rows.filter(|(token, _)| piece.contains(token));
            Vec::from_iter(own.flat_map(|(_, row)| row).copied())
        }));
        let inputs = Vec::from_iter(inputs.iter().map(Vec::as_slice));
        executable.run(&part_of(program, batch, &piece), &inputs)?;
        for (index, (&value, whole)) in program.outputs().iter().zip(&whole).enumerate() {
            let width = program[value].width;
            let expected = batch.tokens_of(program[value].rows).zip(whole.chunks(width));
            let expected = expected.filter(|(token, _)| piece.contains(token));
            for ((token, expected), found) in expected.zip(executable.output(index).chunks(width)) {
                if let Some(column) = (0..width).find(|&at| found[at] != expected[at]) {
                    return Err(Error::NotInvariant(format!(
                        "output {index}, row {token}, column {column} is {:#010x} in a step of \
                         {rows} rows, and {:#010x} in one of rows {piece:?} alone",
                        expected[column], found[column]
                    )));
                }
            }
        }
    }
    Ok(())
}

/// For each row, whether a piece may start there: no earlier row needs it in the same step.
fn possible_cuts(program: &Program, batch: &Batch) -> Vec<bool> {
    let mut can_cut = vec![true; batch.tokens.len()];
    let keeps_no_cache = program.overwrites_a_cache();
    for sequence in &batch.sequences {
        for row in sequence.rows.clone() {
            let ahead =
                batch.last_visible_of(sequence, row).saturating_sub(sequence.position_of(row));
            can_cut[row + 1..][..ahead].fill(false);
            can_cut[row] &= row == sequence.rows.start || !keeps_no_cache;
        }
    }
    for output in &batch.outputs {
        let count = program.ops().iter().map(|op| program.rows_behind(op, output)).max();
        can_cut[output.row + 1..][..count.unwrap_or(1) - 1].fill(false);
    }
    can_cut
}

/// Ranges that cover the rows in order.
fn pieces(can_cut: &[bool]) -> impl Iterator<Item = Range<usize>> + use<> {
    let rows = can_cut.len();
    let cut = |end: &mut usize, count: usize| {
        let piece = (0..=end.saturating_sub(count)).rfind(|&row| can_cut[row])?..*end;
        *end = piece.start;
        (!piece.is_empty()).then_some(piece)
    };
    Vec::from_iter(PIECE_ROWS.into_iter().cycle().scan(rows, cut)).into_iter().rev()
}

/// The step that has these rows of a batch. A sequence that began in an earlier piece goes on from
/// the state that its row slot has, if there is one, and otherwise from what that piece left.
fn part_of(program: &Program, batch: &Batch, rows: &Range<usize>) -> Batch {
    let (biases, masks) = (batch.biases.clone(), batch.masks.clone());
    let mut part = Batch { biases, masks, phase: batch.phase, ..Batch::default() };
    for sequence in &batch.sequences {
        let own = sequence.rows.start.max(rows.start)..sequence.rows.end.min(rows.end);
        if own.is_empty() {
            continue;
        }
        let (offset, StateSlots { read, write }) =
            (own.start - sequence.rows.start, sequence.slots);
        let tables = (0..program.state_groups().len()).map(|group| batch.table(sequence, group));
        part.push(batch.tokens[own.clone()].iter().copied(), sequence.position + offset, tables);
        part.set_last_visible(own.map(|row| batch.last_visible_of(sequence, row)));
        let after = |row| sequence.row_slots.after(row).unwrap_or(write);
        part.set_slots(StateSlots { read: offset.checked_sub(1).map_or(read, after), write });
    }
    part.tokens = batch.tokens[rows.clone()].into();
    part.coordinates = rows.clone().map(|row| batch.coordinates_of(row)).collect();
    let within = |row: usize| row.clamp(rows.start, rows.end) - rows.start;
    part.patches = batch.patches.iter().map(|run| within(run.start)..within(run.end)).collect();
    part.adapters = batch.adapters.get(rows.clone()).unwrap_or_default().into();
    let outputs = batch.outputs.iter().filter(|output| rows.contains(&output.row));
    part.outputs
        .extend(outputs.map(|&output| OutputRow { row: output.row - rows.start, ..output }));
    part
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Builder, Precision};

    /// Returns its input, with one bit changed in steps of fewer rows than its threshold.
    struct Thresholded(usize, Vec<u32>);

    impl Executable for Thresholded {
        fn submit(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<()> {
            let change = u32::from(batch.tokens.len() < self.0);
            self.1 = inputs[0].iter().map(|it| it.to_bits() ^ change).collect();
            Ok(())
        }

        fn wait(&mut self) -> Result<()> {
            Ok(())
        }

        fn output(&self, _: usize) -> &[u32] {
            &self.1
        }

        fn poison(&mut self) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn one_bit_that_depends_on_the_size_of_the_step_is_noticed() {
        let mut builder = Builder::new(Precision::Fast);
        let input = builder.input(2).unwrap();
        let output = builder.softcap(input, 1.0).unwrap();
        builder.output(output).unwrap();
        let (program, batch) = (builder.finish(), Batch::of_rows(700));
        let input = Vec::from_iter((0..1400_u16).map(f32::from));
        for (threshold, passes) in [(0, true), (2, false), (9, false), (700, false), (701, true)] {
            let mut executable = Thresholded(threshold, vec![]);
            executable.run(&batch, &[&input]).unwrap();
            let result = check_invariance(&program, &mut executable, &batch, &[&input]);
            assert_eq!(result.is_ok(), passes, "{threshold}: {result:?}");
        }
    }
}
