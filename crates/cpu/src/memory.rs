//! Zeroed pages that are committed when first written, and ways for threads to share them.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};
use quantmill_graph::{Error, Result};

/// An anonymous mapping. It starts on a page, so it is aligned for any type.
pub struct Memory {
    map: MmapRaw,
    start: usize,
    len: usize,
}

impl Memory {
    /// Reserves `len` bytes; `what` is for the error.
    pub fn zeroed(what: &str, len: usize) -> Result<Self> {
        Ok(Self { map: map(what, len, 0)?, start: 0, len })
    }

    /// The same for bytes that will all be written and then streamed. Huge pages spare those
    /// streams a page walk every 4 KiB.
    pub fn dense(what: &str, len: usize) -> Result<Self> {
        const HUGE_PAGE: usize = 2 << 20;
        if !cfg!(target_os = "linux") || len < HUGE_PAGE {
            return Self::zeroed(what, len);
        }
        let map = map(what, len, HUGE_PAGE)?;
        let start = map.as_ptr().addr().next_multiple_of(HUGE_PAGE) - map.as_ptr().addr();
        // Only advice: without it the same pages are merely smaller.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, start, len - len % HUGE_PAGE);
        Ok(Self { map, start, len })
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

    /// Divides its start into slices of these lengths.
    pub fn carve<T: Pod, const N: usize>(&mut self, lengths: [usize; N]) -> [&mut [T]; N] {
        let mut rest = self.as_mut_slice();
        lengths.map(|length| rest.split_off_mut(..length).expect("scratch has room for every part"))
    }

    fn start<T>(&self) -> *mut T {
        self.map.as_mut_ptr().wrapping_add(self.start).cast()
    }
}

fn map(what: &str, len: usize, slack: usize) -> Result<MmapRaw> {
    let refused = |_| Error::OutOfMemory { device: "cpu".into(), what: what.into(), bytes: len };
    MmapMut::map_anon(len.max(1).saturating_add(slack)).map(MmapRaw::from).map_err(refused)
}

/// A slice that several threads write at once, each its own elements.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it only hands out exclusive slices, whose disjointness callers vouch for.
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
}
