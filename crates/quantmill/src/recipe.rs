//! How a whole model is quantised.

use std::fmt;
use std::str::FromStr;

use quantmill_models as models;

use crate::{Error, Format, Result};

/// One [`Format`] for all matrices, or one of llama.cpp's mixes. Every name parses, in any case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipe(pub(crate) models::Recipe);

impl Recipe {
    /// Q4_K, with Q6_K for the matrices that matter most.
    pub const Q4_K_M: Self = Self(models::Recipe { format: Format::Q4_K, mixed: true });
    /// Q5_K, with Q6_K for the same ones.
    pub const Q5_K_M: Self = Self(models::Recipe { format: Format::Q5_K, mixed: true });
}

impl From<Format> for Recipe {
    fn from(format: Format) -> Self {
        Self(format.into())
    }
}

impl FromStr for Recipe {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        name.parse().map(Self).map_err(Error::of_input)
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
