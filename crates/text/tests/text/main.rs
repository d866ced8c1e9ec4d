//! Tokenizers and templates against outside references.

mod cases;
mod constraints;
mod folders;
mod grammars;
mod harness;
mod histories;
mod prompts;
mod replies;
mod stops;
mod syntaxes;
mod templates;
mod tokenizers;
mod vocabularies;

use std::io::Write;
use std::path::PathBuf;

/// A folder of the public test files, or a visible skip.
fn corpus(folder: &str) -> Option<PathBuf> {
    Some(outside("QUANTMILL_CORPUS", folder)?.join(folder))
}

/// The folder that a variable names, or a visible skip.
fn outside(variable: &str, purpose: &str) -> Option<PathBuf> {
    let folder = std::env::var_os(variable);
    if folder.is_none() {
        let _ = writeln!(std::io::stderr(), "SKIPPED: {variable} is unset ({purpose})");
    }
    folder.map(PathBuf::from)
}
