//! How much memory the host can spare.

use std::fs;
use std::path::Path;

use super::pages;

/// The bytes that this process can take without swapping or exceeding a control group's limit.
pub(crate) fn available_on_host() -> usize {
    available(|path| fs::read_to_string(path).ok()).unwrap_or_else(|| {
        // SAFETY: `sysconf` has no preconditions.
        let installed_pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
        usize::try_from(installed_pages).unwrap_or(0) * pages::size() / 2
    })
}

/// Where one version of control groups keeps its figures.
struct Hierarchy {
    controller: &'static str,
    root: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` for page cache, which counts as used but gives way.
    reclaimable: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        root: "/sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        reclaimable: ["active_file", "inactive_file"],
    },
    Hierarchy {
        controller: "memory",
        root: "/sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        reclaimable: ["total_active_file", "total_inactive_file"],
    },
];

fn available(read: impl Fn(&Path) -> Option<String>) -> Option<usize> {
    let mut least = field(&read(Path::new("/proc/meminfo"))?, "MemAvailable:")?.saturating_mul(1024);
    for line in read(Path::new("/proc/self/cgroup")).unwrap_or_default().lines() {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        for hierarchy in HIERARCHIES.iter().filter(|h| controllers.split(',').any(|name| name == h.controller)) {
            // A limit on any ancestor binds too, and a container may see its own group at the root.
            for group in Path::new(group.trim_start_matches('/')).ancestors() {
                let file = |name: &str| read(&Path::new(hierarchy.root).join(group).join(name));
                let number = |name| file(name)?.trim().parse::<usize>().ok();
                let Some(limit) = number(hierarchy.limit) else { continue };
                let stat = file("memory.stat").unwrap_or_default();
                let reclaimable = hierarchy.reclaimable.iter().filter_map(|name| field(&stat, name)).sum();
                let used = number(hierarchy.usage).unwrap_or(0).saturating_sub(reclaimable);
                least = least.min(limit.saturating_sub(used));
            }
        }
    }
    Some(least)
}

fn field(text: &str, name: &str) -> Option<usize> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_files(files: &[(&str, &str)]) -> Option<usize> {
        let meminfo = [("/proc/meminfo", "MemTotal: 900 kB\nMemAvailable:   100 kB\n")];
        available(|path| Some(files.iter().chain(&meminfo).find(|(name, _)| Path::new(name) == path)?.1.to_string()))
    }

    #[test]
    fn without_a_limit_it_is_what_the_kernel_calls_available() {
        let files = [("/proc/self/cgroup", "0::/a\n"), ("/sys/fs/cgroup/a/memory.max", "max\n")];
        assert_eq!(with_files(&files), Some(102_400));
    }

    #[test]
    fn an_ancestors_limit_binds_and_page_cache_gives_way() {
        let files = [
            ("/proc/self/cgroup", "0::/a/b\n"),
            ("/sys/fs/cgroup/a/b/memory.max", "max\n"),
            ("/sys/fs/cgroup/a/memory.max", "5000\n"),
            ("/sys/fs/cgroup/a/memory.current", "4000\n"),
            ("/sys/fs/cgroup/a/memory.stat", "anon 1000\ninactive_file 2500\nactive_file 500\n"),
        ];
        assert_eq!(with_files(&files), Some(4000));
    }

    #[test]
    fn a_version_1_container_sees_its_group_at_the_root() {
        let files = [
            ("/proc/self/cgroup", "5:cpu,cpuacct:/docker/x\n4:memory:/docker/x\n"),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n"),
            ("/sys/fs/cgroup/memory/memory.usage_in_bytes", "1500\n"),
        ];
        assert_eq!(with_files(&files), Some(3500));
    }
}
