//! Zeroed pages that are committed when first written, and ways for threads to share them.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;
use std::sync::{Arc, Mutex, Weak};

use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};
use quantmill_graph::{Error, Result};

use crate::thread_pool::lock;

/// The largest size of an ordinary page on any system.
const LARGEST_PAGE: usize = 64 << 10;

/// Part of an anonymous mapping, aligned to a cache line at least.
pub struct HostBuffer {
    map: Arc<MmapRaw>,
    start: usize,
    len: usize,
}

/// A bump allocator that packs weights together on huge pages, where the system has them. Huge
/// pages avoid a TLB miss every 4 KiB while weights are streamed, and most weights are too small to
/// fill their own.
#[derive(Default)]
pub struct Arena {
    /// The mapping in use, and its free part.
    open: Mutex<(Weak<MmapRaw>, Range<usize>)>,
}

impl Arena {
    const HUGE_PAGE: usize = 2 << 20;
    const MAPPING: usize = 256 << 20;

    /// An allocation of at least this size shares no page with another.
    pub const OWN_PAGES_FROM: usize = 2 << 20;

    /// Reserves `len` bytes of zeros; `what` is for the error.
    pub fn take(&self, what: &str, len: usize) -> Result<HostBuffer> {
        if !cfg!(target_os = "linux") {
            return HostBuffer::zeroed(what, len);
        }
        let (open, free) = &mut *lock(&self.open);
        let alignment = if len >= Self::OWN_PAGES_FROM { LARGEST_PAGE } else { 64 };
        let map = match open.upgrade() {
            Some(map) if len.saturating_add(2 * alignment) <= free.len() => map,
            _ => {
                let slack = Self::MAPPING.saturating_sub(len) + Self::HUGE_PAGE + LARGEST_PAGE;
                let map = map(what, len, slack)?;
                // This is only a hint. If it fails, ordinary pages are used.
                #[cfg(target_os = "linux")]
                let _ = map.advise(memmap2::Advice::HugePage);
                let address = map.as_ptr().addr();
                *free = address.next_multiple_of(Self::HUGE_PAGE) - address..map.len();
                *open = Arc::downgrade(&map);
                map
            }
        };
        let address = map.as_ptr().addr();
        let start = (address + free.start).next_multiple_of(alignment) - address;
        free.start = start + len.next_multiple_of(alignment);
        Ok(HostBuffer { map, start, len })
    }
}

/// Returns its pages to the system, even if other allocations keep the mapping alive.
#[cfg(target_os = "linux")]
impl Drop for HostBuffer {
    fn drop(&mut self) {
        let address = self.start::<u8>().addr();
        let skipped = address.next_multiple_of(LARGEST_PAGE) - address;
        let len = self.len.saturating_sub(skipped) / LARGEST_PAGE * LARGEST_PAGE;
        if len > 0 {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: these are whole pages of this memory alone, which is never used again.
            let _ = unsafe { self.map.unchecked_advise_range(advice, self.start + skipped, len) };
        }
    }
}

impl HostBuffer {
    /// Reserves `len` bytes; `what` is for the error.
    pub fn zeroed(what: &str, len: usize) -> Result<Self> {
        Ok(Self { map: map(what, len, 0)?, start: 0, len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn as_slice<T: Pod>(&self) -> &[T] {
        // SAFETY: the range is mapped, aligned and initialised, and any bits are a `T`.
        unsafe { slice::from_raw_parts(self.start(), self.len / size_of::<T>()) }
    }

    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: `self` is borrowed exclusively.
        unsafe { self.as_mut_slice_unchecked() }
    }

    /// # Safety
    /// Nothing else may use this memory while the slice lives.
    #[allow(clippy::mut_from_ref, reason = "the caller vouches for exclusive access")]
    pub unsafe fn as_mut_slice_unchecked<T: Pod>(&self) -> &mut [T] {
        // SAFETY: as in `as_slice`, and the caller rules out other uses.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len / size_of::<T>()) }
    }

    /// Splits off consecutive slices of these lengths, from the start of the memory.
    pub fn split<T: Pod, const N: usize>(&mut self, lengths: [usize; N]) -> [&mut [T]; N] {
        let mut rest = self.as_mut_slice();
        lengths.map(|length| rest.split_off_mut(..length).expect("scratch has room for every part"))
    }

    fn start<T>(&self) -> *mut T {
        self.map.as_mut_ptr().wrapping_add(self.start).cast()
    }
}

fn map(what: &str, len: usize, slack: usize) -> Result<Arc<MmapRaw>> {
    let refused = |_| Error::out_of_memory("cpu", what, len, crate::host::free_memory());
    MmapMut::map_anon(len.max(1).saturating_add(slack))
        .map(|map| Arc::new(map.into()))
        .map_err(refused)
}

/// A slice that several threads write at once, each its own elements.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: callers vouch that exclusive slices overlap no others, and shared ones need `T: Sync`.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other part that is in use may overlap this one.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "the caller vouches for exclusive access")]
    pub unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range lies within the borrowed slice, and the caller rules out overlap.
        unsafe { slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// A part that several threads may read at once.
    ///
    /// # Safety
    /// No [`Self::part`] that is in use may overlap this one.
    #[inline(always)]
    pub unsafe fn shared_part(&self, range: Range<usize>) -> &[T]
    where
        T: Sync,
    {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range lies within the borrowed slice, and the caller rules out writers.
        unsafe { slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn dropped_memory_is_given_back_and_its_neighbours_are_kept() {
        let arena = Arena::default();
        let [before, dropped, after] = [100, 1 << 20, 100].map(|len| {
            let mut memory = arena.take("a test", len).unwrap();
            assert!(memory.as_slice::<u8>().iter().all(|&byte| byte == 0));
            memory.as_mut_slice().fill(1_u8);
            memory
        });
        let (map, start, len) = (Arc::clone(&dropped.map), dropped.start, dropped.len);
        drop(dropped);
        assert_eq!(HostBuffer { map, start, len }.as_slice::<u8>()[len / 2], 0);
        assert_eq!([before.as_slice::<u8>(), after.as_slice()], [[1; 100]; 2]);
    }
}
