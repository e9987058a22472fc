//! Defaults that depend on the machine.

use std::fs;
use std::path::Path;

/// Half of what the machine has, or of what this process's cgroup allows.
pub(super) fn half_of_memory() -> Option<usize> {
    let machine: Option<u128> = cfg_select! {
        target_os = "linux" => Some(rustix::system::sysinfo()).map(|it| u128::from(it.totalram) * u128::from(it.mem_unit)),
        _ => None,
    };
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let bytes = machine?.min(cgroup_limit(Path::new("/sys/fs/cgroup"), &cgroups).unwrap_or(u128::MAX));
    Some(usable(bytes) / 2)
}

/// A 32-bit process can count on only 2 GiB of addresses, however much memory the machine has.
fn usable(bytes: u128) -> usize {
    isize::try_from(bytes).unwrap_or(isize::MAX).cast_unsigned()
}

/// The lowest limit of the process's cgroup and those above it. `cgroups` has lines of `ID:CONTROLLERS:PATH`.
fn cgroup_limit(root: &Path, cgroups: &str) -> Option<u128> {
    let limits = cgroups.lines().filter_map(|line| {
        let (mount, file, cgroup) = match line.split_once(':')?.1.split_once(":/")? {
            ("", cgroup) => (root.into(), "memory.max", cgroup),
            ("memory", cgroup) => (root.join("memory"), "memory.limit_in_bytes", cgroup),
            _ => return None,
        };
        let limit = |cgroup| fs::read_to_string(mount.join(cgroup).join(file)).ok()?.trim().parse().ok();
        Path::new(cgroup).ancestors().filter_map(limit).min()
    });
    limits.min()
}

/// The first half of a bridge's default client identifier.
pub(super) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_beyond_half_of_the_address_space_does_not_count() {
        let addresses = 1 << usize::BITS;
        assert_eq!(
            [1 << 29, addresses / 4 * 3, addresses * 2].map(usable),
            [1 << 29, usize::MAX / 2, usize::MAX / 2]
        );
    }

    #[test]
    fn the_lowest_limit_above_the_process_counts_in_both_versions_of_cgroups() {
        let root = tempfile::tempdir().unwrap();
        let v2 = [("a/memory.max", "500"), ("a/b/memory.max", "max"), ("a/b/c/memory.max", "700")];
        for (file, limit) in v2.into_iter().chain([("memory/memory.limit_in_bytes", "300")]) {
            fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            fs::write(root.path().join(file), format!("{limit}\n")).unwrap();
        }
        let limits =
            ["0::/a/b/c", "0::/", "5:cpu:/a\n4:memory:/docker/1"].map(|it| cgroup_limit(root.path(), it));
        assert_eq!(limits, [Some(500), None, Some(300)]);
    }
}
