//! Buffers between pages that fault.

const PAGE: usize = 4096;
/// Address space on each side that no access may touch.
const GUARD: usize = 16 << 20;
/// A NaN in every float type, and an id that is out of range.
const POISON: u8 = 0xff;

/// Starts on a multiple of 16 bytes, and ends as near to its guard as that allows. The rest of its
/// pages hold poison.
pub struct Guarded {
    /// The first of the pages that can be read.
    pages: *mut u8,
    page_bytes: usize,
    len: usize,
}

impl Guarded {
    pub fn poisoned(len: usize) -> Self {
        Self::new(len, |bytes| bytes.fill(POISON))
    }

    pub fn copy(source: &[u8]) -> Self {
        Self::new(source.len(), |bytes| bytes.copy_from_slice(source))
    }

    fn new(len: usize, fill: impl FnOnce(&mut [u8])) -> Self {
        let page_bytes = len.next_multiple_of(PAGE);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping aliases nothing.
        let start = unsafe {
            libc::mmap(std::ptr::null_mut(), page_bytes + 2 * GUARD, libc::PROT_NONE, flags, -1, 0)
        };
        assert_ne!(start, libc::MAP_FAILED, "cannot map {len} bytes");
        let buffer = Self { pages: start.cast::<u8>().wrapping_add(GUARD), page_bytes, len };
        buffer.set_writable(true);
        // SAFETY: these pages are mapped and writable, and nothing else refers to them.
        let pages = unsafe { std::slice::from_raw_parts_mut(buffer.pages, page_bytes) };
        let (before, rest) = pages.split_at_mut(buffer.start());
        let (bytes, after) = rest.split_at_mut(len);
        before.fill(POISON);
        fill(bytes);
        after.fill(POISON);
        buffer
    }

    fn start(&self) -> usize {
        self.page_bytes - self.len.next_multiple_of(16)
    }

    fn pages(&self) -> &[u8] {
        // SAFETY: these pages are always readable, and kernels write only during a launch, when no
        // borrow of them is held.
        unsafe { std::slice::from_raw_parts(self.pages, self.page_bytes) }
    }

    pub fn address(&self) -> usize {
        self.pages.expose_provenance() + self.start()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.pages()[self.start()..][..self.len]
    }

    pub fn set_writable(&self, writable: bool) {
        let protection = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
        // SAFETY: the range lies in this buffer's own mapping, and stays readable.
        let status = unsafe { libc::mprotect(self.pages.cast(), self.page_bytes, protection) };
        assert_eq!(status, 0, "cannot protect {} bytes", self.len);
    }

    pub fn margins_are_intact(&self) -> bool {
        let (before, rest) = self.pages().split_at(self.start());
        [before, &rest[self.len..]].iter().all(|margin| **margin == [POISON; PAGE][..margin.len()])
    }

    /// How a faulting `address` relates to this buffer, if it is near.
    pub fn locate(&self, address: usize) -> Option<String> {
        let offset = address.wrapping_sub(self.address()) as isize;
        if !(-(GUARD as isize)..(self.len + GUARD) as isize).contains(&offset) {
            return None;
        }
        let inside = (0..self.len as isize).contains(&offset);
        Some(format!(
            "at byte {offset} of the {}{} bytes of",
            self.len,
            if inside { " read-only" } else { "" }
        ))
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping that `new` made, and no borrow of it is left.
        unsafe { libc::munmap(self.pages.wrapping_sub(GUARD).cast(), self.page_bytes + 2 * GUARD) };
    }
}
