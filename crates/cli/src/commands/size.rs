//! The size of a picture, as `draw` and `vae` read and print it.

use std::fmt;
use std::str::FromStr;

/// The width and the height.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size(pub [usize; 2]);

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let side = |digits: &str| digits.parse().ok().filter(|&side| side > 0);
        let sides = text.split_once('x').and_then(|(width, height)| side(width).zip(side(height)));
        sides.map(|(width, height)| Self([width, height])).ok_or("a size is like 640x480")
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.0[0], self.0[1])
    }
}
