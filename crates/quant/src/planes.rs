//! Blocks split losslessly into aligned arrays, for a back end to interleave as it likes.

use half::f16;

use crate::{Codes, Scales};

/// One quantised row, one array for each field.
///
/// A weight in block `b` and group `g` is
/// `(scales[b] * group_scales[g]) * value(code) + offsets[b] * group_offsets[g]`.
/// Fields that a format lacks stay empty: a missing offset is 0 and a missing group factor is 1.
#[derive(Clone, Debug, Default)]
pub struct Planes {
    /// One unsigned code a weight, in column order.
    pub codes: Vec<u8>,
    /// Where the codes come from a [`crate::Grid`], the entries that they come from.
    pub indices: Vec<u16>,
    /// The exact scales, as many as the format's [`Scales`] say.
    pub scales: Vec<f32>,
    /// One offset a block.
    pub offsets: Vec<f32>,
    /// For each group, the integer that multiplies its block's scale.
    pub group_scales: Vec<i8>,
    /// For each group, the integer that multiplies its block's offset.
    pub group_offsets: Vec<u8>,
    /// In place of `group_scales`: each is the f16 whose bits are `minifloat << 7`. They are below
    /// 128, so that f16 lies from 0 to 1.875. It may be subnormal.
    pub minifloats: Vec<u8>,
    /// With [`Scales::Grouped`], each group's scale and offset as they are stored.
    pub halves: Vec<[f16; 2]>,
    /// What turns those into `scales` and `offsets`.
    pub row_scale: f32,
    /// Each group's zero point. Its offset is minus that times its scale.
    pub zero_points: Vec<u8>,
}

impl Planes {
    pub(crate) fn clear(&mut self) {
        self.codes.clear();
        self.indices.clear();
        self.scales.clear();
        self.offsets.clear();
        self.group_scales.clear();
        self.group_offsets.clear();
        self.minifloats.clear();
        self.halves.clear();
        self.zero_points.clear();
    }

    /// The value of one of [`Planes::minifloats`], or of a code of FP8: an E4M3 float over 256.
    pub fn minifloat(bits: u8) -> f32 {
        Self::minifloat_as_half(bits).to_f32()
    }

    /// The same as an f16. Extending the sign puts it in place, and in one bit too many.
    #[inline(always)]
    pub fn minifloat_as_half(bits: u8) -> f16 {
        f16::from_bits((i16::from(bits as i8) << 7) as u16 & 0xbfff)
    }

    fn group_count(&self) -> usize {
        self.group_scales.len().max(self.minifloats.len()).max(self.scales.len())
    }

    /// The whole scale and offset of each group, in column order.
    pub fn groups(&self) -> impl Iterator<Item = (f32, f32)> {
        let count = self.group_count();
        let per_block = count / self.scales.len().max(1);
        (0..count).map(move |group| {
            let block = if per_block == 1 { group } else { group / per_block };
            let scale_factor = match self.minifloats.get(group) {
                Some(&bits) => Self::minifloat(bits),
                None => self.group_scales.get(group).map_or(1.0, |&s| f32::from(s)),
            };
            let offset_factor = self.group_offsets.get(group).map_or(1.0, |&m| f32::from(m));
            let offset = self.offsets.get(block).map_or(0.0, |offset| offset * offset_factor);
            (self.scales[block] * scale_factor, offset)
        })
    }

    /// The reference decoder of every quantised format.
    pub(crate) fn decode(&self, kind: Codes, scales: Scales, out: &mut [f32]) {
        let group = self.codes.len() / self.group_count();
        let runs = self.codes.chunks(group).zip(out.chunks_mut(group));
        for ((scale, offset), (codes, out)) in self.groups().zip(runs) {
            // Each loop is free of branches, so that it vectorises.
            let pairs = out.iter_mut().zip(codes);
            match kind {
                Codes::Integer { zero, .. } => pairs.for_each(|(out, code)| {
                    *out = scale * f32::from(i16::from(*code) - i16::from(zero))
                }),
                Codes::Table(_) | Codes::Signs | Codes::Grid(_) => {
                    pairs.for_each(|(out, &code)| *out = scale * f32::from(kind.value(code)))
                }
            }
            if scales.has_offset() {
                out.iter_mut().for_each(|out| *out += offset);
            }
        }
    }
}
