//! From a quantised panel to tiles in registers.

use bytemuck::Pod;
use half::{bf16, f16};
use quantmill_quant::panels::{QuantLayout, ScaleType, plane};
use quantmill_quant::{Codes, Scales};

use crate::isa::{Bytes, Isa, LANES, QUADS, WeightTile, for_each_quad};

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
    ($($kind:ident: $codes:pat, $groups:literal $(if $guard:expr)? => $stored:literal as $bits:literal,)*) => {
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
                $(TileKind::$kind => isa.enter(
                    #[inline(always)]
                    move || walk::<I, $stored, $bits, $groups>(isa, quant, panel, sink),
                ),)*
            }
        }
    };
}

// Name: codes, groups in a tile => bits stored as bits unpacked.
kinds! {
    Two: Codes::Integer { bits: 2, .. }, 1 => 2 as 2,
    TwoHalved: Codes::Integer { bits: 2, .. }, 2 => 2 as 2,
    Three: Codes::Integer { bits: 3, .. }, 1 => 3 as 3,
    ThreeHalved: Codes::Integer { bits: 3, .. }, 2 => 3 as 3,
    Four: Codes::Integer { bits: 4, .. }, 1 => 4 as 4,
    Five: Codes::Integer { bits: 5, .. }, 1 => 5 as 5,
    SixHalved: Codes::Integer { bits: 6, .. }, 2 => 6 as 6,
    Eight: Codes::Integer { bits: 8, .. }, 1 => 8 as 8,
    SmallTable: Codes::Table(values), 1 if fit_five_bits(values) => 4 as 5,
    Table: Codes::Table(_), 1 => 4 as 8,
    TableHalved: Codes::Table(_), 2 => 4 as 8,
}

/// Whether a table's values are as small as MXFP4's. Without a dot product instruction, 5-bit codes
/// take half as many multiplications as 8-bit ones.
fn fit_five_bits(values: &[i8; 16]) -> bool {
    values.iter().all(|value| (-16..16).contains(value))
}

#[inline(always)]
fn walk<I: Isa, const STORED: u32, const BITS: u32, const GROUPS: usize>(
    isa: I,
    quant: QuantLayout,
    panel: &[u8],
    mut sink: impl TileSink<I>,
) {
    let (zero, table) = match quant.codes {
        Codes::Integer { zero, .. } => (zero, [0; 16]),
        Codes::Table(values) => {
            let zero: u8 = 1 << (BITS - 1);
            (zero, values.map(|value| zero.wrapping_add_signed(value)))
        }
    };
    let (nested, has_offset) = (quant.is_nested(), quant.scales.has_offset());
    let is_f32 = matches!(quant.scale_type(), ScaleType::F32);
    // The constants keep these branches out of the other kinds' loops, where they cost registers.
    let exponents = (STORED, BITS) == (4, 5) && matches!(quant.scale_type(), ScaleType::Exponent);
    let minifloats = STORED != BITS && GROUPS == 2 && quant.scales == Scales::Minifloat;
    let mut reader = Reader { isa, rest: panel };
    for _ in 0..quant.superblocks {
        let scale = if exponents { reader.powers_of_two() } else { reader.floats(is_f32) };
        let offset = if has_offset { reader.floats(false) } else { isa.splat(0.0) };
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

    #[inline(always)]
    fn next<T: Pod>(&mut self) -> T {
        bytemuck::pod_read_unaligned(self.bytes(size_of::<T>()))
    }

    #[inline(always)]
    fn floats(&mut self, is_f32: bool) -> I::Floats {
        if is_f32 { self.isa.load(&self.next()) } else { self.isa.load_f16(&self.next()) }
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
