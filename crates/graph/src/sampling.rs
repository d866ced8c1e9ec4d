//! The definition of sampling that every back end follows.

/// What [`crate::Op::Sample`] gives for a row with a NaN or an infinite logit.
pub const NO_TOKEN: u32 = u32::MAX;

/// 2³² over the golden ratio. It keeps a seed of 0 from hashing to 0.
const GOLDEN: u32 = 0x9e37_79b9;

/// How to pick one token from a row of logits.
///
/// At temperature 0, sampling is greedy. Otherwise logits are divided by the temperature and
/// filtered by top-k, then top-p (of the mass that top-k left), then min-p; tokens that tie with
/// the last one kept are kept too. The result is the remaining token with the highest sum of that
/// score and [`Sampling::noise`]. This is the Gumbel-max trick, which draws from their softmax.
/// Ties go to the lowest id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    /// Keep this many of the likeliest tokens; 0 keeps all.
    pub top_k: u32,
    /// Keep the fewest likeliest tokens that have this much probability; 1 keeps all.
    pub top_p: f32,
    /// Keep tokens with at least this fraction of the likeliest one's probability.
    pub min_p: f32,
    /// Seeds the noise. Every draw needs a fresh seed, which [`Sampling::at`] derives.
    pub seed: u32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 }
    }
}

impl Sampling {
    /// An upper bound on the range of the noise. A token whose score is this far below the best can
    /// never be sampled, so kernels may drop it early.
    pub const NOISE_RANGE: f32 = 20.0;

    /// These settings for the token after `position` of a request with this seed. The noise has no
    /// running state, so a position gets the same draw however and whenever it is computed.
    pub fn at(self, seed: u64, position: usize) -> Self {
        let words = [seed as u32, (seed >> 32) as u32, position as u32];
        let seed =
            words.into_iter().fold(0, |hash: u32, word| fmix32(hash.wrapping_add(GOLDEN) ^ word));
        Self { seed, ..self }
    }

    /// One token's Gumbel noise. It needs only 32-bit integers, so that every shader language can
    /// compute it.
    pub fn noise(&self, token: u32) -> f32 {
        let bits = fmix32(fmix32(token) ^ fmix32(self.seed ^ GOLDEN));
        let uniform = ((bits >> 9) as f32 + 0.5) / (1 << 23) as f32;
        -(-uniform.ln()).ln()
    }

    /// Names the first setting that is out of range.
    pub fn problem(&self) -> Option<&'static str> {
        if !(0.0..f32::INFINITY).contains(&self.temperature) {
            Some("the temperature must be a finite number, 0 or more")
        } else if !(0.0..=1.0).contains(&self.top_p) {
            Some("top-p must be from 0 to 1")
        } else if !(0.0..=1.0).contains(&self.min_p) {
            Some("min-p must be from 0 to 1")
        } else {
            None
        }
    }
}

/// The 32-bit finaliser of MurmurHash3.
fn fmix32(mut bits: u32) -> u32 {
    bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
    bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
    bits ^ bits >> 16
}
