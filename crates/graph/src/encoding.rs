//! A batch as the 32-bit words that GPU kernels read. CUDA's `batch.cuh` and wgpu's `batch.wgsl`
//! mirror these records.
//!
//! A [`BatchHeader`] comes first. The sections after it start where the batch's [`Bucket`] puts
//! them, so that a recorded CUDA graph can hold their addresses, and each starts on a multiple of
//! four words.

use bytemuck::{Pod, Zeroable};

use crate::{
    AXES, Batch, Bucket, Bucketing, LogitBias, LogitEdits, PAGE_TOKENS, Program, Rows, Sampling,
    Sequence,
};

const SPACES: usize = Rows::ALL.len();

/// The length of the encoding, the batch's true counts, and where its sections start.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct BatchHeader {
    /// The length of the whole encoding, in words.
    pub length: u32,
    /// The row count of each row space, in the order of [`Rows`].
    pub rows: [u32; SPACES],
    /// The count of sequences that take decode attention.
    pub decodes: u32,
    /// The count of query tiles.
    pub query_tiles: u32,
    /// The fields of [`Sections`], in order.
    sections: [u32; 5],
    row_tokens: [u32; SPACES],
    adapters: [u32; SPACES],
}

/// One row of [`Rows::Tokens`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TokenRecord {
    /// As in [`Batch::tokens`].
    id: u32,
    position: u32,
    tables: PageTableRange,
    coordinates: [u32; AXES],
    /// As in [`Batch::last_visible`].
    last_visible: u32,
    /// 1 if it is in [`Rows::Patches`] and 0 if in [`Rows::Text`], and its row there.
    is_patch: u32,
    own_row: u32,
    padding: u32,
}

/// Consecutive rows of one sequence: a query tile, or all the rows of a decode.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TileRecord {
    row: u32,
    rows: u32,
    position: u32,
    tables: PageTableRange,
    /// The sequence's rows in this step: the first, and how many. A recurrent op takes a whole
    /// sequence at the tile that starts at that row.
    sequence_rows: [u32; 2],
    /// As in [`crate::StateSlots`].
    read_slot: u32,
    write_slot: u32,
    /// As in [`crate::RowSlots`].
    row_slots: [u32; crate::MAX_DECODE_ROWS - 1],
    /// The lowest and the highest [`Batch::last_visible`] of its rows. Keys up to the first need no
    /// mask, and those after the second are not read.
    last_visible: [u32; 2],
}

/// The page table of state group `g` starts `first + g * length` words into the pages.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct PageTableRange {
    first: u32,
    length: u32,
}

/// One row of [`Rows::Outputs`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct OutputRecord {
    row: u32,
    target: u32,
    top_k: u32,
    seed: u32,
    temperature: f32,
    top_p: f32,
    min_p: f32,
    top_log_probs: u32,
    /// This and `mask_at` count words from the start of the header. A `mask_at` of 0 means no mask.
    biases_at: u32,
    bias_count: u32,
    mask_at: u32,
    pooled: u32,
}

/// Where each section starts, in words. Biases and then masks follow the pages.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each has one record for each of what it is named after")]
pub struct Sections {
    pub outputs: usize,
    pub decodes: usize,
    pub query_tiles: usize,
    /// A tile of one row for each output, for attention over [`Rows::Outputs`].
    pub output_tiles: usize,
    pub pages: usize,
    /// By row space, the token of each row. Tokens and images have no such list.
    pub row_tokens: [usize; SPACES],
    /// By row space, the adapter of each row, in a bucket that has any. Images have none.
    pub adapters: [usize; SPACES],
}

impl BatchHeader {
    /// The word that holds the count of a row space.
    pub fn rows_at(rows: Rows) -> usize {
        std::mem::offset_of!(Self, rows) / 4 + rows as usize
    }

    /// The word that holds [`BatchHeader::decodes`].
    pub const DECODES_AT: usize = std::mem::offset_of!(Self, decodes) / 4;
    /// The word that holds [`BatchHeader::query_tiles`].
    pub const QUERY_TILES_AT: usize = std::mem::offset_of!(Self, query_tiles) / 4;
}

impl Sections {
    /// The tokens come straight after the header.
    pub const TOKENS: usize = words_of::<BatchHeader>(1);

    /// The word of the first token that a lookup reads: its id, or its coordinate on an axis.
    pub fn lookup_at(axis: Option<usize>) -> usize {
        let coordinates = std::mem::offset_of!(TokenRecord, coordinates) / 4;
        Self::TOKENS + axis.map_or(0, |axis| coordinates + axis)
    }

    /// The section offsets of every batch in `bucket`.
    pub fn of(bucket: Bucket) -> Self {
        let mut end = Self::TOKENS + words_of::<TokenRecord>(bucket.tokens);
        let mut take = |words: usize| {
            end += words;
            end - words
        };
        let list = |rows: Rows, is_present: bool| {
            words_of::<u32>(if is_present && rows != Rows::Images { bucket.rows(rows) } else { 0 })
        };
        Self {
            outputs: take(words_of::<OutputRecord>(bucket.outputs)),
            decodes: take(words_of::<TileRecord>(bucket.decodes)),
            query_tiles: take(words_of::<TileRecord>(bucket.query_tiles)),
            output_tiles: take(words_of::<TileRecord>(bucket.outputs)),
            row_tokens: Rows::ALL.map(|rows| take(list(rows, rows != Rows::Tokens))),
            adapters: Rows::ALL.map(|rows| take(list(rows, bucket.has_adapters))),
            pages: take(0),
        }
    }
}

impl Bucketing {
    /// The length in words of the longest encoding of a batch for `program`.
    pub fn max_words(&self, program: &Program) -> usize {
        let (biases, masks) = program.logit_edit_capacity(self.limits);
        let tables = self.limits.sequences.saturating_mul(program.state_groups().len());
        let pages = tables.saturating_mul(self.limits.context.div_ceil(PAGE_TOKENS));
        let rest = words_of::<u32>(pages)
            .saturating_add(words_of::<LogitBias>(biases))
            .saturating_add(words_of::<u32>(masks));
        Sections::of(self.largest()).pages.saturating_add(rest)
    }

    /// Writes a validated batch to the start of `words`, and returns its bucket. The first word is
    /// then the length of the encoding.
    pub fn encode(&self, batch: &Batch, words: &mut [u32]) -> Bucket {
        let counts = self.counts(batch);
        let bucket = self.round(counts);
        let Sections { outputs, decodes, query_tiles, output_tiles, pages, row_tokens, adapters } =
            Sections::of(bucket);
        let biases = pages + words_of::<u32>(batch.pages.len());
        let masks = biases + words_of::<LogitBias>(batch.biases.len());
        let header = BatchHeader {
            length: (masks + words_of::<u32>(batch.masks.len())) as u32,
            rows: Rows::ALL.map(|rows| counts.rows(rows) as u32),
            decodes: counts.decodes as u32,
            query_tiles: counts.query_tiles as u32,
            sections: [outputs, decodes, query_tiles, output_tiles, pages].map(|at| at as u32),
            row_tokens: row_tokens.map(|at| at as u32),
            adapters: adapters.map(|at| at as u32),
        };
        let tiles = |decode: bool| {
            let sequences =
                batch.sequences.iter().filter(move |it| self.is_decode(batch, it) == decode);
            let tile_rows = if decode { self.decode_rows } else { self.tile_rows };
            sequences.flat_map(move |sequence| tiles_of(batch, sequence, tile_rows))
        };
        put(words, [header]);
        put(&mut words[Sections::TOKENS..], tokens_of(batch));
        put(&mut words[outputs..], batch.outputs.iter().map(|it| output_of(it, biases, masks)));
        put(&mut words[decodes..], tiles(true));
        put(&mut words[query_tiles..], tiles(false));
        put(&mut words[output_tiles..], batch.output_sequences().map(|row| tile_of(&row, 0, 1)));
        for (space, rows) in Rows::ALL.into_iter().enumerate() {
            if rows != Rows::Tokens {
                put(&mut words[row_tokens[space]..], batch.tokens_of(rows).map(|it| it as u32));
            }
            if bucket.has_adapters {
                let own = batch.tokens_of(rows).map(|token| batch.adapters[token]);
                put(&mut words[adapters[space]..], own);
            }
        }
        words[pages..][..batch.pages.len()].copy_from_slice(&batch.pages);
        put(&mut words[biases..], batch.biases.iter().copied());
        words[masks..][..batch.masks.len()].copy_from_slice(&batch.masks);
        bucket
    }
}

/// The words that a section of `count` records takes.
const fn words_of<T>(count: usize) -> usize {
    count.saturating_mul(size_of::<T>() / 4).saturating_add(3) / 4 * 4
}

fn tables_of(sequence: &Sequence) -> PageTableRange {
    PageTableRange { first: sequence.tables as u32, length: sequence.table_len as u32 }
}

/// A program without attention may have rows that are in no sequence.
fn tokens_of(batch: &Batch) -> impl Iterator<Item = TokenRecord> {
    let places = batch.sequences.iter().flat_map(|sequence| {
        (sequence.position..sequence.end()).map(|position| (position, tables_of(sequence)))
    });
    let places = places.chain(std::iter::repeat(Default::default()));
    batch.tokens.iter().zip(places).enumerate().map(|(row, (&id, (position, tables)))| {
        let (space, own_row) = batch.own_row(row);
        TokenRecord {
            id,
            position: position as u32,
            tables,
            coordinates: batch.coordinates.get(row).copied().unwrap_or([position as u32; AXES]),
            last_visible: batch.last_visible.get(row).copied().unwrap_or(position) as u32,
            is_patch: (space == Rows::Patches).into(),
            own_row: own_row as u32,
            padding: 0,
        }
    })
}

/// A sequence's query tiles, last first: late tiles see the most keys, and the longest-running
/// blocks should start first.
fn tiles_of(
    batch: &Batch,
    sequence: &Sequence,
    tile_rows: usize,
) -> impl Iterator<Item = TileRecord> {
    (0..sequence.rows.len()).step_by(tile_rows).rev().map(move |offset| {
        let rows = sequence.rows.clone().skip(offset).take(tile_rows);
        let lasts = rows.map(|row| batch.last_visible_of(sequence, row) as u32);
        let last_visible = lasts.fold([u32::MAX, 0], |[min, max], it| [min.min(it), max.max(it)]);
        TileRecord { last_visible, ..tile_of(sequence, offset, tile_rows) }
    })
}

/// The tile that starts `offset` rows into a causal sequence.
fn tile_of(sequence: &Sequence, offset: usize, tile_rows: usize) -> TileRecord {
    let rows = tile_rows.min(sequence.rows.len() - offset) as u32;
    let position = (sequence.position + offset) as u32;
    TileRecord {
        row: (sequence.rows.start + offset) as u32,
        rows,
        position,
        last_visible: [position, position + rows - 1],
        tables: tables_of(sequence),
        sequence_rows: [sequence.rows.start, sequence.rows.len()].map(|it| it as u32),
        read_slot: sequence.slots.read,
        write_slot: sequence.slots.write,
        row_slots: sequence.row_slots.0,
    }
}

/// `biases` and `masks` are the word offsets of those two sections.
fn output_of(output: &crate::OutputRow, biases: usize, masks: usize) -> OutputRecord {
    let Sampling { temperature, top_k, top_p, min_p, seed } = output.sampling;
    let LogitEdits { first_bias, bias_count, mask } = output.edits;
    OutputRecord {
        row: output.row as u32,
        target: output.target,
        top_k,
        seed,
        temperature,
        top_p,
        min_p,
        top_log_probs: output.top_log_probs.into(),
        biases_at: (biases + size_of::<LogitBias>() / 4 * first_bias) as u32,
        bias_count: bias_count as u32,
        mask_at: mask.map_or(0, |start| masks + start) as u32,
        pooled: output.pooled as u32,
    }
}

fn put<T: Pod>(words: &mut [u32], records: impl IntoIterator<Item = T>) {
    for (record, place) in records.into_iter().zip(words.chunks_exact_mut(size_of::<T>() / 4)) {
        place.copy_from_slice(bytemuck::cast_slice(&[record]));
    }
}
