//! Formats against outside references.

mod decoding;
