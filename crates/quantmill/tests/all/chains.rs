//! The public chain against arithmetic written out here.

use quantmill::{Chain, Convolution, ErrorKind, Precision, Tensor};

use crate::kernels::floats;
use crate::{DEVICES, assert_close, open};

/// `[height][width][channels]`
#[derive(Clone)]
struct Image([usize; 3], Vec<f32>);

impl Image {
    fn from_fn(
        size @ [height, width, channels]: [usize; 3],
        value: impl Fn([usize; 3]) -> f32,
    ) -> Self {
        let place = |at| [at / channels / width, at / channels % width, at % channels];
        Self(size, (0..height * width * channels).map(place).map(value).collect())
    }

    fn at(&self, [y, x, channel]: [usize; 3]) -> f32 {
        self.1[(y * self.0[1] + x) * self.0[2] + channel]
    }

    fn convolve(&self, filter: &Convolution) -> Self {
        let (Convolution { size, stride, padding, .. }, [height, width, inputs]) =
            (*filter, self.0);
        let side = |side| (side + padding[0] + padding[1] - size) / stride + 1;
        let source = |at: usize, tap: usize, side: usize| {
            let (at, last) =
                ((at * stride + tap) as isize - padding[0] as isize, side as isize - 1);
            let mirrored = at.abs().min(2 * last - at);
            (filter.reflect || mirrored == at).then_some(mirrored as usize)
        };
        Self::from_fn([side(height), side(width), filter.outputs], |[y, x, output]| {
            let weights = filter.weights.chunks(inputs * size * size).nth(output).unwrap();
            let terms = weights.iter().enumerate().filter_map(|(at, weight)| {
                let (y, x) = (source(y, at / size % size, height)?, source(x, at % size, width)?);
                Some(weight * self.at([y, x, at / size / size]))
            });
            terms.sum::<f32>() + filter.bias.map_or(0.0, |bias| bias[output])
        })
    }

    fn norm(&self, group: usize, scale: &[f32], bias: &[f32]) -> Self {
        Self::from_fn(self.0, |place @ [.., channel]| {
            let members =
                self.1.chunks(group).skip(channel / group).step_by(self.0[2] / group).flatten();
            let count = members.clone().count() as f32;
            let mean = members.clone().sum::<f32>() / count;
            let variance = members.map(|x| (x - mean).powi(2)).sum::<f32>() / count;
            scale[channel] * (self.at(place) - mean) / (variance + 1e-6).sqrt() + bias[channel]
        })
    }

    fn silu(&self) -> Self {
        Self::from_fn(self.0, |place| self.at(place) / (1.0 + (-self.at(place)).exp()))
    }

    fn upsample(&self) -> Self {
        let [height, width, channels] = self.0;
        Self::from_fn([2 * height, 2 * width, channels], |[y, x, c]| self.at([y / 2, x / 2, c]))
    }
}

#[test]
fn a_chain_means_its_ops_in_order_whatever_is_fused() -> quantmill::Result<()> {
    let (size, scale, bias) = ([5, 3, 6], floats(6, 1), floats(6, 2));
    let weights =
        [floats(4 * 6 * 9, 3), floats(4 * 4 * 9, 4), floats(4 * 6, 5), floats(2 * 4 * 25, 6)];
    let mut up = Convolution::new(&weights[0], 4, 3);
    up.bias = Some(&bias[..4]);
    let mut down = Convolution::new(&weights[1], 4, 3);
    (down.stride, down.padding, down.reflect) = (2, [0, 1], true);
    let (shortcut, wide) =
        (Convolution::new(&weights[2], 4, 1), Convolution::new(&weights[3], 2, 5));
    let build = |chain: Chain| {
        let chain = chain.save()?.group_norm(2, &scale, &bias, 1e-6)?.upsample()?.silu()?;
        let chain = chain.convolution(&up)?.convolution(&down)?.add_saved(Some(&shortcut))?;
        chain.silu()?.silu()?.upsample()?.convolution(&wide)?.upsample()
    };
    let expected = |values: &[f32]| {
        let x = Image(size, values.into());
        let branch = x.norm(3, &scale, &bias).upsample().silu().convolve(&up).convolve(&down);
        let base = x.convolve(&shortcut);
        let sum = Image::from_fn(base.0, |place| base.at(place) + branch.at(place));
        sum.silu().silu().upsample().convolve(&wide).upsample().1
    };
    let input = floats(2 * 90, 7);
    let expected: Vec<_> = input.chunks(90).flat_map(expected).collect();

    for (id, _) in DEVICES.iter() {
        let device = open(id);
        for (precision, tolerance) in [(Precision::Exact, 1e-4), (Precision::Fast, 5e-3)] {
            let chain = build(Chain::new(&device, size, precision)?)?;
            assert_eq!(chain.size()?, [20, 12, 2]);
            assert_close(chain.compile(3)?.run(2, &[&input])?[0], &expected, tolerance, id);

            let (x, y) =
                (Tensor::from_slice(&device, &input)?, Tensor::zeros(&device, expected.len())?);
            build(Chain::from_tensor(&x, size, precision)?)?.compile_into(&y, 2)?.run(2, &[])?;
            assert_close(&y.to_vec()?, &expected, tolerance, id);
        }
    }
    Ok(())
}

#[test]
fn misuse_of_a_chain_is_an_error_of_its_own_kind() {
    let device = open("cpu");
    let chain = || Chain::new(&device, [1, 4, 2], Precision::Fast).unwrap();
    let mut mirrored = Convolution::new(&[0.0; 18], 1, 3);
    mirrored.reflect = true;
    let cases = [
        (Chain::new(&device, [0, 4, 2], Precision::Fast).err(), ErrorKind::Shape),
        (chain().convolution(&Convolution::new(&[0.0; 17], 1, 3)).err(), ErrorKind::Shape),
        (chain().convolution(&Convolution::new(&[], 1, usize::MAX)).err(), ErrorKind::Shape),
        (chain().convolution(&mirrored).err(), ErrorKind::Shape),
        (chain().group_norm(0, &[1.0; 2], &[0.0; 2], 1e-6).err(), ErrorKind::Shape),
        (chain().group_norm(1, &[1.0; 3], &[0.0; 2], 1e-6).err(), ErrorKind::Shape),
        (chain().save().and_then(Chain::upsample).unwrap().add_saved(None).err(), ErrorKind::Shape),
        (chain().add_saved(None).err(), ErrorKind::Input),
        (chain().silu().unwrap().compile(usize::MAX).err(), ErrorKind::TooLarge),
    ];
    for (index, (error, kind)) in cases.into_iter().enumerate() {
        assert_eq!(error.as_ref().map(|error| error.kind()), Some(kind), "case {index}: {error:?}");
    }
}
