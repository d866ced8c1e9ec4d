//! Reads the little-endian fields of a GGUF header, and never past the end of the file.

use super::Value;
use crate::Problem;
use crate::limits::{self, Limit};

type Result<T> = std::result::Result<T, Problem>;

const FLOAT: u32 = 6;
const BOOL: u32 = 7;
const TEXT: u32 = 8;
const ARRAY: u32 = 9;
const DOUBLE: u32 = 12;

pub struct Cursor<'a> {
    bytes: &'a [u8],
    pub at: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0 }
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// A 64-bit length or offset. A value beyond `usize` saturates, and so fails the next bounds
    /// check.
    pub fn size(&mut self) -> Result<usize> {
        Ok(u64::from_le_bytes(self.array()?).try_into().unwrap_or(usize::MAX))
    }

    /// A count of items that are still to come.
    pub fn count(&mut self, limit: Limit) -> Result<usize> {
        limit.check(self.size()?)
    }

    pub fn text(&mut self) -> Result<String> {
        let (at, len) = (self.at, self.size()?);
        let text = str::from_utf8(self.take(len)?);
        text.map(String::from).map_err(|_| Problem::Damaged(format!("byte {at} starts bad UTF-8")))
    }

    /// A type tag and its value.
    pub fn value(&mut self) -> Result<Value> {
        Ok(match self.u32()? {
            BOOL => Value::Bool(self.bool()?),
            TEXT => Value::Text(self.text()?),
            ARRAY => self.list(0)?,
            tag @ (FLOAT | DOUBLE) => Value::Float(self.float(tag)?),
            tag => Value::Integer(self.integer(tag)?),
        })
    }

    fn list(&mut self, depth: usize) -> Result<Value> {
        limits::GGUF_NESTING.check(depth + 1)?;
        let (tag, items) = (self.u32()?, 0..self.count(limits::GGUF_LIST)?);
        match tag {
            BOOL => items.map(|_| self.bool()).collect::<Result<_>>().map(Value::Bools),
            TEXT => items.map(|_| self.text()).collect::<Result<_>>().map(Value::Texts),
            ARRAY => items.map(|_| self.list(depth + 1)).collect::<Result<_>>().map(Value::Lists),
            FLOAT | DOUBLE => {
                items.map(|_| Ok(self.float(tag)? as f32)).collect::<Result<_>>().map(Value::Floats)
            }
            _ => items.map(|_| self.integer(tag)).collect::<Result<_>>().map(Value::Integers),
        }
    }

    fn bool(&mut self) -> Result<bool> {
        Ok(self.array()? != [0])
    }

    fn float(&mut self, tag: u32) -> Result<f64> {
        match tag {
            FLOAT => Ok(f32::from_le_bytes(self.array()?).into()),
            _ => Ok(f64::from_le_bytes(self.array()?)),
        }
    }

    fn integer(&mut self, tag: u32) -> Result<i64> {
        Ok(match tag {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => u32::from_le_bytes(self.array()?).into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            10 | 11 => i64::from_le_bytes(self.array()?),
            _ => return Err(Problem::Damaged(format!("a value has the unknown type {tag}"))),
        })
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let (needed, found) = (self.at.saturating_add(len), self.bytes.len());
        let taken = self.bytes.get(self.at..needed);
        self.at = needed;
        let taken = taken.ok_or_else(|| Problem::Incomplete {
            what: "its header".into(),
            found,
            needed,
        })?;
        limits::GGUF_HEADER.check(needed).map(|_| taken)
    }
}
