//! Writes docs/support.md from the tables of formats and architectures and from the results of
//! `quantmill check` in docs/results/, and fails if it was stale.

use std::fs;
use std::path::{Path, PathBuf};

use quantmill::{Format, Shape};
use quantmill_graph::conformance;
use quantmill_models::architectures;
use serde_json::{Value, json};

use crate::architectures::MODELS;
use crate::{blueprint, fixture, pictures};

/// A column's heading, which in lower case names its file of results, and what it stands for.
const BACK_ENDS: &[(&str, &str)] = &[
    ("x86", "`cpu` on x86-64"),
    ("CUDA", "`cuda`"),
    ("Vulkan", "`wgpu` on Vulkan"),
    ("NEON", "`cpu` on 64-bit Arm"),
    ("Metal", "`wgpu` on macOS"),
    ("DX12", "`wgpu` on DX12"),
];

const INTRODUCTION: &str = "\
<!-- Written by `cargo test -p quantmill --test all support`. Edit that test, not this page. -->
# What runs where

Every format and model is meant to work on every back end. The tables say how far that is checked.
They are made from the results of `quantmill check` in [results/](results/).

| Word | Means |
|---|---|
| run | Its cases have passed on real hardware, on every family of kernels listed for that device |
| emulated | They have passed under an emulator, or on a software adapter |
| **fails** | At least one has failed |
| not run | No result is recorded |

`quantmill check` runs the same cases on your own device. To record its results here:

    quantmill check --device cuda --json | tools/project/record_check.py cuda
    cargo test -p quantmill --test all support
";

fn docs() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs")
}

/// What `tools/project/record_check.py` wrote for one column, or null.
struct Results(Value);

impl Results {
    fn of(column: &str) -> Self {
        let path = docs().join(format!("results/{}.json", column.to_lowercase()));
        let read = || serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        Self(if path.exists() { read() } else { Value::Null })
    }

    fn list(&self, field: &str) -> &[Value] {
        self.0[field].as_array().map_or(&[], Vec::as_slice)
    }

    /// It takes a pass of some case named `op/subject/...`, and no failure of any case that has
    /// `subject` as a part of its name.
    fn status(&self, op: &str, subject: &str) -> &'static str {
        let mut failed = self.list("failed").iter().map(|it| it["case"].as_str().unwrap());
        if failed.any(|case| case.split('/').any(|part| part == subject)) {
            "**fails**"
        } else if self.0["passed"][op][subject].is_null() {
            "not run"
        } else if self.0["emulated"] == true {
            "emulated"
        } else {
            "run"
        }
    }

    /// The device, its kernels, and how many checks passed and failed.
    fn summary(&self) -> [String; 4] {
        let Some(ops) = self.0["passed"].as_object() else {
            return ["not run", "", "", ""].map(String::from);
        };
        let counts = ops.values().flat_map(|subjects| subjects.as_object().unwrap().values());
        let kernels = self.list("kernels").iter().map(|it| format!("`{}`", it.as_str().unwrap()));
        [
            self.0["device"].as_str().unwrap().into(),
            Vec::from_iter(kernels).join(", "),
            counts.map(|count| count.as_u64().unwrap()).sum::<u64>().to_string(),
            self.list("failed").len().to_string(),
        ]
    }
}

fn table(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let line = |cells: &[String]| format!("| {} |\n", cells.join(" | "));
    let headings: Vec<_> = headings.iter().map(|&heading| heading.into()).collect();
    let rule = "|---".repeat(headings.len()) + "|\n";
    line(&headings) + &rule + &String::from_iter(rows.map(|row| line(&row)))
}

/// A table whose rows end in each back end's status for the cases named `op/subject/...`. A row
/// comes with its subject.
fn matrix(
    headings: &[&str],
    op: &str,
    rows: impl Iterator<Item = (String, Vec<String>)>,
) -> String {
    let results = Vec::from_iter(BACK_ENDS.iter().map(|it| Results::of(it.0)));
    let headings = [headings, &Vec::from_iter(BACK_ENDS.iter().map(|it| it.0))].concat();
    let rows = rows.map(|(subject, mut row)| {
        row.extend(results.iter().map(|results| results.status(op, &subject).into()));
        row
    });
    table(&headings, rows)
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
        let name = format.to_string();
        (name.clone(), vec![name, format!("{bits:.2}"), yes(in_gguf), yes(format.has_quantiser())])
    });
    matrix(&["Format", "Bits", "In GGUF", "`--quant`"], "linear", rows)
}

fn models() -> String {
    let models: Vec<_> =
        MODELS.iter().chain(&pictures::MODELS).map(|it| blueprint(&fixture(it))).collect();
    let others = ["bert", "flux.2-klein", "z-image"].map(|name| {
        (name.into(), vec![format!("`{name}`"), "yes".into(), yes(name == "z-image"), yes(false)])
    });
    let rows = architectures().map(|(model_type, gguf)| {
        let model = models.iter().find(|model| model.architecture.name == model_type);
        let model = model.unwrap_or_else(|| panic!("{model_type} has no fixture"));
        let (in_cmf, has_experts) =
            (model.cmf_arch().is_ok(), model.architecture.experts().is_some());
        let row =
            vec![format!("`{model_type}`"), format!("`{gguf}`"), yes(in_cmf), yes(has_experts)];
        (model_type.into(), row)
    });
    matrix(&["Checkpoint", "GGUF", "CMF", "Experts"], "model", rows.chain(others))
}

#[test]
fn a_cell_says_run_only_for_a_recorded_pass_and_no_failure() {
    let results = |emulated| {
        Results(json!({
            "emulated": emulated,
            "failed": [{"case": "experts/Q6_K/fast"}, {"case": "model/qwen3_moe/exact"}],
            "passed": {"linear": {"Q4_K": 2, "Q6_K": 2}, "model": {"qwen3": 2, "qwen3_moe": 1}},
        }))
    };
    for (results, op, subject, status) in [
        (results(false), "linear", "Q4_K", "run"),
        (results(true), "linear", "Q4_K", "emulated"),
        (results(false), "linear", "Q6_K", "**fails**"),
        (results(false), "linear", "Q8_0", "not run"),
        (results(false), "model", "qwen3", "run"),
        (results(false), "model", "qwen3_moe", "**fails**"),
        (Results(Value::Null), "model", "qwen3", "not run"),
    ] {
        assert_eq!(results.status(op, subject), status, "{op}/{subject}");
    }
}

#[test]
fn the_support_page_is_current() {
    let back_ends = BACK_ENDS.iter().map(|&(column, back_end)| {
        [column.into(), back_end.into()].into_iter().chain(Results::of(column).summary()).collect()
    });
    let page = format!(
        "{INTRODUCTION}\n{}\n## Formats\n\n{}\n\n{}\n## Models\n\n{}\n\n{}",
        table(&["Column", "Back end", "Device", "Kernels", "Passed", "Failed"], back_ends),
        "Each [format](formats.md) is held to a scalar f64 reference.",
        formats(),
        "A tiny seeded model of each [architecture](models.md) is held to the same reference.\n\
         The test suite also holds such models to the logits of transformers.",
        models()
    );
    let path = docs().join("support.md");
    if fs::read_to_string(&path).unwrap_or_default().replace('\r', "") != page {
        fs::write(&path, page).unwrap();
        panic!("docs/support.md was stale and has been written again; commit it");
    }
}
