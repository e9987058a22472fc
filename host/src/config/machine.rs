//! Defaults that depend on the machine.

use std::sync::LazyLock;

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// Half of what the machine has, or of what this process's cgroup allows.
pub(super) fn half_of_memory() -> Option<usize> {
    static TOTAL: LazyLock<Option<u64>> = LazyLock::new(total_memory);
    TOTAL.filter(|&bytes| bytes > 0).map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX) / 2)
}

fn total_memory() -> Option<u64> {
    let (mut system, pid) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let cgroup = system.process(pid).and_then(|process| process.cgroup_limits());
    Some(cgroup.map_or(system.total_memory(), |limits| limits.total_memory))
}

/// The first half of a bridge's default client identifier.
pub(super) fn host_name() -> String {
    System::host_name().unwrap_or_else(|_| "localhost".into())
}
