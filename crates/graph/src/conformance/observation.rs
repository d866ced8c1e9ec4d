//! What a case produced, and how far that is from what the oracle produced.

/// A row that is narrower than this may be near zero by chance, which would inflate its relative
/// error. It is measured against the RMS of the whole output, if that is the larger.
const WIDE_ROW: usize = 16;

/// One output of one step.
pub enum Observation {
    /// Rows of `width` elements. A row of an image is one pixel.
    Floats {
        values: Vec<f32>,
        width: usize,
    },
    Ids(Vec<u32>),
    /// The same output in each phase that the step ran in.
    Phases(Vec<Self>),
    /// The step gave other bits when it ran again.
    Unrepeatable,
}

impl Observation {
    /// The relative RMS error of the whole, and that of the worst row. Both are infinite where that
    /// has no meaning.
    pub fn errors(&self, expected: &Self) -> [f64; 2] {
        match (self, expected) {
            (Self::Ids(found), Self::Ids(expected)) if found == expected => [0.0; 2],
            (Self::Floats { values: found, .. }, Self::Floats { values: expected, width })
                if found.len() == expected.len() =>
            {
                [found.len().max(1), *width].map(|width| worst_row(found, expected, width))
            }
            (Self::Phases(each), _) => Self::worst(each.iter().map(|it| it.errors(expected))),
            _ => [f64::INFINITY; 2],
        }
    }

    /// The highest of each of several [`Self::errors`].
    pub fn worst(errors: impl Iterator<Item = [f64; 2]>) -> [f64; 2] {
        errors.fold([0.0; 2], |a, b| [a[0].max(b[0]), a[1].max(b[1])])
    }
}

fn worst_row(found: &[f32], expected: &[f32], width: usize) -> f64 {
    let min_norm = if width < WIDE_ROW { rms(expected.iter().copied()) } else { 0.0 };
    let errors = found.chunks(width).zip(expected.chunks(width)).map(|(found, expected)| {
        let difference = rms(found.iter().zip(expected).map(|(found, expected)| found - expected));
        let size = rms(expected.iter().copied()).max(min_norm).max(f64::MIN_POSITIVE);
        if difference.is_nan() { f64::INFINITY } else { difference / size }
    });
    errors.fold(0.0, f64::max)
}

fn rms(values: impl ExactSizeIterator<Item = f32>) -> f64 {
    let count = values.len() as f64;
    (values.map(|value| f64::from(value).powi(2)).sum::<f64>() / count).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_row_in_a_thousand_has_its_whole_error() {
        // The width, the size of the wrong row among rows of 1, what multiplies it, and the error.
        for (width, size, factor, error) in [
            (64, 1.0, 1.0, 0.0),
            (64, 1.0, 1.15, 0.15),
            (64, 1e-6, 1.15, 0.15),
            (3, 1.0, 1.15, 0.15),
            (3, 1e-6, 1.15, 0.0),
            (64, 1.0, f32::NAN, f64::INFINITY),
        ] {
            let [expected, found] = [size, size * factor].map(|value| {
                let mut values = vec![1.0; 1000 * width];
                values[617 * width..][..width].fill(value);
                Observation::Floats { values, width }
            });
            let [_, found] = found.errors(&expected);
            assert!(found == error || (found - error).abs() < 1e-6, "{width}, {size}: {found}");
        }
    }
}
