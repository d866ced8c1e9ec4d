//! Validates a batch before a step. Kernels index memory by what a batch says and do no bounds
//! checks of their own, so these checks are what keeps them in bounds.

use crate::{
    Attention, Batch, Error, Limits, Location, LogitBias, LogitEdits, MAX_DECODE_ROWS, Mask,
    NO_ADAPTER, Op, OutputRow, PAGE_TOKENS, PREVIOUS_OUTPUT, Program, Result, Sequence, StateSlots,
};

impl Program {
    /// Checks that a step stays within `limits` and within every table, cache and tensor.
    pub fn validate(&self, limits: Limits, batch: &Batch, inputs: &[&[f32]]) -> Result<()> {
        let rows = batch.tokens.len();
        require(rows > 0 || batch.images > 0, || "a step needs at least one row".into())?;
        at_most("the row count of a step", rows, limits.tokens)?;
        at_most("the sequence count of a step", batch.sequences.len(), limits.sequences)?;
        at_most("the output count of a step", batch.outputs.len(), limits.outputs)?;
        at_most("the image count of a step", batch.images, limits.images)?;
        validate_sequences(limits, batch, self.state_groups.len())?;
        validate_tokens(batch)?;
        for output in &batch.outputs {
            require(output.row < rows, || format!("output row {} of {rows}", output.row))?;
            output
                .sampling
                .problem()
                .map_or(Ok(()), |problem| Err(Error::Input(problem.into())))?;
        }
        self.validate_values(batch, inputs)?;
        self.validate_adapters(batch)?;
        let (biases, mask_words) = self.logit_edit_capacity(limits);
        at_most("the bias count of a step", batch.biases.len(), biases)?;
        at_most("the length of a step's masks", batch.masks.len(), mask_words)?;

        if let Some(slots) = self.recurrent_states().map(|state| state.slots()).min() {
            validate_slots(batch, slots)?;
        }

        self.validate_overwritten_caches(batch)?;

        let mut last_cache = None;
        for op in &self.ops {
            match op {
                Op::Embed { table, axis: Some(axis), .. } => {
                    let highest = (0..rows).map(|token| batch.coordinates_of(token)[*axis]).max();
                    let (highest, count) = (highest.unwrap_or(0) as usize, table.shape().rows);
                    require(highest < count, || {
                        format!("`{}` has {count} rows, and so no row {highest}", table.name())
                    })?;
                }
                Op::Gather { .. } | Op::Pool { .. } => {
                    for output in &batch.outputs {
                        let (first, count) = (output.row, self.rows_behind(op, output));
                        require((1..=rows - first).contains(&count), || {
                            format!("an output takes {count} rows from row {first} of {rows}")
                        })?;
                    }
                }
                Op::Embed { table, previous, .. } => {
                    let kept = previous.as_ref().map_or(0, |tensor| tensor.spec().len);
                    let is_kept = |&id: &u32| {
                        id >= PREVIOUS_OUTPUT && ((id - PREVIOUS_OUTPUT) as usize) < kept
                    };
                    validate_ids(
                        batch.tokens.iter().copied().filter(|id| !is_kept(id)),
                        table.shape().rows,
                    )?;
                }
                Op::LogProb { logits, .. } => {
                    validate_ids(batch.outputs.iter().map(|out| out.target), self[*logits].width)?;
                }
                Op::ProcessLogits { logits, .. } => {
                    validate_logit_edits(limits, batch, self[*logits].width)?
                }
                // Consecutive layers usually share a page table and a page count. Page tables can
                // be long, so skip one that was just checked.
                Op::Attention(op) => {
                    let cache = Some((op.group, op.layer.pages(), op.layer.mask));
                    if std::mem::replace(&mut last_cache, cache) != cache {
                        validate_pages(batch, op)?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// How many consecutive rows an op reads for one output row.
    pub(crate) fn rows_behind(&self, op: &Op, row: &OutputRow) -> usize {
        match *op {
            Op::Gather { input, output } => self[output].width / self[input].width,
            Op::Pool { .. } => row.pooled,
            _ => 1,
        }
    }

    fn validate_overwritten_caches(&self, batch: &Batch) -> Result<()> {
        let continues = batch.sequences.iter().any(|sequence| sequence.position > 0);
        require(!(continues && self.overwrites_a_cache()), || {
            "layers overwrite one KV cache, so each sequence must be whole in one step".into()
        })
    }

    fn validate_adapters(&self, batch: &Batch) -> Result<()> {
        let (rows, given) = (batch.tokens.len(), batch.adapters.len());
        require([0, rows].contains(&given), || format!("{given} adapter ids for {rows} rows"))?;
        let Some(&highest) = batch.adapters.iter().filter(|&&id| id != NO_ADAPTER).max() else {
            return Ok(());
        };
        let loras = self.ops.iter().flat_map(Op::loras);
        let count = loras.map(|(lora, weight)| lora.adapters(weight.shape())).min().unwrap_or(0);
        require((highest as usize) < count, || format!("adapter {highest} in a pool of {count}"))
    }

    fn validate_values(&self, batch: &Batch, inputs: &[&[f32]]) -> Result<()> {
        let (wanted, given) = (self.inputs.len(), inputs.len());
        require(wanted == given, || format!("the program has {wanted} inputs, but got {given}"))?;
        for (&value, input) in self.inputs.iter().zip(inputs) {
            let (rows, width, given) =
                (self[value].rows.count(batch), self[value].width, input.len());
            require(given == rows * width, || {
                format!("{rows} rows of {width} are {} floats, but got {given}", rows * width)
            })?;
        }
        for info in &self.values {
            if let Location::Tensor(tensor) = &info.location {
                let capacity = tensor.spec().len / info.width;
                at_most("the row count of a resident tensor", info.rows.count(batch), capacity)?;
            }
        }
        Ok(())
    }
}

fn validate_sequences(limits: Limits, batch: &Batch, groups: usize) -> Result<()> {
    let (mut next_row, mut table_entries) = (0, 0);
    for sequence in &batch.sequences {
        require(sequence.rows.start == next_row && !sequence.rows.is_empty(), || {
            format!("a sequence has rows {:?}, but row {next_row} is next", sequence.rows)
        })?;
        next_row = sequence.rows.end;
        let end = sequence.position.saturating_add(sequence.rows.len());
        at_most("the length of a sequence", end, limits.context)?;
        let entries = groups * sequence.page_count();
        at_most(
            "the end of a page table",
            sequence.tables.saturating_add(entries),
            batch.pages.len(),
        )?;
        require(sequence.table_len == sequence.page_count(), || {
            format!("page tables of {} entries for {end} positions", sequence.table_len)
        })?;
        table_entries += entries;
    }
    at_most("the last row of a sequence", next_row, batch.tokens.len())?;
    at_most("the length of the page tables", batch.pages.len(), table_entries)
}

fn validate_tokens(batch: &Batch) -> Result<()> {
    let (rows, mut next) = (batch.tokens.len(), 0);
    for run in &batch.patches {
        require(next <= run.start && run.start <= run.end && run.end <= rows, || {
            format!("the patches {run:?} are not among rows {next}..{rows}")
        })?;
        next = run.end;
    }
    at_most("the count of coordinates", batch.coordinates.len(), rows)?;
    at_most("the count of last visible positions", batch.last_visible.len(), rows)?;
    for sequence in batch.sequences.iter().filter(|sequence| !batch.is_causal(sequence)) {
        let furthest = sequence.rows.clone().map(|row| batch.last_visible_of(sequence, row)).max();
        at_most("the last position that a row sees", furthest.unwrap_or(0), sequence.end() - 1)?;
        require(sequence.row_slots.iter().next().is_none(), || {
            "a sequence with row slots must be causal".into()
        })?;
    }
    Ok(())
}

fn require_sequences(batch: &Batch) -> Result<()> {
    let covered = batch.sequences.last().map_or(0, |sequence| sequence.rows.end);
    require(covered == batch.tokens.len(), || format!("row {covered} is in no sequence"))
}

fn validate_slots(batch: &Batch, count: usize) -> Result<()> {
    /// A step allocates nothing, so slots are checked this many at a time, in a table on the stack.
    const TABLE_SLOTS: usize = 1024;

    require_sequences(batch)?;
    let used = batch.sequences.iter().map(|sequence| {
        let StateSlots { read, write } = sequence.slots;
        (if sequence.position == 0 { write } else { read } as usize, write as usize)
    });
    for Sequence { rows, slots, position, row_slots, .. } in &batch.sequences {
        for (row, slot) in row_slots.iter() {
            require(row + 1 < rows.len() && rows.len() <= MAX_DECODE_ROWS, || {
                format!("a slot for row {row} of a sequence of {}", rows.len())
            })?;
            require(slot != slots.read || *position == 0, || {
                format!("a sequence reads slot {slot}, and one of its rows writes it")
            })?;
        }
    }
    let row_slots = batch.sequences.iter().flat_map(|sequence| sequence.row_slots.iter());
    let used = used.chain(row_slots.map(|(_, slot)| (slot as usize, slot as usize)));
    let highest = used.clone().map(|(read, write)| read.max(write)).max().unwrap_or(0);
    require(highest < count, || format!("slot {highest} in a state of {count}"))?;
    for first in (0..=highest).step_by(TABLE_SLOTS) {
        let mut is_written = [false; TABLE_SLOTS];
        let in_table = |slot: &usize| (first..first + TABLE_SLOTS).contains(slot);
        for write in used.clone().map(|(_, write)| write).filter(in_table) {
            let was_written = std::mem::replace(&mut is_written[write - first], true);
            require(!was_written, || "two sequences write one slot".into())?;
        }
        for (read, _) in used.clone().filter(|(read, write)| read != write && in_table(read)) {
            require(!is_written[read - first], || {
                format!("one sequence reads slot {read}, and another writes it")
            })?;
        }
    }
    Ok(())
}

fn validate_pages(batch: &Batch, Attention { layer, group, .. }: &Attention) -> Result<()> {
    require_sequences(batch)?;
    let count = layer.pages();
    for sequence in &batch.sequences {
        if layer.mask == Mask::ByRow && layer.window.is_some() {
            let is_blind = |&row: &usize| layer.visible(batch, sequence, row).is_empty();
            if let Some(row) = sequence.rows.clone().find(is_blind) {
                return Err(Error::Input(format!("row {row} sees nothing within its window")));
            }
        }
        let first = layer.first_visible(sequence.position) / PAGE_TOKENS;
        for &page in &batch.table(sequence, *group)[first..] {
            require((page as usize) < count, || format!("page {page} in a cache of {count}"))?;
        }
    }
    Ok(())
}

fn validate_logit_edits(limits: Limits, batch: &Batch, vocabulary: usize) -> Result<()> {
    for output in &batch.outputs {
        let LogitEdits { first_bias, bias_count, mask } = output.edits;
        let mask_end = mask.map_or(0, |at| at.saturating_add(LogitEdits::mask_words(vocabulary)));
        at_most("the end of a mask", mask_end, batch.masks.len())?;
        at_most("the bias count of a row", bias_count, LogitEdits::max_biases(limits, vocabulary))?;
        let biases_end = first_bias.saturating_add(bias_count);
        at_most("the end of a row's biases", biases_end, batch.biases.len())?;
        let biases = batch.biases_of(output.edits);
        let ascending = biases.is_sorted_by(|first, second| first.token < second.token);
        let is_valid =
            |it: &LogitBias| it.amount.is_finite() && it.penalty.is_finite() && it.penalty > 0.0;
        require(ascending && biases.iter().all(is_valid), || {
            "a row's biases must be finite, their penalties positive, and their tokens must ascend"
                .into()
        })?;
        validate_ids(biases.last().map(|bias| bias.token).into_iter(), vocabulary)?;
    }
    Ok(())
}

fn validate_ids(ids: impl Iterator<Item = u32>, vocabulary: usize) -> Result<()> {
    let highest = ids.max().unwrap_or(0);
    require((highest as usize) < vocabulary, || {
        format!("token id {highest} is outside the vocabulary of {vocabulary}")
    })
}

fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Input(problem())) }
}

fn at_most(what: &str, size: usize, limit: usize) -> Result<()> {
    if size <= limit { Ok(()) } else { Err(Error::TooLarge { what: what.into(), size, limit }) }
}
