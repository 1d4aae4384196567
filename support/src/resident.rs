//! This process's resident memory. Only Linux tells.

/// The bytes under `name` in `/proc/self/status`: `RssAnon` leaves out mapped files, and `VmHWM` is
/// the peak of everything.
pub fn bytes(name: &str) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let size = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(size.strip_suffix("kB")?.trim().parse::<u64>().ok()? << 10)
}
