//! Writes a GGUF file of version 3, a tensor at a time.

use std::io::{self, Write};

use super::header::DEFAULT_ALIGNMENT;
use super::{Metadata, Value};
use crate::entry::shape_of;
use crate::{Error, TensorToWrite};

/// Writes the tensors of `plan`, whose bytes `content` gives by their index.
pub fn write_gguf<E: From<io::Error> + From<Error>>(
    out: &mut impl Write,
    metadata: &Metadata,
    plan: &[TensorToWrite],
    mut content: impl FnMut(usize) -> Result<Vec<u8>, E>,
) -> Result<(), E> {
    let mut header = [&b"GGUF"[..], &3_u32.to_le_bytes()].concat();
    put_size(&mut header, plan.len());
    put_size(&mut header, metadata.iter().count());
    for (key, value) in metadata.iter() {
        put_text(&mut header, key);
        header.extend(tag(value).to_le_bytes());
        put_value(&mut header, value);
    }
    let mut offset = 0;
    for tensor @ TensorToWrite { names, format, dims } in plan {
        let name = &names[0];
        put_text(&mut header, name);
        header.extend((dims.len() as u32).to_le_bytes());
        dims.iter().rev().for_each(|&dim| put_size(&mut header, dim));
        header.extend(tensor.type_id("GGUF", |format| format.layout().ggml_id)?.to_le_bytes());
        put_size(&mut header, offset);
        let bytes = format.bytes_of(name, shape_of(dims)).map_err(Error::from)?;
        offset += bytes.next_multiple_of(DEFAULT_ALIGNMENT);
    }

    let mut write_padded = |bytes: &[u8]| {
        let padding = bytes.len().next_multiple_of(DEFAULT_ALIGNMENT) - bytes.len();
        out.write_all(bytes).and_then(|()| out.write_all(&[0; DEFAULT_ALIGNMENT][..padding]))
    };
    write_padded(&header)?;
    (0..plan.len()).try_for_each(|index| Ok(write_padded(&content(index)?)?))
}

/// llama.cpp insists on types: counts are u32, other numbers f32, and lists of integers i32.
fn tag(value: &Value) -> u32 {
    match value {
        Value::Integer(number) if u32::try_from(*number).is_ok() => 4,
        Value::Integer(_) => 11,
        Value::Float(_) => 6,
        Value::Bool(_) => 7,
        Value::Text(_) => 8,
        _ => 9,
    }
}

fn put_value(out: &mut Vec<u8>, value: &Value) {
    fn put_list<T>(out: &mut Vec<u8>, tag: u32, items: &[T], put: impl Fn(&mut Vec<u8>, &T)) {
        out.extend(tag.to_le_bytes());
        put_size(out, items.len());
        items.iter().for_each(|item| put(out, item));
    }
    match value {
        Value::Integer(number) if tag(value) == 4 => out.extend((*number as u32).to_le_bytes()),
        Value::Integer(number) => out.extend(number.to_le_bytes()),
        Value::Float(number) => out.extend((*number as f32).to_le_bytes()),
        Value::Bool(flag) => out.push((*flag).into()),
        Value::Text(text) => put_text(out, text),
        Value::Integers(list) if list.iter().all(|&it| i32::try_from(it).is_ok()) => {
            put_list(out, 5, list, |out, &number| out.extend((number as i32).to_le_bytes()));
        }
        Value::Integers(list) => put_list(out, 11, list, |out, it| out.extend(it.to_le_bytes())),
        Value::Floats(list) => put_list(out, 6, list, |out, it| out.extend(it.to_le_bytes())),
        Value::Bools(list) => put_list(out, 7, list, |out, &flag| out.push(flag.into())),
        Value::Texts(list) => put_list(out, 8, list, |out, text| put_text(out, text)),
        Value::Lists(list) => put_list(out, 9, list, put_value),
    }
}

fn put_size(out: &mut Vec<u8>, size: usize) {
    out.extend((size as u64).to_le_bytes());
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    put_size(out, text.len());
    out.extend(text.bytes());
}
