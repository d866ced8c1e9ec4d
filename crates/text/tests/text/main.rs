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
    let corpus = std::env::var_os("QUANTMILL_CORPUS");
    if corpus.is_none() {
        let _ = writeln!(std::io::stderr(), "SKIPPED: QUANTMILL_CORPUS is unset ({folder})");
    }
    Some(PathBuf::from(corpus?).join(folder))
}
