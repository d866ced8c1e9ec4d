//! A file in which a back end keeps compiled kernels: a checksum, then the bytes.
//!
//! Drivers do not validate those bytes, hence the checksum. The file is replaced atomically, so
//! processes can share it; the last to write wins.

use std::hash::{DefaultHasher, Hasher};
use std::path::Path;
use std::{fs, io};

/// A driver's cache only grows, so one past this size is started afresh.
const MAX_BYTES: u64 = 64 << 20;

/// The bytes, if they are as they were written.
pub fn read(path: &Path) -> Option<Vec<u8>> {
    fs::metadata(path).ok().filter(|file| file.len() <= MAX_BYTES)?;
    let bytes = fs::read(path).ok()?;
    let (sum, data) = bytes.split_first_chunk()?;
    (*sum == checksum(data)).then(|| data.into())
}

/// Replaces the file, and makes its folder if need be.
pub fn write(path: &Path, data: &[u8]) -> io::Result<()> {
    // A random suffix, because containers that share a volume can have the same process id.
    let temporary = path.with_added_extension(format!("{:016x}", fastrand::u64(..)));
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(&temporary, [&checksum(data), data].concat())
        .and_then(|()| fs::rename(&temporary, path))
        .inspect_err(|_| _ = fs::remove_file(&temporary))
}

/// Another release of Rust may hash differently, which only costs one recompilation.
fn checksum(data: &[u8]) -> [u8; 8] {
    let mut hasher = DefaultHasher::new();
    hasher.write(data);
    hasher.finish().to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_changed_or_missing_byte_reaches_the_driver() {
        let folder = tempfile::tempdir().unwrap();
        let (path, data) = (folder.path().join("new/cache"), Vec::from_iter(0..40));
        write(&path, &data).unwrap();
        assert_eq!(read(&path), Some(data));
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 1;
            for damaged in [&changed, &whole[..at]] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(read(&path), None, "at byte {at}");
            }
        }
    }

    #[cfg(unix)]
    #[test]
    fn writers_that_share_a_file_only_ever_read_a_whole_one() {
        let folder = tempfile::tempdir().unwrap();
        let (path, contents) = (&folder.path().join("cache"), &[vec![1; 90_000], vec![2; 50_000]]);
        std::thread::scope(|scope| {
            for own in contents {
                scope.spawn(move || {
                    for _ in 0..50 {
                        write(path, own).unwrap();
                        assert!(contents.contains(&read(path).unwrap()));
                    }
                });
            }
        });
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
