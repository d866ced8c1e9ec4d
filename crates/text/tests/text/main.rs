//! Tokenizers and templates against outside references.

mod templates;
mod tokenizers;
mod vocabularies;

use std::io::Write;
use std::path::PathBuf;

/// A folder of the public test files, or a visible skip.
fn corpus(folder: &str) -> Option<PathBuf> {
    let corpus = std::env::var_os("QUANTMILL_CORPUS");
    if corpus.is_none() {
        writeln!(std::io::stderr(), "skipped: QUANTMILL_CORPUS is unset ({folder})").unwrap();
    }
    Some(PathBuf::from(corpus?).join(folder))
}
