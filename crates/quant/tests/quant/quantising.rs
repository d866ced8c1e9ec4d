use std::io::Write;
use std::process::Command;

use quantmill_quant::Format::{self, *};
use quantmill_quant::{Packed, Shape};

use crate::{gguf_formats, golden};

const SEARCHED: [Format; 7] = [Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS];

fn quantisable() -> impl Iterator<Item = Format> {
    Format::ALL.iter().copied().filter(|format| format.has_quantiser())
}

/// The sample weight as ggml quantises it.
fn reference(format: Format) -> Packed<'static> {
    Packed::new("w", format, Shape::matrix(16, 512), golden("quantise", format)).unwrap()
}

fn floats(shape: Shape, values: &[f32]) -> Packed<'static> {
    let bytes: Vec<_> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    Packed::new("w", F32, shape, bytes).unwrap()
}

fn relative_error(found: &Packed, wanted: &Packed) -> f64 {
    let (found, wanted) = (found.decode(), wanted.decode());
    let off: f64 = found.iter().zip(&wanted).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    (off / wanted.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>()).sqrt()
}

#[test]
fn formats_without_a_search_get_the_bytes_that_ggml_gives() {
    for format in
        gguf_formats().filter(|format| format.has_quantiser() && !SEARCHED.contains(format))
    {
        let found = reference(F32).quantise(format).unwrap();
        assert!(found.bytes() == reference(format).bytes(), "{format}");
    }
}

#[test]
fn searched_formats_lose_no_more_than_with_ggml() {
    let source = reference(F32);
    for format in SEARCHED {
        let ours = relative_error(&source.quantise(format).unwrap(), &source);
        let theirs = relative_error(&reference(format), &source);
        assert!(ours <= theirs, "{format}: {ours} against {theirs}");
    }
}

#[test]
fn any_two_formats_have_a_common_one_that_loses_nothing() {
    assert_eq!([Q4TP.common(Q2TP), Q4TP.common(Q8_2F), Q4_K.common(Q4_K)], [Q8_F32, F32, Q4_K]);
    for &format in Format::ALL {
        let source = Packed::random(format, Shape::matrix(3, 512), 1).unwrap();
        for other in [Q4_0, F16] {
            let widened = source.quantise(format.common(other)).unwrap();
            assert!(widened.decode() == source.decode(), "{format} beside {other}");
        }
    }
}

#[test]
fn q8_f32_serves_weights_of_any_size() {
    for size in [1e-20, 1.0, 1e20] {
        let values: Vec<_> = reference(F32).decode().iter().map(|value| value * size).collect();
        let source = floats(Shape::matrix(16, 512), &values);
        assert!(relative_error(&source.quantise(Q8_F32).unwrap(), &source) < 1e-2, "{size}");
    }
}

#[test]
fn a_stack_in_any_format_is_quantised_as_its_decoded_matrices_are() {
    let shape = Shape { stack: 3, rows: 5, columns: 256 };
    for format in quantisable() {
        let source = Packed::random(if format == Q8_2F { Q5_K } else { Q8_2F }, shape, 1).unwrap();
        let alone = |values| floats(Shape::matrix(5, 256), values).quantise(format).unwrap();
        let values = source.decode();
        let parts: Vec<_> = values.chunks(5 * 256).map(|one| alone(one).bytes().to_vec()).collect();
        assert!(source.quantise(format).unwrap().bytes() == parts.concat(), "{format}");
    }
}

#[test]
fn a_weight_in_its_own_format_keeps_its_bytes() {
    for &format in Format::ALL {
        let source = Packed::random(format, Shape::matrix(3, 256), 1).unwrap();
        assert!(source.quantise(format).unwrap().bytes() == source.bytes(), "{format}");
    }
}

#[test]
fn constant_and_vanishing_weights_survive() {
    for format in quantisable() {
        for value in [0.0, 1e-42, 0.375, -0.375] {
            let found = floats(Shape::matrix(2, 256), &[value; 512]).quantise(format).unwrap();
            let close = |found: &f32| (found - value).abs() <= 2e-3 * value.abs() + 1e-30;
            assert!(found.decode().iter().all(close), "{format}, {value}");
        }
    }
}

#[test]
fn weights_that_a_format_cannot_hold_are_refused() {
    for format in quantisable() {
        let refusal = |value: f32| {
            let mut values = [0.5; 512];
            values[256 + 7] = value;
            floats(Shape::matrix(2, 256), &values).quantise(format).err().map(|e| e.to_string())
        };
        for value in [f32::NAN, f32::NEG_INFINITY] {
            let message = format!("tensor `w` is damaged: row 1, column 7 is {value}");
            assert_eq!(refusal(value), Some(message), "{format}");
        }
        for value in [1e12, -1e12, 1e30, -1e37] {
            let fits = [F32, BF16, Q8_F32, MXFP4].contains(&format);
            let refused = refusal(value).is_some_and(|message| message.contains("too large"));
            assert_eq!(refused, !fits, "{format}, {value}");
        }
    }
    let error = floats(Shape::matrix(1, 576), &[0.0; 576]).quantise(Q4_K).unwrap_err();
    assert!(error.to_string().contains("blocks of 256"), "{error}");
}

#[test]
fn a_format_without_a_quantiser_is_refused_by_name() {
    let error = reference(F32).quantise(IQ3_S).unwrap_err().to_string();
    assert!(error.starts_with("IQ3_S weights") && error.contains("Q4_K") && !error.contains("IQ2"));
}

#[test]
fn cmf_formats_match_files_that_cortiq_wrote() {
    const NAME: &str = "model.layers.0.mlp.gate_proj.weight";
    let Some(corpus) = std::env::var_os("QUANTMILL_CORPUS") else {
        return writeln!(std::io::stderr(), "skipped: QUANTMILL_CORPUS is not set").unwrap();
    };
    let member = |name: &str| {
        let archive = std::path::Path::new(&corpus).join("tiny.tar.xz");
        let output = Command::new("tar").arg("-xOf").arg(archive).arg(name).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    };
    let checkpoint = member("tiny/checkpoints/llama/model.safetensors");
    let (length, rest) = checkpoint.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let header: serde_json::Value = serde_json::from_slice(header).unwrap();
    let entry = &header[NAME];
    let pair = |key: &str| [0, 1].map(|at| entry[key][at].as_u64().unwrap() as usize);
    let ([rows, columns], [start, end]) = (pair("shape"), pair("data_offsets"));
    let (format, shape) = (entry["dtype"].as_str().unwrap(), Shape::matrix(rows, columns));
    let source = Packed::new("gate", format.parse().unwrap(), shape, &data[start..end]).unwrap();

    let [q8_2f, q4tp, _] = [Q8_2F, Q4TP, Q2TP].map(|format| {
        let stem = format!("tiny/cmf/llama-{format}").to_lowercase();
        let file = member(&format!("{stem}.cmf"));
        let stored = Packed::new("gate", format, shape, cmf_payload(&file, NAME).to_vec()).unwrap();
        let values = Packed::new("gate", F32, shape, member(&format!("{stem}.gate0.f32"))).unwrap();
        assert!(stored.decode() == values.decode(), "{format}");
        stored
    });
    assert!(source.quantise(Q8_2F).unwrap().bytes() == q8_2f.bytes());
    // cortiq's logarithms are its own, so a near tie may fall the other way.
    let found = source.quantise(Q4TP).unwrap();
    let differing = found.bytes().iter().zip(q4tp.bytes()).filter(|(a, b)| a != b).count();
    assert!(differing < found.bytes().len() / 1000, "{differing}");
}

fn cmf_payload<'a>(file: &'a [u8], name: &str) -> &'a [u8] {
    let number = |at: usize, size: usize| {
        file[at..][..size].iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
    };
    let (directory, data) = (number(0x20, 8), number(0x30, 8));
    let names = directory + number(directory + 8, 8);
    let mut records = (0..number(directory, 8)).map(|index| directory + 16 + 56 * index);
    let named =
        |&at: &usize| &file[names + number(at, 4)..][..number(at + 4, 2)] == name.as_bytes();
    let record = records.find(named).unwrap();
    &file[data + number(record + 32, 8)..][..number(record + 40, 8)]
}
