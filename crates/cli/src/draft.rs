//! Files that appear whole or not at all.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once, PoisonError};

use anyhow::{Context, Result};

/// What a shell reports for Ctrl-C.
const INTERRUPTED: i32 = 130;

/// The file that is being written, for the handler of signals to remove.
static UNFINISHED: Mutex<Option<PathBuf>> = Mutex::new(None);

/// Writes under a temporary name, which becomes `path` once `fill` has succeeded. After an error or
/// Ctrl-C, `path` is as it was and nothing else is left.
pub fn write_whole(
    path: &Path,
    fill: impl FnOnce(&mut BufWriter<File>) -> Result<()>,
) -> Result<()> {
    let draft = path.with_added_extension(format!("{}.partial", std::process::id()));
    let write = || {
        let mut file = BufWriter::new(begin(&draft)?);
        fill(&mut file)?;
        file.into_inner().map_err(|error| error.into_error())?.sync_all()?;
        anyhow::Ok(fs::rename(&draft, path)?)
    };
    let written = write();
    discard(&mut UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner));
    written.with_context(|| format!("cannot write {}", path.display()))
}

fn begin(draft: &Path) -> Result<File> {
    static HANDLER: Once = Once::new();
    // Without a handler the work is still right, and an interruption leaves the temporary name.
    HANDLER.call_once(|| {
        drop(ctrlc::set_handler(|| {
            let mut unfinished = UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner);
            discard(&mut unfinished);
            std::process::exit(INTERRUPTED);
        }));
    });
    let mut unfinished = UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner);
    Ok(File::create(unfinished.insert(draft.into()))?)
}

fn discard(unfinished: &mut Option<PathBuf>) {
    // After a rename it is not there.
    drop(unfinished.take().map(fs::remove_file));
}
