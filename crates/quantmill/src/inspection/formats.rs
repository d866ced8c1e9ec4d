//! The table of a model's tensors, by format.

use std::collections::BTreeMap;

use quantmill_engine::Bytes;
use quantmill_files::Entry;
use serde_json::{Value, json};

/// The tensors of one format.
#[derive(Default)]
struct Tally {
    tensors: usize,
    weights: usize,
    bytes: usize,
}

impl Tally {
    fn add(&mut self, entry: &Entry) {
        let weights = entry.dims.iter().copied().fold(1, usize::saturating_mul);
        self.tensors += 1;
        self.weights = self.weights.saturating_add(weights);
        self.bytes += entry.size();
    }

    fn bits_per_weight(&self) -> f64 {
        8.0 * self.bytes as f64 / self.weights.max(1) as f64
    }

    fn row(&self, name: &str) -> String {
        let (tensors, bytes, bits) = (self.tensors, Bytes(self.bytes), self.bits_per_weight());
        format!("{name:<14}{tensors:>7}{:>12.1} M{bytes:>12}{bits:>7.2}", self.weights as f64 / 1e6)
    }

    fn json(&self) -> Value {
        json!({
            "tensors": self.tensors,
            "weights": self.weights,
            "bytes": self.bytes,
            "bits_per_weight": self.bits_per_weight(),
        })
    }
}

pub fn table(entries: &[Entry]) -> (String, Value) {
    let (mut all, mut by_format) = (Tally::default(), BTreeMap::<_, Tally>::new());
    for entry in entries {
        all.add(entry);
        by_format.entry(&entry.dtype).or_default().add(entry);
    }
    let mut rows = vec!["format        tensors       weights        size   bits".to_owned()];
    let mut json = all.json();
    for (dtype, tally) in by_format {
        rows.push(tally.row(&dtype.to_string()));
        json["formats"][dtype.to_string()] = tally.json();
    }
    rows.push(all.row("all"));
    (rows.join("\n"), json)
}
