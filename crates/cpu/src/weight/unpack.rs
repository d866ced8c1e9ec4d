//! From a quantised panel to tiles in registers.

use bytemuck::Pod;
use half::{bf16, f16};
use quantmill_quant::panels::{QuantLayout, ScaleType, plane};
use quantmill_quant::{Codes, Grid, Scales};

use crate::isa::{Bytes, Floats, GridTile, Isa, LANES, QUADS, WeightTile, for_each_quad};

/// How far ahead weights are prefetched: enough to cover the latency of memory.
pub const PREFETCH_BYTES: usize = 2048;

/// Takes the tiles of a panel, in column order.
pub trait TileSink<I: Isa> {
    /// Called before each tile is read. Do bounds checks here: a branch between reading and
    /// [`TileSink::take`] would spill the tile's codes from registers.
    fn advance(&mut self) {}

    /// The tile's codes have `BITS` bits, and still include `zero`, the code that means 0.
    fn take<const BITS: u32, const GROUPS: usize>(
        &mut self,
        tile: WeightTile<I, GROUPS>,
        zero: f32,
    );
}

macro_rules! kinds {
    ($($kind:ident: $codes:pat, $groups:literal $(if $guard:expr)? => $walk:ident::<$stored:literal, $bits:literal>,)*) => {
        /// The pairings of codes and groups in a tile that kernels are compiled for.
        pub enum TileKind {
            $($kind,)*
        }

        impl TileKind {
            pub fn of(quant: QuantLayout) -> Option<Self> {
                match (quant.codes, quant.groups()) {
                    $(($codes, $groups) $(if $guard)? => Some(Self::$kind),)*
                    _ => None,
                }
            }
        }

        /// Hands every tile of a panel to the sink.
        pub fn tiles<I: Isa>(isa: I, quant: QuantLayout, panel: &[u8], sink: impl TileSink<I>) {
            match TileKind::of(quant).expect("loading refuses other kinds") {
                $(TileKind::$kind => $walk::<I, $stored, $bits, $groups>(isa, quant, panel, sink),)*
            }
        }
    };
}

// Name: codes, groups in a tile => a walk with the bits stored or the lookups, and the bits unpacked.
kinds! {
    Signs: Codes::Signs, 1 => walk::<1, 2>,
    Two: Codes::Integer { bits: 2, .. }, 1 => walk::<2, 2>,
    TwoHalved: Codes::Integer { bits: 2, .. }, 2 => walk::<2, 2>,
    Three: Codes::Integer { bits: 3, .. }, 1 => walk::<3, 3>,
    ThreeHalved: Codes::Integer { bits: 3, .. }, 2 => walk::<3, 3>,
    Four: Codes::Integer { bits: 4, .. }, 1 => walk::<4, 4>,
    FourHalved: Codes::Integer { bits: 4, .. }, 2 => walk::<4, 4>,
    Five: Codes::Integer { bits: 5, .. }, 1 => walk::<5, 5>,
    Six: Codes::Integer { bits: 6, .. }, 1 => walk::<6, 6>,
    SixHalved: Codes::Integer { bits: 6, .. }, 2 => walk::<6, 6>,
    Eight: Codes::Integer { bits: 8, .. }, 1 => walk::<8, 8>,
    EightHalved: Codes::Integer { bits: 8, .. }, 2 => walk::<8, 8>,
    SmallTable: Codes::Table(values), 1 if fit(values, 5) => walk::<4, 5>,
    Table: Codes::Table(_), 1 => walk::<4, 8>,
    TableHalved: Codes::Table(_), 2 => walk::<4, 8>,
    SmallGrid: Codes::Grid(grid), 1 if suits(grid, 8, 5) => walk_grid::<1, 5>,
    Grid: Codes::Grid(grid), 1 if suits(grid, 8, 7) => walk_grid::<1, 7>,
    GridHalved: Codes::Grid(grid), 2 if suits(grid, 8, 7) => walk_grid::<1, 7>,
    SmallGridOfFours: Codes::Grid(grid), 1 if suits(grid, 4, 5) => walk_grid::<2, 5>,
    GridOfFours: Codes::Grid(grid), 1 if suits(grid, 4, 7) => walk_grid::<2, 7>,
}

/// Whether a table's values fit in so many bits. Without a dot product instruction, 5-bit codes take
/// half as many multiplications as 8-bit ones.
fn fit(values: &[i8; 16], bits: u32) -> bool {
    values.iter().all(|value| matches!(value >> (bits - 1), 0 | -1))
}

fn suits(grid: &Grid, width: usize, bits: u32) -> bool {
    grid.width == width && fit(&grid.values, bits)
}

/// The unsigned code that means 0, and for codes that are looked up, what each becomes.
#[inline(always)]
fn unsigned<const BITS: u32>(codes: Codes) -> (u8, [u8; 16]) {
    let zero: u8 = 1 << (BITS - 1);
    match codes {
        Codes::Integer { zero, .. } => (zero, [0; 16]),
        Codes::Signs => (1, std::array::from_fn(|code| 2 * code as u8)),
        Codes::Table(values) | Codes::Grid(Grid { values, .. }) => {
            (zero, values.map(|value| zero.wrapping_add_signed(value)))
        }
    }
}

fn walk<I: Isa, const STORED: u32, const BITS: u32, const GROUPS: usize>(
    isa: I,
    quant: QuantLayout,
    panel: &[u8],
    sink: impl TileSink<I>,
) {
    isa.enter(
        #[inline(always)]
        move || walk_planes::<I, STORED, BITS, GROUPS>(isa, quant, panel, sink),
    );
}

#[inline(always)]
fn walk_planes<I: Isa, const STORED: u32, const BITS: u32, const GROUPS: usize>(
    isa: I,
    quant: QuantLayout,
    panel: &[u8],
    mut sink: impl TileSink<I>,
) {
    let (zero, table) = unsigned::<BITS>(quant.codes);
    let (nested, has_offset) = (quant.is_nested(), quant.scales.stores_offsets());
    let is_f32 = matches!(quant.scale_type(), ScaleType::F32);
    // The constants keep these branches out of the other kinds' loops, where they cost registers.
    let exponents = (STORED, BITS) == (4, 5) && matches!(quant.scale_type(), ScaleType::Exponent);
    let minifloats = STORED != BITS && GROUPS == 2 && quant.scales == Scales::Minifloat;
    let is_grouped = STORED == BITS && quant.scales.grouping().is_some();
    let mut reader = Reader { isa, rest: panel };
    let row_scale = if is_grouped && !is_f32 { reader.floats(true) } else { isa.splat(1.0) };
    for _ in 0..quant.superblocks {
        let (scale, offset) = if is_grouped {
            reader.group(quant.scales, row_scale)
        } else {
            let scale = if exponents { reader.powers_of_two() } else { reader.floats(is_f32) };
            (scale, if has_offset { reader.floats(is_f32) } else { isa.splat(0.0) })
        };
        for _ in 0..quant.tiles {
            let (mut scales, mut offsets) = ([scale; GROUPS], [offset; GROUPS]);
            if nested {
                for group in 0..GROUPS {
                    scales[group] = scale * isa.load_i8(&reader.next());
                    if has_offset {
                        offsets[group] = offset * isa.load_i8(&reader.next());
                    }
                }
            } else if minifloats {
                for scales in &mut scales {
                    *scales = scale * reader.minifloats();
                }
            } else if is_grouped {
                for group in 1..GROUPS {
                    (scales[group], offsets[group]) = reader.group(quant.scales, row_scale);
                }
            }
            sink.advance();
            let mut codes = reader.codes::<STORED>();
            if STORED != BITS {
                for quad in &mut codes {
                    *quad = quad.look_up(&table);
                }
            }
            sink.take::<BITS, GROUPS>(WeightTile { codes, scales, offsets }, zero.into());
        }
    }
}

/// Like [`walk`], for codes that come from a grid, with `LOOKUPS` entries for eight columns.
fn walk_grid<I: Isa, const LOOKUPS: usize, const BITS: u32, const GROUPS: usize>(
    isa: I,
    quant: QuantLayout,
    panel: &[u8],
    sink: impl TileSink<I>,
) {
    let Codes::Grid(grid) = quant.codes else { unreachable!("only grids have this kind") };
    if isa.permutes_bytes() && grid.is_signed {
        isa.enter_permuting(
            #[inline(always)]
            move || walk_permuted::<I, LOOKUPS, BITS, GROUPS>(isa, quant, grid, panel, sink),
        );
    } else {
        isa.enter(
            #[inline(always)]
            move || walk_gathered::<I, LOOKUPS, BITS, GROUPS>(isa, quant, grid, panel, sink),
        );
    }
}

/// The scales of a tile's groups, from those of a grid's superblock.
#[inline(always)]
fn group_scales<I: Isa, const GROUPS: usize>(
    isa: I,
    scale: I::Floats,
    factors: &[[u8; 64]],
    tile: usize,
) -> [I::Floats; GROUPS] {
    let mut scales = [scale; GROUPS];
    for (index, scales) in scales.iter_mut().enumerate() {
        let group = (tile * GROUPS + index) as u32;
        let nibbles = isa.load_bytes(&factors[group as usize / 8]).field(4, group % 2 * 4, 0);
        *scales = nibbles.byte_as_float(group % 8 / 2).mul_add(scale + scale, scale);
    }
    scales
}

/// Looks a grid's entries up in registers.
#[inline(always)]
fn walk_permuted<I: Isa, const LOOKUPS: usize, const BITS: u32, const GROUPS: usize>(
    isa: I,
    quant: QuantLayout,
    grid: &Grid,
    panel: &[u8],
    mut sink: impl TileSink<I>,
) {
    let ((zero, table), mut reader) = (unsigned::<BITS>(quant.codes), Reader { isa, rest: panel });
    for _ in 0..quant.superblocks {
        let (scale, factors) = (reader.floats(true), reader.vectors(GROUPS));
        let high_bits = reader.vectors(grid.high_bits() * LOOKUPS).as_chunks::<LOOKUPS>().0;
        for index in 0..8 {
            let (low_bytes, signs) = (reader.vectors(LOOKUPS), &reader.vectors(1)[0]);
            sink.advance();
            let codes =
                isa.permute_grid(grid, GridTile { index, low_bytes, high_bits, signs }, &table);
            let (scales, offsets) =
                (group_scales(isa, scale, factors, index), [isa.splat(0.0); GROUPS]);
            sink.take::<BITS, GROUPS>(WeightTile { codes, scales, offsets }, zero.into());
        }
    }
}

/// Loads a grid's entries one at a time.
#[inline(always)]
fn walk_gathered<I: Isa, const LOOKUPS: usize, const BITS: u32, const GROUPS: usize>(
    isa: I,
    quant: QuantLayout,
    grid: &Grid,
    panel: &[u8],
    mut sink: impl TileSink<I>,
) {
    let ((zero, table), none) = (unsigned::<BITS>(quant.codes), isa.load_bytes(&[0; 64]));
    assert!(grid.entries.len() >= 256, "a grid has an entry for every low byte");
    let (mut reader, mut indices) =
        (Reader { isa, rest: panel }, [[[[0; 2 * LANES]; 2]; LOOKUPS]; 8]);
    let tile_vectors = LOOKUPS + usize::from(grid.is_signed);
    for _ in 0..quant.superblocks {
        let (scale, factors) = (reader.floats(true), reader.vectors(GROUPS));
        let high_bits = reader.vectors(grid.high_bits() * LOOKUPS).as_chunks::<LOOKUPS>().0;
        for (tile, indices) in indices.iter_mut().enumerate() {
            let low = &reader.rest.as_chunks().0[tile * tile_vectors..][..LOOKUPS];
            for lookup in 0..LOOKUPS {
                let mut high = none;
                for planes in high_bits.iter().rev() {
                    let bit = isa.load_bytes(&planes[lookup]).field(1, tile as u32, 0);
                    high = high.field(7, 0, 1) | bit;
                }
                indices[lookup] = isa.load_bytes(&low[lookup]).widen(high);
            }
        }
        // Loading the indices from memory is faster than extracting them from vectors.
        for (tile, indices) in std::hint::black_box(&indices).iter().enumerate() {
            let scales = group_scales(isa, scale, factors, tile);
            let signs = reader.vectors(tile_vectors).get(LOOKUPS).unwrap_or(&[0; 64]);
            sink.advance();
            let (mut codes, mut entry) = ([none; QUADS], none);
            for_each_quad!(|quad| {
                let (octet, half) = (quad / 2, quad % 2);
                if half < LOOKUPS {
                    entry = isa.gather(
                        #[inline(always)]
                        |lane| {
                            let index = indices[half % LOOKUPS][octet % 2][2 * lane + octet / 2];
                            // SAFETY: it has no more bits than the grid's indices.
                            *unsafe { grid.entries.get_unchecked(usize::from(index)) }
                        },
                    );
                }
                let levels = if LOOKUPS == 2 { entry } else { entry.field(4, 4 * half as u32, 0) };
                let sign = isa.load_bytes(signs).field(1, (4 * half + octet) as u32, 3);
                codes[quad] = (levels | sign).look_up(&table);
            });
            let offsets = [isa.splat(0.0); GROUPS];
            sink.take::<BITS, GROUPS>(WeightTile { codes, scales, offsets }, zero.into());
        }
    }
}

struct Reader<'a, I> {
    isa: I,
    rest: &'a [u8],
}

impl<'a, I: Isa> Reader<'a, I> {
    #[inline(always)]
    fn bytes(&mut self, count: usize) -> &'a [u8] {
        let bytes;
        (bytes, self.rest) = self.rest.split_at(count);
        bytes
    }

    /// Vectors of four bytes a lane, each of which has the one that far ahead prefetched.
    #[inline(always)]
    fn vectors(&mut self, count: usize) -> &'a [[u8; 64]] {
        for line in 0..count {
            self.isa.prefetch(self.rest.as_ptr().wrapping_add(PREFETCH_BYTES + 64 * line));
        }
        self.bytes(64 * count).as_chunks().0
    }

    #[inline(always)]
    fn next<T: Pod>(&mut self) -> T {
        bytemuck::pod_read_unaligned(self.bytes(size_of::<T>()))
    }

    #[inline(always)]
    fn floats(&mut self, is_f32: bool) -> I::Floats {
        if is_f32 { self.isa.load(&self.next()) } else { self.isa.load_f16(&self.next()) }
    }

    /// The scale and the offset in one header, for scales that have a [`Scales::grouping`].
    #[inline(always)]
    fn group(&mut self, kind: Scales, row_scale: I::Floats) -> (I::Floats, I::Floats) {
        let is_f32 = matches!(kind, Scales::Single { .. });
        let scale = self.floats(is_f32) * row_scale;
        if kind.has_zero_points() {
            // Only signed bytes can be loaded. These stand for 127 minus the zero point.
            let flipped = self.next::<[i8; LANES]>().map(|zero| zero ^ 127);
            (scale, scale * (self.isa.load_i8(&flipped) - self.isa.splat(127.0)))
        } else if kind.stores_offsets() {
            (scale, self.floats(is_f32) * row_scale)
        } else {
            (scale, self.isa.splat(0.0))
        }
    }

    #[inline(always)]
    fn powers_of_two(&mut self) -> I::Floats {
        let (bytes, mut halves) = (self.next::<[u8; LANES]>(), [bf16::ZERO; LANES]);
        for (half, exponent) in halves.iter_mut().zip(bytes.map(i16::from)) {
            // The second term is the larger only for the two lowest, which are subnormal.
            *half = bf16::from_bits(((exponent - 1) << 7).max((exponent + 1) << 5) as u16);
        }
        self.isa.load_bf16(&halves)
    }

    #[inline(always)]
    fn minifloats(&mut self) -> I::Floats {
        let (bytes, mut halves) = (self.next::<[u8; LANES]>(), [f16::ZERO; LANES]);
        for (half, byte) in halves.iter_mut().zip(bytes) {
            *half = f16::from_bits(u16::from(byte) << 7);
        }
        self.isa.load_f16(&halves)
    }

    #[inline(always)]
    fn codes<const BITS: u32>(&mut self) -> [I::Bytes; QUADS] {
        let vectors = self.bytes(64 * BITS as usize).as_chunks().0;
        // Prefetch one cache line more than the codes take, for the scales that follow them.
        for line in 0..=BITS as usize {
            self.isa.prefetch(self.rest.as_ptr().wrapping_add(PREFETCH_BYTES + 64 * line));
        }
        let mut codes = [self.isa.load_bytes(&[0; 64]); QUADS];
        self.add_plane::<BITS, 8>(vectors, &mut codes);
        self.add_plane::<BITS, 4>(vectors, &mut codes);
        self.add_plane::<BITS, 2>(vectors, &mut codes);
        self.add_plane::<BITS, 1>(vectors, &mut codes);
        codes
    }

    #[inline(always)]
    fn add_plane<const BITS: u32, const WIDTH: u32>(
        &self,
        vectors: &[[u8; 64]],
        codes: &mut [I::Bytes; QUADS],
    ) {
        let Some(below) = plane(BITS, WIDTH) else { return };
        for_each_quad!(|quad| {
            let (vector, from) = (below + quad as u32 % WIDTH, quad as u32 / WIDTH * WIDTH);
            let field = self.isa.load_bytes(&vectors[vector as usize]).field(WIDTH, from, below);
            codes[quad] = codes[quad] | field;
        });
    }
}
