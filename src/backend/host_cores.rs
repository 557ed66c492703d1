//! How many cores this process can use.

/// The physical cores, within this process's affinity and quota. A second thread on a core only competes for it.
pub(crate) fn count() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    physical().map_or(allowed, |cores| cores.clamp(1, allowed))
}

#[cfg(not(target_os = "linux"))]
fn physical() -> Option<usize> {
    Some(num_cpus::get_physical())
}

#[cfg(target_os = "linux")]
fn physical() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
    cores_among(allowed, "/sys/devices/system/cpu".as_ref())
}

/// `processors` is a list such as `0-3,8`. Those of one core list the same siblings.
#[cfg(any(test, target_os = "linux"))]
fn cores_among(processors: &str, root: &std::path::Path) -> Option<usize> {
    let mut cores = std::collections::HashSet::new();
    for range in processors.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        for processor in first.parse::<u32>().ok()?..=last.parse().ok()? {
            // The list may name processors that are offline, or that could be plugged in.
            let siblings = root.join(format!("cpu{processor}/topology/thread_siblings_list"));
            cores.extend(std::fs::read_to_string(siblings));
        }
    }
    (!cores.is_empty()).then_some(cores.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_threads_of_a_core_count_once() {
        let root = tempfile::tempdir().unwrap();
        for (processor, siblings) in ["0,2", "1,3", "0,2", "1,3", "4"].iter().enumerate() {
            let folder = root.path().join(format!("cpu{processor}/topology"));
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("thread_siblings_list"), siblings).unwrap();
        }
        let cores = ["\t0-63", "0-3", "0,2", "0-1,4", "9"].map(|processors| cores_among(processors, root.path()));
        assert_eq!(cores, [Some(3), Some(2), Some(1), Some(3), None]);
    }
}
