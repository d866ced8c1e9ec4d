//! How a matmul's input is packed as operand B. kernels/panel.cuh has the layout.

use quantmill_quant::Format;

use super::gemm::Gemm;
use crate::driver::Address;
use crate::hardware::Hardware;
use crate::layout::K_BLOCK_COLUMNS;

/// The sizes of panels for the wide kernels. With a choice, a GEMM's blocks can fill whole waves.
/// The last leaves registers only for f16 and Q8_0 weights, without adapters.
pub const WIDE_TOKENS: [usize; 4] = [128, 144, 160, 176];

/// What activations are rounded to, and which of them share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PanelFormat {
    F16,
    Fp8ByRow,
    /// With a scale for every 128 columns, as the weights have.
    Fp8ByGroup,
}

impl PanelFormat {
    /// FP8 if the card has it and every weight was made for it.
    fn of_wide(hardware: Hardware, gemms: &[Gemm]) -> Self {
        let all_are = |format| {
            let mut weights = gemms.iter().flat_map(|gemm| &gemm.weights);
            hardware.has_fp8() && weights.all(|it| it.format == format && it.takes_fp8_input)
        };
        match (all_are(Format::F8_E4M3), all_are(Format::F8_B128)) {
            (true, _) => Self::Fp8ByRow,
            (_, true) => Self::Fp8ByGroup,
            _ => Self::F16,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::F16 => "F16",
            Self::Fp8ByRow => "FP8_BY_ROW",
            Self::Fp8ByGroup => "FP8_BY_GROUP",
        }
    }

    /// The stages of a K block.
    pub fn k_block_stages(self) -> usize {
        K_BLOCK_COLUMNS / if self == Self::F16 { 64 } else { 128 }
    }

    pub fn stage_bytes(self, tokens: usize) -> usize {
        128 * tokens + if self == Self::Fp8ByGroup { 1024 } else { 0 }
    }
}

/// How input rows are grouped into panels. A panel is one block's operand B.
#[derive(Clone, Copy)]
pub struct Panels {
    pub count: usize,
    /// Rows in each: a power of two from 8 to 128, or one of [`WIDE_TOKENS`].
    pub tokens: usize,
    pub format: PanelFormat,
    /// The table of `ExpertPanel`s, or null.
    pub experts: Address,
}

impl Panels {
    /// The panel size that suits about this many rows per weight matrix.
    pub fn tokens_for(rows: usize) -> usize {
        rows.next_power_of_two().clamp(8, 128)
    }

    pub fn dense(rows: usize) -> Self {
        let tokens = Self::tokens_for(rows);
        Self { count: rows.div_ceil(tokens), tokens, format: PanelFormat::F16, experts: 0 }
    }

    /// The ways to pack the input of these dense GEMMs.
    pub fn choices(hardware: Hardware, gemms: &[Gemm], rows: usize) -> Vec<Self> {
        let usual = Self::dense(rows);
        // Deterministic mode has no registers for wider ones.
        if !hardware.wgmma || hardware.deterministic || !usual.are_wide() {
            return vec![usual];
        }
        let format = PanelFormat::of_wide(hardware, gemms);
        // Nor are there any beside a second set of sums.
        let is_fixed = usual.count == 1 || format == PanelFormat::Fp8ByGroup;
        let is_lean = |gemm: &Gemm| {
            let is_q8_0 = gemm.weights.iter().all(|it| it.format == Format::Q8_0);
            (gemm.has_f16_weights() || is_q8_0) && !gemm.is_adapted()
        };
        let fitting = WIDE_TOKENS.len() - usize::from(!gemms.iter().all(is_lean));
        let sizes = &WIDE_TOKENS[..if is_fixed { 1 } else { fitting }];
        let of_size = |&tokens| Self { count: rows.div_ceil(tokens), tokens, format, ..usual };
        sizes.iter().map(of_size).collect()
    }

    /// Whether they have one of the sizes in [`WIDE_TOKENS`].
    pub fn are_wide(self) -> bool {
        self.tokens >= WIDE_TOKENS[0]
    }

    pub fn rows(self) -> usize {
        self.count * self.tokens
    }

    /// The size of all of them, for rows that have this many columns.
    pub fn bytes(self, columns: usize) -> usize {
        self.count * self.stages(columns) * self.format.stage_bytes(self.tokens)
    }

    /// The stages of one panel of rows that have this many columns.
    pub fn stages(self, columns: usize) -> usize {
        columns.div_ceil(K_BLOCK_COLUMNS) * self.format.k_block_stages()
    }
}
