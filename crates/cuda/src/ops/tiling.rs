//! How a matmul is divided among blocks. kernels/matmul.cuh says what bands and spans are.

use super::epilogue::Epilogue;
use super::gemm::{Gemm, GemmWeight};
use super::panels::{PanelFormat, Panels, WIDE_TOKENS};
use crate::hardware::Hardware;
use crate::layout::{K_BLOCK_COLUMNS, K_BLOCK_TILES};

const MAX_SPLITS: usize = 16;
/// The same in deterministic mode, where a prefill pays for each split too.
const MAX_FIXED_SPLITS: usize = 4;
/// Under stream-K, blocks read different parts of the input at any moment, so it has to fit in L2.
const MAX_STREAMED_INPUT_BYTES: usize = 16 << 20;
/// A block of experts takes several bands if that is needed for a span of this many K blocks. With
/// fewer, it spends much of its time filling its pipeline.
const EXPERT_SPAN: usize = 16;
/// The most rows in a panel of the skinny kernel, and its deepest pipeline.
const MAX_SKINNY_TOKENS: usize = 32;
const MAX_SKINNY_DEPTH: usize = 6;
/// The most bands that a block of the wide kernel takes in turn, unless under stream-K.
const MAX_WIDE_BANDS: usize = 8;
/// A weight counts as slow if it takes this many times as long as another of its GEMM.
const SLOW: f64 = 1.25;

/// The panels with which dense GEMMs of one input are quickest.
pub fn quickest_panels(hardware: Hardware, gemms: &[Gemm], rows: usize) -> Panels {
    let cycles = |&it: &Panels| -> usize {
        gemms.iter().map(|gemm| Tiling::choose(hardware, gemm, it).cycles(hardware, gemm, it)).sum()
    };
    let choices = Panels::choices(hardware, gemms, rows);
    choices.into_iter().min_by_key(cycles).unwrap_or(Panels::dense(rows))
}

/// Which of the kernels `matmul_*.cu` a tiling is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MainLoop {
    Mma,
    Skinny,
    Wgmma,
}

/// The shape of a block, and its share of the work.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub tokens: usize,
    pub format: PanelFormat,
    pub warps: usize,
    /// Strips of weights for each warp.
    pub strips: usize,
    /// The pipeline's depth in chunks of weights, or 0 if they bypass shared memory; `stages` is that of operand B.
    pub depth: usize,
    pub stages: usize,
    /// The K blocks that a block takes, and those that a band counts for.
    pub span: usize,
    pub band_length: usize,
    /// Whether weights in a slower format than the others have spans of half that.
    pub is_balanced: bool,
    /// The most blocks that share a band.
    pub splits: usize,
    /// The K blocks after which a block sets its sums aside, as if another block took over.
    pub serial_span: usize,
    pub main_loop: MainLoop,
    /// Whether two blocks share their weights.
    pub is_paired: bool,
}

impl Tiling {
    /// The quickest by [`Tiling::cycles`].
    pub fn choose(hardware: Hardware, gemm: &Gemm, panels: Panels) -> Self {
        let hardware = gemm.beside_grids(hardware);
        let quickest = |choices: &mut dyn Iterator<Item = Self>, panels: Panels| {
            // A gate needs both of its strips in one warp, unless epilogue.cu applies it.
            let is_gate = matches!(gemm.epilogue, Epilogue::Gate);
            let usable = choices.filter(|it| it.strips == 2 || it.splits > 1 || !is_gate);
            // Two blocks of experts on an SM hide each other's start and end.
            let is_alone =
                |it: &Self| panels.experts != 0 && it.resident_blocks(hardware, gemm) == 1;
            usable.min_by_key(|it| {
                (hardware.wgmma && is_alone(it), it.cycles(hardware, gemm, panels))
            })
        };
        let shapes_for =
            |panels| [2, 1].map(|strips| Self::whole_bands(hardware, gemm, panels, strips));
        let split_up_to = |most: usize, shapes: [Self; 2]| {
            (1..=most).flat_map(move |splits| shapes.map(|it| it.split_k(splits)))
        };
        let shapes = shapes_for(panels);
        let best = if panels.experts != 0 {
            quickest(&mut shapes.into_iter(), panels)
                .map(|it| it.lengthened(hardware, gemm, panels))
        } else if hardware.deterministic {
            // Every step splits K as suits a decode, whether in parallel or in series.
            let decode = Panels::dense(MAX_SKINNY_TOKENS);
            let splits = quickest(&mut split_up_to(MAX_FIXED_SPLITS, shapes_for(decode)), decode);
            let splits = splits.map_or(1, |it| it.splits);
            let both = |it: Self| [it.split_k(splits), it.serial_split_k(splits)];
            quickest(&mut shapes.into_iter().flat_map(both), panels)
        } else if let Some(one_wave) = shapes[0].in_one_wave(hardware, gemm) {
            Some(one_wave)
        } else {
            let streamed = shapes.iter().filter_map(|it| it.stream_k(hardware, gemm, panels));
            let streamed = streamed.filter(|it| it.splits <= MAX_SPLITS.min(it.band_length));
            let counts = (2..=MAX_WIDE_BANDS).filter(|_| shapes[0].is_wide());
            let longer = counts.map(|bands| Self { span: bands * shapes[0].span, ..shapes[0] });
            let split = split_up_to(MAX_SPLITS, shapes);
            let balanced = split_up_to(MAX_SPLITS / 2, shapes).filter_map(|it| it.balanced(gemm));
            quickest(&mut split.chain(balanced).chain(streamed).chain(longer), panels)
        };
        best.unwrap_or(shapes[0])
    }

    /// One band for each block, with `strips` per warp, and the deepest pipeline that fits.
    fn whole_bands(hardware: Hardware, gemm: &Gemm, panels: Panels, strips: usize) -> Self {
        let (tokens, span) = (panels.tokens, gemm.columns().div_ceil(K_BLOCK_COLUMNS));
        let least = Self {
            tokens,
            format: panels.format,
            warps: 8,
            strips,
            depth: 0,
            stages: 4,
            span,
            band_length: span,
            is_balanced: false,
            splits: 1,
            serial_span: usize::MAX,
            main_loop: MainLoop::Mma,
            is_paired: false,
        };
        // On Hopper, `wgmma` is faster for a dense weight, whose blocks are long.
        if tokens <= MAX_SKINNY_TOKENS && (panels.experts != 0 || !hardware.wgmma) {
            let rooms = [hardware.shared_bytes_for(2), hardware.shared_bytes];
            let roomy = rooms.into_iter().find_map(|room| least.skinny(gemm, room));
            // A small card may have room for the weights of only some warps.
            let of_warps = |warps| Self { warps, ..least }.skinny(gemm, hardware.shared_bytes);
            if let Some(skinny) = roomy.or_else(|| (4..least.warps).rev().find_map(of_warps)) {
                return skinny;
            }
        }
        if !hardware.wgmma {
            return least;
        }
        let least = Self { main_loop: MainLoop::Wgmma, ..least };
        let is_paired = least.is_wide() && panels.experts == 0 && panels.count.is_multiple_of(2);
        let pipeline = |depth, stages| Self { depth, stages, is_paired, ..least };
        // Operand B gets at least 32 KiB.
        let stages = (256 / tokens).clamp(4, 16);
        let deepest = if least.is_wide() { 4 } else { 8 / strips };
        let mut pipelines = (2..=deepest).rev().map(|depth| pipeline(depth, stages));
        let fitting = pipelines.find(|it| it.shared_bytes(gemm) <= hardware.shared_bytes);
        fitting.unwrap_or(pipeline(2, 3))
    }

    /// Whether it is for `wgmma`, and bound by that.
    pub fn is_wide(self) -> bool {
        self.main_loop == MainLoop::Wgmma && self.tokens >= WIDE_TOKENS[0]
    }

    /// Whether it is for `wgmma`, and bound by its weights.
    fn is_narrow(self) -> bool {
        self.main_loop == MainLoop::Wgmma && !self.is_wide()
    }

    /// The same blocks on the skinny kernel, with the deepest pipeline that fits in `room`.
    fn skinny(self, gemm: &Gemm, room: usize) -> Option<Self> {
        let main_loop = MainLoop::Skinny;
        let of_depth = |depth| Self { depth, stages: depth * K_BLOCK_TILES, main_loop, ..self };
        (2..=MAX_SKINNY_DEPTH).rev().map(of_depth).find(|it| it.shared_bytes(gemm) <= room)
    }

    /// The skinny kernel with whole bands, if some number of warps makes those just fill the SMs.
    fn in_one_wave(self, hardware: Hardware, gemm: &Gemm) -> Option<Self> {
        let sms = hardware.multiprocessors;
        let fills = |it: &Self| (sms * 15 / 16..=sms).contains(&it.blocks(gemm).iter().sum());
        let shapes = (6..=8).map(|warps| Self { warps, ..self });
        let mut shapes = shapes.filter(|_| self.main_loop == MainLoop::Skinny);
        shapes.find(fills)?.skinny(gemm, hardware.shared_bytes)
    }

    /// The parts of [`Tiling::split_k`], which one block takes in turn.
    fn serial_split_k(self, splits: usize) -> Self {
        Self { serial_span: self.split_k(splits).span, ..self }
    }

    /// Each band in up to `splits` parts.
    fn split_k(self, splits: usize) -> Self {
        let span = self.band_length.div_ceil(splits);
        let splits = self.band_length.div_ceil(span);
        Self { span, band_length: span * splits, splits, ..self }
    }

    /// The same with twice as many parts for slow weights, such as the Q6_K values of a Q4_K_M file.
    fn balanced(self, gemm: &Gemm) -> Option<Self> {
        let is_even = self.span.is_multiple_of(2)
            && self.band_length == gemm.columns().div_ceil(K_BLOCK_COLUMNS);
        let has_slow = gemm.weights.iter().any(|it| self.slowness(gemm, it) > SLOW);
        (is_even && has_slow).then_some(Self { is_balanced: true, splits: 2 * self.splits, ..self })
    }

    /// The time that a K block of this weight takes, beside one of the GEMM's quickest. With few rows,
    /// both loading and dequantising go by its size.
    fn slowness(self, gemm: &Gemm, weight: &GemmWeight) -> f64 {
        let size = |weight: &GemmWeight| f64::from(weight.matrix.strip_bytes);
        let least = gemm.weights.iter().map(size).fold(size(weight), f64::min);
        if self.is_narrow() { size(weight) / least } else { 1.0 }
    }

    /// The K blocks that a block of this weight takes.
    pub fn span_of(self, gemm: &Gemm, weight: &GemmWeight) -> usize {
        self.span >> usize::from(self.is_balanced && self.slowness(gemm, weight) > SLOW)
    }

    /// Equal spans for one block on each SM, if there are that many SMs.
    fn stream_k(self, hardware: Hardware, gemm: &Gemm, panels: Panels) -> Option<Self> {
        let blocks = hardware.multiprocessors / panels.count;
        let bands = gemm.weights.iter().map(|weight| self.bands(weight, self.strips));
        let length = bands.clone().sum::<usize>() * self.band_length;
        let spans = length.checked_div(blocks)?.max(1)..=length;
        let span = spans.into_iter().find(|&span| Self { span, ..self }.total(gemm) <= blocks)?;
        let sharers = |band: usize| {
            ((band + 1) * self.band_length).div_ceil(span) - band * self.band_length / span
        };
        let splits = (0..bands.max()?).map(sharers).max()?;
        let is_cached = 2 * panels.rows() * gemm.columns() <= MAX_STREAMED_INPUT_BYTES;
        (splits == 1 || is_cached).then_some(Self { span, splits, ..self })
    }

    /// Several short bands for each block, as far as that leaves a few blocks for each SM.
    fn lengthened(self, hardware: Hardware, gemm: &Gemm, panels: Panels) -> Self {
        let waves = self.total(gemm) * panels.count / hardware.multiprocessors;
        Self { span: self.span * (EXPERT_SPAN / self.span).min(waves / 4).max(1), ..self }
    }

    /// Whether a span can have parts of more than one band.
    pub fn has_many_bands(self) -> bool {
        !self.band_length.is_multiple_of(self.span)
    }

    /// How often a block sets its sums aside.
    pub fn serial_splits(self) -> usize {
        self.band_length.div_ceil(self.serial_span) - 1
    }

    /// How many blocks are to fit on an SM, which limits their registers.
    pub fn resident_blocks(self, hardware: Hardware, gemm: &Gemm) -> usize {
        let is_small = self.shared_bytes(gemm) <= hardware.shared_bytes_for(2);
        1 + usize::from(self.main_loop == MainLoop::Skinny && is_small && self.warps == 8)
    }

    /// Mirrors the layout in kernels/matmul.cuh.
    pub fn shared_bytes(self, gemm: &Gemm) -> usize {
        let rings = self.warps * self.depth * self.strips * gemm.buffer_bytes();
        self.stages * (self.format.stage_bytes(self.tokens) + 16) + 4 * self.tokens + rings
    }

    /// The bands of a weight, of which a warp takes `strips`.
    fn bands(self, weight: &GemmWeight, strips: usize) -> usize {
        weight.matrix.strips().div_ceil(self.warps * strips)
    }

    fn blocks_of(self, gemm: &Gemm, weight: &GemmWeight, strips: usize) -> usize {
        (self.bands(weight, strips) * self.band_length).div_ceil(self.span_of(gemm, weight))
    }

    /// The number of blocks for each leading weight.
    pub fn blocks(self, gemm: &Gemm) -> Vec<usize> {
        let weights = gemm.leading_weights();
        let strips = self.strips * weights.len() / gemm.weights.len();
        weights.iter().map(|weight| self.blocks_of(gemm, weight, strips)).collect()
    }

    /// The blocks for one panel, if each weight has its own.
    fn total(self, gemm: &Gemm) -> usize {
        gemm.weights.iter().map(|weight| self.blocks_of(gemm, weight, self.strips)).sum()
    }

    /// A rough cost model, from the rates of an H100's SM. It is only used to rank tilings.
    fn cycles(self, hardware: Hardware, gemm: &Gemm, panels: Panels) -> usize {
        const DEQUANTISING: usize = 220;
        const TILE_LATENCY: usize = 400;
        const WGMMA_TILE_LATENCY: usize = 250;
        const BLOCK_START: usize = 4000;
        const BAND_START: usize = 1500;
        const REDUCTION_START: usize = 4000;
        const MEMORY_BYTES_A_CYCLE: usize = 13;

        let latency =
            if self.main_loop == MainLoop::Wgmma { WGMMA_TILE_LATENCY } else { TILE_LATENCY };
        let tile = self.strips * DEQUANTISING.max(4 * self.tokens) + latency;
        let store = 16 * self.strips * self.tokens;
        let later_bands = usize::from(self.has_many_bands()) * self.span.div_ceil(self.band_length)
            - usize::from(self.has_many_bands() && self.splits == 1);
        let k_blocks = |it| self.span_of(gemm, it) as f64 * self.slowness(gemm, it);
        let longest = gemm.weights.iter().map(k_blocks).fold(0.0, f64::max);
        let block = BLOCK_START
            + (longest * (self.format.k_block_stages() * tile) as f64) as usize
            + store
            + (later_bands + self.serial_splits()) * (BAND_START + store);
        let traffic = |bytes: usize| bytes / (MEMORY_BYTES_A_CYCLE * hardware.multiprocessors);
        let multiply = (self.total(gemm) * panels.count).div_ceil(hardware.multiprocessors) * block;
        let reduction = REDUCTION_START + traffic(6 * self.splits * panels.rows() * gemm.rows());
        multiply.max(BLOCK_START + traffic(gemm.weight_bytes()))
            + if self.splits > 1 { reduction } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use quantmill_quant::{Format, Shape};

    use super::*;
    use crate::layout::{Codec, Matrix};
    use crate::ops::gemm::Input;

    fn hopper() -> Hardware {
        Hardware::new(90, 132, 227 << 10)
    }

    fn gemm_of(format: Format, shape: Shape) -> Gemm {
        let weights = vec![GemmWeight::plain(format, Matrix::new(Codec::of(format), shape), 0)];
        Gemm { input: Input::plain(0, shape.columns), weights, epilogue: Epilogue::Separate }
    }

    fn on_hopper(format: Format, shape: Shape, panels: Panels) -> Tiling {
        Tiling::choose(hopper(), &gemm_of(format, shape), panels)
    }

    /// The shapes are those of the cases, which are the only test of such spans on a card.
    #[test]
    fn conformance_cases_reach_every_kind_of_span() {
        let streamed = on_hopper(Format::Q4_0, Shape::matrix(34_000, 1056), Panels::dense(9));
        assert!(streamed.has_many_bands() && streamed.splits > 1, "{streamed:?}");
        let panels = Panels { count: 73, experts: 1, ..Panels::dense(8) };
        let experts = on_hopper(Format::Q8_0, Shape::matrix(4000, 32), panels);
        assert!(experts.span > experts.band_length, "{experts:?}");
        let mut mixed = gemm_of(Format::Q4_K, Shape::matrix(2560, 4096));
        mixed.weights.extend(gemm_of(Format::Q6_K, Shape::matrix(500, 4096)).weights);
        let balanced = Tiling::choose(hopper(), &mixed, Panels::dense(32));
        assert!(balanced.is_balanced, "{balanced:?}");
        let gemm = gemm_of(Format::Q8_0, Shape::matrix(13_500, 32));
        let panels = quickest_panels(hopper(), std::slice::from_ref(&gemm), 640);
        let wide = Tiling::choose(hopper(), &gemm, panels);
        assert!(wide.tokens > 128 && wide.is_paired && wide.has_many_bands(), "{wide:?}");
        for format in [Format::BF16, Format::Q8_0] {
            let gemm = gemm_of(format, Shape::matrix(16_700, 96));
            let panels = quickest_panels(hopper(), std::slice::from_ref(&gemm), 1024);
            let it = Tiling::choose(hopper(), &gemm, panels);
            assert!(it.tokens == 176 && it.is_paired && it.has_many_bands(), "{it:?}");
        }
    }
}
