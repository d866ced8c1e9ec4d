//! Valid weights with random content, for conformance cases and timing.

use half::{bf16, f16};

use crate::formats::bits::put_half;
use crate::formats::iq1;
use crate::{Encoding, Float, Format, Packed, Result, Scales, Shape, Shift};

impl Packed<'static> {
    /// A seeded weight whose codes and group factors take every value, with scales of both signs
    /// sized so that a product with unit activations is near 1.
    pub fn random(format: Format, shape: Shape, seed: u64) -> Result<Self> {
        let name = format!("random {format}");
        let layout = format.layout();
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut bytes = vec![0; format.bytes_of(&name, shape)?];
        rng.fill(&mut bytes);

        let magnitude = (shape.columns as f32).sqrt().recip();
        let mut draw = |unit: f32| (0.5 + rng.f32()) * if rng.bool() { unit } else { -unit };
        if format == Format::Q8_2F {
            let code_rms = 74.0;
            for matrix in bytes.chunks_mut(format.bytes_of(&name, Shape { stack: 1, ..shape })?) {
                let fields = matrix[shape.rows * shape.columns..].as_chunks_mut().0;
                for (at, field) in fields.iter_mut().enumerate() {
                    let unit = if at < shape.rows { 1.0 / code_rms } else { magnitude };
                    *field = f16::from_f32(draw(unit)).to_le_bytes();
                }
            }
        } else if let Format::Q4TP | Format::Q2TP = format {
            let code_rms = if format == Format::Q4TP { 4.6 } else { 1.1 };
            let codes = shape.rows * shape.columns / layout.block_weights * layout.block_bytes;
            for matrix in bytes.chunks_mut(format.bytes_of(&name, Shape { stack: 1, ..shape })?) {
                for ladder in matrix[codes..].chunks_mut(4).take(shape.rows) {
                    put_half(ladder, 0, draw(magnitude / code_rms / 2.0).abs().log2());
                    put_half(ladder, 2, draw(1.0 / 16.0).abs());
                }
            }
        } else if format == Format::NVFP4 {
            let unscaled_rms = 292.0;
            let scales = (0..shape.stack).map(|_| draw(magnitude / unscaled_rms)).collect();
            return Self::new(name, format, shape, bytes)?.scaled(scales);
        } else if let Encoding::Fp8 { block } = layout.encoding {
            // The highest codes are NaN, which files may not have.
            bytes.iter_mut().filter(|code| **code & 0x7f == 0x7f).for_each(|code| *code -= 1);
            let mut scale = || draw(magnitude / 100.0);
            if block.is_none() {
                let scales = (0..shape.stack * shape.rows).map(|_| scale()).collect();
                return Self::new(name, format, shape, bytes)?.scaled(scales);
            }
            let rows = bytes.chunks_mut(format.bytes_of(&name, Shape::matrix(1, shape.columns))?);
            for block in rows.flat_map(|row| row.chunks_mut(layout.block_bytes)) {
                block[..4].copy_from_slice(&scale().to_le_bytes());
            }
        } else if let Encoding::Quantised(codes, Scales::Grouped { shift, .. }) = layout.encoding {
            let levels = (1_u32 << codes.bits()) as f32;
            for group in bytes.chunks_mut(layout.group_bytes()) {
                let (scale, zero) = (draw(64.0), levels / 2.0 + draw(levels / 8.0));
                put_half(group, 0, scale);
                match shift {
                    Shift::None => {}
                    Shift::Offset => put_half(group, 2, -zero * scale),
                    Shift::Zero => group[2] = zero.round() as u8,
                }
            }
            let unit = magnitude / (64.0 * levels / 3.0);
            let scales = (0..shape.stack * shape.rows).map(|_| draw(unit)).collect();
            return Self::new(name, format, shape, bytes)?.scaled(scales);
        } else {
            let unit = magnitude / unscaled_rms(format, &bytes)?;
            for block in bytes.chunks_mut(layout.group_bytes()) {
                write_scale(format, block, draw(unit), draw(magnitude / 4.0));
            }
        }
        Self::new(name, format, shape, bytes)
    }
}

/// The RMS of the first blocks' weights if their scale were 1.
fn unscaled_rms(format: Format, bytes: &[u8]) -> Result<f32> {
    let layout = format.layout();
    let mut sample = bytes[..bytes.len().min(8 * layout.block_bytes)].to_vec();
    for block in sample.chunks_mut(layout.group_bytes()) {
        write_scale(format, block, 1.0, 0.0);
    }
    let shape = Shape::matrix(1, sample.len() / layout.block_bytes * layout.block_weights);
    let values = Packed::new("sample", format, shape, sample)?.decode();
    Ok((values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt())
}

fn write_scale(format: Format, block: &mut [u8], scale: f32, offset: f32) {
    let layout = format.layout();
    if format == Format::IQ1_M {
        return iq1::put_scattered_scale(block, scale);
    }
    let field = &mut block[layout.scale_at..];
    let mut put = |at: usize, bytes: &[u8]| field[at..][..bytes.len()].copy_from_slice(bytes);
    let half = |value: f32| f16::from_f32(value).to_le_bytes();
    match layout.encoding {
        Encoding::Quantised(codes, Scales::Single { shift: Shift::Offset, .. }) => {
            // The levels lie about 0, as those of real weights do.
            let middle = f32::from(1_u8 << (codes.bits() - 1));
            put(0, &scale.to_le_bytes());
            put(4, &(offset - middle * scale).to_le_bytes());
        }
        Encoding::Quantised(codes, Scales::Single { shift: Shift::Zero, .. }) => {
            // The first codes are random, and move the zero point by up to 2 from the middle.
            put(0, &scale.to_le_bytes());
            block[4] = (1 << (codes.bits() - 1)) - 2 + block[5] % 5;
        }
        Encoding::Float(Float::F32)
        | Encoding::Quantised(_, Scales::Single { .. })
        | Encoding::Fp8 { .. } => {
            put(0, &scale.to_le_bytes());
        }
        Encoding::Float(Float::BF16) => put(0, &bf16::from_f32(scale).to_le_bytes()),
        Encoding::Quantised(_, Scales::PowerOfTwo) => {
            put(0, &[(scale.abs().log2().round() + 128.0) as u8]);
        }
        Encoding::Quantised(_, Scales::Half { offset: true }) => {
            put(0, &half(scale));
            put(2, &half(offset));
        }
        Encoding::Quantised(_, Scales::Nested { offset: true, .. }) => {
            put(0, &half(scale));
            put(2, &half(offset / 16.0));
        }
        Encoding::Float(Float::F16) | Encoding::Quantised(..) => put(0, &half(scale)),
    }
}
