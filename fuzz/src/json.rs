//! A mutator that keeps JSON valid, so that most inputs get past its syntax.

use fastrand::Rng;
use libfuzzer_sys::fuzzer_mutate;
use serde_json::{Value, json};

const ODD_VALUES: &str = r#"[null, true, false, 0, 1, -1, 2, 3, 16, 31, 32, 255, 65536, 16777216,
    2147483648, 4294967295, 4611686018427387904, 18446744073709551615, -9223372036854775808,
    0.5, -0.5, 1e-300, 1e300, "", " ", "é", "\u0000", "..", [], [[]], [0], [null], [""], {}]"#;

/// For `fuzz_mutator!`. It changes a value of the body if that is JSON, and at times any bytes.
pub fn mutate(data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let mut rng = Rng::with_seed(seed.into());
    let mutated = || {
        let (line, body) = crate::split(&data[..size]).filter(|_| rng.u8(..8) > 0)?;
        let mut json: Value = serde_json::from_slice(body).ok()?;
        let other = any_part(&mut json, &mut rng).clone();
        change(any_part(&mut json, &mut rng), other, &mut rng);
        Some(format!("{line}\n{json}")).filter(|text| text.len() <= max_size)
    };
    let Some(text) = { mutated }() else { return fuzzer_mutate(data, size, max_size) };
    data[..text.len()].copy_from_slice(text.as_bytes());
    text.len()
}

fn any_part<'a>(value: &'a mut Value, rng: &mut Rng) -> &'a mut Value {
    let count = value.as_array().map(Vec::len).or(value.as_object().map(|it| it.len()));
    let Some(count) = count.filter(|&count| count > 0 && rng.u8(..8) > 0) else { return value };
    let part = match value {
        Value::Object(fields) => fields.values_mut().nth(rng.usize(..count)).unwrap(),
        list => &mut list[rng.usize(..count)],
    };
    any_part(part, rng)
}

/// `other` comes from elsewhere in the same document.
fn change(value: &mut Value, other: Value, rng: &mut Rng) {
    match (rng.u8(..8), value) {
        (0, value) => *value = other,
        (1..=2, Value::Array(items)) => items.insert(rng.usize(..=items.len()), other),
        (3..=5, Value::Array(items)) if !items.is_empty() => {
            items.remove(rng.usize(..items.len()));
        }
        (kind @ 1..=5, Value::Object(fields)) if !fields.is_empty() => {
            let key = fields.keys().nth(rng.usize(..fields.len())).unwrap().clone();
            let removed = fields.remove(&key).filter(|_| kind < 3);
            fields.extend(removed.map(|value| (mutated_text(&key), value)));
        }
        (1..=5, Value::String(text)) => *text = mutated_text(text),
        (1..=4, value) if value.is_i64() => {
            let number = value.as_i64().unwrap();
            let near = [number / 2, number.wrapping_mul(2), number ^ 1, number.wrapping_neg()];
            *value = json!(rng.choice(near));
        }
        (_, value) => {
            *value = rng.choice(serde_json::from_str::<Vec<Value>>(ODD_VALUES).unwrap()).unwrap()
        }
    }
}

/// libFuzzer's own mutations know the strings that the code has compared with.
fn mutated_text(text: &str) -> String {
    let mut bytes = [text.as_bytes(), &[0; 32]].concat();
    let size = fuzzer_mutate(&mut bytes, text.len(), text.len() + 32);
    String::from_utf8_lossy(&bytes[..size]).into()
}
