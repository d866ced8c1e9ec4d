//! Writes docs/support.md from the tables of formats and architectures, and fails if it was stale.

use std::fs;
use std::path::Path;

use quantmill::{Format, Shape};
use quantmill_graph::conformance;
use quantmill_models::{Config, architectures};

use crate::architectures::MODELS;
use crate::{blueprint, fixture};

/// A column's heading, what it stands for, and how far formats and models have been checked there.
#[rustfmt::skip]
const BACK_ENDS: &[(&str, &str, [&str; 2])] = &[
    ("x86", "`cpu` on x86-64, with AVX2 or AVX-512", ["run", "run"]),
    ("CUDA", "`cuda` on an H100", ["run", "run"]),
    ("Vulkan", "`wgpu` on an H100", ["run", "run"]),
    ("NEON", "`cpu` on 64-bit Arm", ["emulated", "compiled"]),
    ("Metal", "`wgpu` on macOS", ["compiled", "compiled"]),
    ("DX12", "`wgpu` on Windows", ["compiled", "compiled"]),
];

const INTRODUCTION: &str = "\
<!-- Written by `cargo test -p quantmill --test all support`. Edit that test, not this page. -->
# What runs where

Every format and model is meant to work on every back end. The tables say how far that is checked.

| Word | Means |
|---|---|
| run | Its tests have passed on real hardware |
| emulated | Its tests have passed under qemu, and it has never run on real hardware |
| compiled | It is type-checked for that platform, and has never run there |

`quantmill check` runs the tests of the formats on your own device.
";

fn table(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let line = |cells: &[String]| format!("| {} |\n", cells.join(" | "));
    let headings: Vec<_> = headings.iter().map(|&heading| heading.into()).collect();
    let rule = "|---".repeat(headings.len()) + "|\n";
    line(&headings) + &rule + &String::from_iter(rows.map(|row| line(&row)))
}

/// A table whose rows end in one of the two statuses of each back end.
fn matrix(headings: &[&str], status: usize, rows: impl Iterator<Item = Vec<String>>) -> String {
    let statuses = || BACK_ENDS.iter().map(|back_end| back_end.2[status].into());
    let headings = [headings, &Vec::from_iter(BACK_ENDS.iter().map(|it| it.0))].concat();
    table(&headings, rows.map(|row| row.into_iter().chain(statuses()).collect()))
}

fn yes(holds: bool) -> String {
    if holds { "yes" } else { "no" }.into()
}

fn formats() -> String {
    let (cases, shape) = (conformance::cases(), Shape::matrix(4096, 4096));
    let rows = Format::ALL.iter().map(|&format| {
        let prefix = format!("linear/{format}/");
        assert!(cases.iter().any(|case| case.name.starts_with(&prefix)), "{format} has no case");
        let bits = 8.0 * format.bytes_of("", shape).unwrap() as f64 / shape.weights() as f64;
        let in_gguf = format.layout().ggml_id.is_some();
        vec![format.to_string(), format!("{bits:.2}"), yes(in_gguf), yes(format.has_quantiser())]
    });
    matrix(&["Format", "Bits", "In GGUF", "`--quant`"], 0, rows)
}

fn models() -> String {
    let configs: Vec<Config> = MODELS.iter().map(|it| blueprint(&fixture(it)).config).collect();
    let rows = architectures().map(|(model_type, gguf)| {
        let config = configs.iter().find(|config| config.architecture == model_type);
        let config = config.unwrap_or_else(|| panic!("{model_type} has no fixture"));
        let (in_cmf, has_experts) = (config.to_cmf().is_ok(), config.experts().is_some());
        vec![format!("`{model_type}`"), format!("`{gguf}`"), yes(in_cmf), yes(has_experts)]
    });
    matrix(&["Checkpoint", "GGUF", "CMF", "Experts"], 1, rows)
}

#[test]
fn the_support_page_is_current() {
    let back_ends = BACK_ENDS.iter().map(|it| vec![it.0.into(), it.1.into()]);
    let page = format!(
        "{INTRODUCTION}\n{}\n## Formats\n\n{}\n\n{}\n## Models\n\n{}\n\n{}",
        table(&["Column", "Device"], back_ends),
        "Each [format](formats.md) is held to a scalar f64 reference.",
        formats(),
        "A tiny seeded model of each [architecture](models.md) is held to the logits of transformers.",
        models()
    );
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/support.md");
    if fs::read_to_string(&path).unwrap_or_default().replace('\r', "") != page {
        fs::write(&path, page).unwrap();
        panic!("docs/support.md was stale and has been written again; commit it");
    }
}
