//! An envelope of 128 bytes says where the sections are: a JSON header, a directory of tensors,
//! their data, masks and a tokenizer. Sections may lie in any order, and may overlap.

use std::collections::HashMap;
use std::path::Path;

use serde_json::Value;

use super::{Cmf, encodings};
use crate::entry::{check_no_overlap, check_unique};
use crate::mapping::MappedBytes;
use crate::text::parse_json;
use crate::{Entry, Error, Problem, Result, limits, shards};

pub const MAGIC: &[u8] = b"CMF\x01";
pub const ENVELOPE_BYTES: usize = 128;
pub const RECORD_BYTES: usize = 56;
pub const PAYLOAD_ALIGNMENT: usize = 64;
pub const MAX_RANK: usize = 6;

/// Bits 0 to 2 say only that there are tensors, masks, or two of the encodings.
const KNOWN_FEATURES: usize = 0b111;
const OTHER_FEATURES: &[(u32, &str)] = &[
    (5, "masks over loops"),
    (6, "a skill without its base model"),
    (7, "a rotated weight basis"),
    (8, "a rotated weight basis"),
    (9, "second-generation skills"),
    (10, "a router of skills"),
    (11, "a decision model"),
    (12, "an anchor core"),
    (13, "a genome"),
    (15, "block diffusion"),
];

impl Cmf {
    /// Opens a file, and all other shards if it is one of several.
    pub fn open(path: &Path) -> Result<Self> {
        let named = Self::open_one(path)?;
        let cmf = match named.header["shard"]["count"].as_u64() {
            Some(count @ 2..) => Self::open_shards(path, count as usize)?,
            _ => named,
        };
        check_unique(&cmf.entries).map(|()| cmf)
    }

    /// Checks every hash that the file records. The hash does not detect reordered 8-byte words.
    pub fn verify(&self) -> Result<()> {
        for (what, mapped, recorded) in &self.hashes {
            if hash(mapped.bytes()) != *recorded {
                return Err(
                    Problem::Damaged(format!("{what} does not match its hash")).at(&self.path)
                );
            }
            mapped.release();
        }
        Ok(())
    }

    /// The base model's tensors, with a skill's replacements applied.
    pub(crate) fn entries_of(&self, skill: Option<&str>) -> Result<Vec<Entry>> {
        let base = self.entries.iter().filter(|entry| !entry.name.starts_with("skill."));
        let mut entries: Vec<_> = base.cloned().collect();
        let Some(id) = skill else { return Ok(entries) };
        let mut records = self.header["skills"].as_array().into_iter().flatten();
        let mask = records.find(|it| it["id"] == id).and_then(|it| it["input_mask_task"].as_str());
        if let Some(mask) = mask {
            let what = format!("the mask `{mask}` for its skill `{id}`");
            return Err(Problem::Unsupported(what).at(&self.path));
        }
        let prefix = format!("skill.{id}.");
        let places: HashMap<_, _> = entries.iter().map(|it| it.name.clone()).zip(0..).collect();
        for replacement in &self.entries {
            let Some(name) = replacement.name.strip_prefix(&prefix) else { continue };
            let place =
                places.get(name).filter(|&&at: &&usize| entries[at].dims == replacement.dims);
            let problem = || Error::tensor(&replacement.name, "replaces no tensor of its shape");
            entries[*place.ok_or_else(problem)?] =
                Entry { name: name.into(), ..replacement.clone() };
        }
        Ok(entries)
    }

    fn open_one(path: &Path) -> Result<Self> {
        parse(path, &MappedBytes::open(path)?).map_err(|problem| problem.at(path))
    }

    fn open_shards(path: &Path, count: usize) -> Result<Self> {
        let paths = shards::all(path, count)?;
        let mut whole = Self::open_one(&paths[0])?;
        for (number, path) in (1..).zip(&paths) {
            let shard = Self::open_one(path)?;
            if shard.header["shard"]["no"] != number || shard.header["arch"] != whole.header["arch"]
            {
                return Err(
                    Problem::Damaged(format!("it is not shard {number} of this model")).at(path)
                );
            }
            if number > 1 {
                whole.entries.extend(shard.entries);
                whole.hashes.extend(shard.hashes);
            }
        }
        Ok(whole)
    }
}

/// A little-endian field within bytes whose length has been checked.
fn field(bytes: &[u8], at: usize, len: usize) -> u64 {
    bytes[at..at + len].iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// A field that is a length or an offset. A value beyond `usize` saturates, and so fails the next
/// bounds check.
fn size(bytes: &[u8], at: usize, len: usize) -> usize {
    field(bytes, at, len).try_into().unwrap_or(usize::MAX)
}

fn parse(path: &Path, file: &MappedBytes) -> std::result::Result<Cmf, Problem> {
    if !file.bytes().starts_with(MAGIC) {
        return Err(Problem::NotAModel);
    }
    let envelope = file.part(0, ENVELOPE_BYTES, || "its envelope".into())?;
    let envelope = envelope.bytes();
    let (version, unknown) = (size(envelope, 4, 4), size(envelope, 12, 4) & !KNOWN_FEATURES);
    if version != 2 {
        return Err(Problem::Unsupported(format!("CMF version {version}")));
    }
    if unknown != 0 {
        let bit = unknown.trailing_zeros();
        let name = OTHER_FEATURES.iter().find(|it| it.0 == bit).map_or("something new", |it| it.1);
        return Err(Problem::Unsupported(format!("{name} (feature bit {bit})")));
    }
    let section = |at, name: &str| {
        file.part(size(envelope, at, 8), size(envelope, at + 8, 8), || format!("its {name}"))
    };
    let (json, directory) = (section(0x10, "header")?, section(0x20, "directory")?);
    let (data, masks, tokenizer) =
        (section(0x30, "data")?, section(0x40, "masks")?, section(0x50, "tokenizer")?);
    let header: Value = parse_json(json.bytes(), "its header")?;

    let listed = |key: &str| u64::from_str_radix(header["section_hashes"][key].as_str()?, 16).ok();
    let sections = [
        ("the header", &json, Some(field(envelope, 0x70, 8)).filter(|&hash| hash != 0)),
        ("the directory", &directory, Some(field(envelope, 0x78, 8)).filter(|&hash| hash != 0)),
        ("the masks", &masks, listed("masks")),
        ("the tokenizer", &tokenizer, listed("vocab")),
        ("the index", &section(0x60, "index")?, listed("index")),
    ];
    let recorded = sections
        .into_iter()
        .filter_map(|(what, mapped, hash)| Some((what.into(), mapped.clone(), hash?)));
    let mut hashes: Vec<_> = recorded.collect();
    let mut entries = vec![];
    for (entry, hash) in records(directory.bytes(), &data)? {
        hashes.push((format!("tensor `{}`", entry.name), entry.mapped.clone(), hash));
        entries.push(entry);
    }
    check_no_overlap(&entries)?;
    limits::TEXT.check(tokenizer.bytes().len())?;
    let (has_masks, tokenizer) =
        (!masks.bytes().is_empty(), Some(tokenizer).filter(|it| !it.bytes().is_empty()));
    Ok(Cmf { path: path.into(), header, entries, tokenizer, has_masks, hashes })
}

/// A directory is a count, the start of the names, the records, then the names.
fn records(
    directory: &[u8],
    data: &MappedBytes,
) -> std::result::Result<Vec<(Entry, u64)>, Problem> {
    let short = || Problem::Damaged("its directory is shorter than it says".into());
    let (counts, records) = directory.split_at_checked(16).ok_or_else(short)?;
    let records = records
        .get(..limits::TENSORS.check(size(counts, 0, 8))? * RECORD_BYTES)
        .ok_or_else(short)?;
    let names = directory.get(size(counts, 8, 8)..).ok_or_else(short)?;
    let entry = |record: &[u8]| {
        let length = limits::NAME.check(size(record, 4, 2))?;
        let name = names.get(size(record, 0, 4)..).and_then(|rest| rest.get(..length));
        let name = String::from_utf8(name.ok_or_else(short)?.into())
            .map_err(|_| Problem::Damaged("a tensor's name is not UTF-8".into()))?;
        let damaged = |problem: String| Problem::Damaged(format!("tensor `{name}` {problem}"));
        let (rank, start) = (size(record, 7, 1), size(record, 32, 8));
        if rank > MAX_RANK || !start.is_multiple_of(PAYLOAD_ALIGNMENT) {
            return Err(damaged(format!("has {rank} dimensions and starts at {start}")));
        }
        let dims: Vec<_> = (0..rank).map(|axis| size(record, 8 + 4 * axis, 4)).collect();
        let mapped = data.part(start, size(record, 40, 8), || format!("tensor `{name}`"))?;
        let (dtype, recode) =
            encodings::check(record[6], &dims, mapped.bytes()).map_err(damaged)?;
        Ok((
            Entry { name, dtype, dims, mapped, recode, exponents: None, scaled: None },
            field(record, 48, 8),
        ))
    };
    records.chunks(RECORD_BYTES).map(entry).collect()
}

/// The format's own hash. It ignores the order of words, so it must never be a cache key.
pub fn hash(bytes: &[u8]) -> u64 {
    fn mix(mut bits: u64) -> u64 {
        bits = (bits ^ bits >> 33).wrapping_mul(0xff51_afd7_ed55_8ccd);
        bits = (bits ^ bits >> 33).wrapping_mul(0xc4ce_b9fe_1a85_ec53);
        bits ^ bits >> 33
    }
    let (whole, rest) = bytes.as_chunks();
    let last = (!rest.is_empty()).then(|| field(rest, 0, rest.len()));
    let words = whole.iter().map(|&word| u64::from_le_bytes(word)).chain(last);
    let terms =
        words.zip(0_u64..).map(|(word, at)| mix(word) ^ at.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    mix(terms.fold(bytes.len() as u64, |sum, term| sum ^ term))
}

#[cfg(test)]
mod tests {
    #[test]
    fn hashes_are_those_of_cortiq() {
        let inputs = [&b""[..], b"a", b"12345678", b"hello world", &Vec::from_iter(0..=255)]
            .map(super::hash);
        let expected =
            [0, 0x247f1eaecb8be39a, 0x7d52a777527dac97, 0x7a04b2fb6f5cae20, 0x9955bb876c0706bf];
        assert_eq!(inputs, expected);
    }
}
