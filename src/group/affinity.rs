//! Keeps a rank's thread on cores of its own near its card. A collective waits for the slowest rank, so one thread that
//! is moved to a far memory node, or behind another's, holds up all.

use std::process::{Command, Stdio};
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use crate::acl::Device;

/// Threads that CANN starts from a rank's thread inherit its cores. With fewer, they would crowd it.
const FEWEST_CORES: usize = 4;
/// Far above any core's number.
const MAX_CORE: usize = 1 << 16;
const PATIENCE_WITH_NPU_SMI: Duration = Duration::from_secs(10);

/// The cores for one rank's thread. With none, the thread is left alone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cores(Vec<usize>);

impl Cores {
    /// The card's share of the cores that are near it and that the calling thread may use. The CPU device gets none.
    pub fn near(device: &Device) -> Self {
        if !device.is_card() {
            return Self::default();
        }
        let visible = std::env::var("ASCEND_RT_VISIBLE_DEVICES").unwrap_or_default();
        let cores = Self::share(topology(), card_number(device.index(), &visible), &os::allowed());
        match &cores.0[..] {
            [] => tracing::debug!("{device}: its thread is not pinned, as too few cores are known to be near"),
            cores => tracing::debug!("{device}: its thread is pinned to cores {cores:?}"),
        }
        cores
    }

    /// Cards that are near the same cores divide them, whichever process drives each. `table` is what
    /// `npu-smi info -t topo` prints, and `card` counts its rows.
    fn share(table: &str, card: usize, allowed: &[usize]) -> Self {
        let cards: Vec<_> = table.lines().filter_map(cores_of_row).collect();
        let Some(near) = cards.get(card) else { return Self::default() };
        let is_near = |core: &usize| near.as_ref().is_none_or(|near| near.contains(core));
        let usable: Vec<usize> = allowed.iter().copied().filter(is_near).collect();
        let sharing = |cards: &[Option<Vec<usize>>]| cards.iter().filter(|other| *other == near).count();
        match usable.len() / sharing(&cards) {
            ..FEWEST_CORES => Self::default(),
            each => Self(usable[each * sharing(&cards[..card])..][..each].into()),
        }
    }

    /// Holds the calling thread to them until the result is dropped.
    #[must_use]
    pub fn pin(&self) -> Pinned {
        let before = if self.0.is_empty() { Vec::new() } else { os::allowed() };
        os::restrict(&self.0);
        Pinned(before)
    }
}

/// Gives the thread back the cores that it had, since it may be the caller's.
pub(crate) struct Pinned(Vec<usize>);

impl Drop for Pinned {
    fn drop(&mut self) {
        os::restrict(&self.0);
    }
}

/// A card's place among all that the driver shows, from its number among the `visible` ones.
fn card_number(index: usize, visible: &str) -> usize {
    visible.split(',').nth(index).and_then(|number| number.trim().parse().ok()).unwrap_or(index)
}

/// `None` unless the line is a card's, which has an X in its own column. Inside, `None` if the line names no cores.
fn cores_of_row(line: &str) -> Option<Option<Vec<usize>>> {
    let mut words = line.split_whitespace();
    let is_card = !words.next()?.starts_with("NIC") && words.clone().any(|word| word == "X");
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(MAX_CORE))
    };
    let ranges = words.last()?.split(',').map(range).collect::<Option<Vec<_>>>();
    is_card.then(|| ranges.map(|ranges| ranges.into_iter().flatten().collect()))
}

/// The runtime has no call that tells where a card is. Empty if `npu-smi` is missing, or hangs on a sick driver.
fn topology() -> &'static str {
    static TABLE: OnceLock<String> = OnceLock::new();
    TABLE.get_or_init(|| {
        let (sender, receiver) = mpsc::channel();
        let run = || Command::new("npu-smi").args(["info", "-t", "topo"]).stdin(Stdio::null()).output();
        drop(thread::Builder::new().spawn(move || drop(sender.send(run()))));
        let output = receiver.recv_timeout(PATIENCE_WITH_NPU_SMI).ok().and_then(Result::ok);
        output.map(|output| String::from_utf8_lossy(&output.stdout).into()).unwrap_or_default()
    })
}

#[cfg(target_os = "linux")]
mod os {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    /// What `taskset`, `numactl` and the cgroup's cpuset leave to this thread.
    pub fn allowed() -> Vec<usize> {
        let Ok(set) = sched_getaffinity(None) else { return Vec::new() };
        (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect()
    }

    /// `cores` are among those that [`allowed`] gave. None changes nothing.
    pub fn restrict(cores: &[usize]) {
        let mut set = CpuSet::new();
        cores.iter().for_each(|&core| set.set(core));
        if let Some(Err(error)) = (!cores.is_empty()).then(|| sched_setaffinity(None, &set)) {
            tracing::debug!("the thread cannot be moved to cores {cores:?}: {error}");
        }
    }
}

/// CANN runs on Linux alone.
#[cfg(not(target_os = "linux"))]
mod os {
    pub fn allowed() -> Vec<usize> {
        Vec::new()
    }

    pub fn restrict(_: &[usize]) {}
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::acl::DeviceSpec;

    /// In the form that an Atlas 800I A2 prints.
    const TABLE: &str = "\t   NPU4       NPU5       NPU6       NPU7       CPU Affinity
NPU4       X          HCCS       HCCS       HCCS       144-167
NPU5       HCCS       X          HCCS       HCCS       0-3,8-11
NPU6       HCCS       HCCS       X          HCCS       144-167
NPU7       HCCS       HCCS       HCCS       X          48-71

Legend:

  X    = Self
";

    fn share(table: &str, card: usize, allowed: impl IntoIterator<Item = usize>) -> Vec<usize> {
        Cores::share(table, card, &Vec::from_iter(allowed)).0
    }

    #[test]
    fn cards_that_are_near_the_same_cores_divide_them() {
        assert_eq!(share(TABLE, 0, 0..192), Vec::from_iter(144..156));
        assert_eq!(share(TABLE, 2, 0..192), Vec::from_iter(156..168));
        assert_eq!(share(TABLE, 1, 0..192), [0, 1, 2, 3, 8, 9, 10, 11]);
        let unplaced = "  NPU0 NPU1 NIC0\nNPU0 X SIO NA\nNPU1 SIO X NA\nNIC0 NA NA X";
        assert_eq!(share(unplaced, 1, 0..16), Vec::from_iter(8..16));
        assert_eq!([card_number(1, "2,3"), card_number(1, "")], [3, 1]);
    }

    #[test]
    fn a_thread_never_gets_a_core_that_it_was_denied_or_too_few() {
        assert_eq!(share(TABLE, 2, 100..154), Vec::from_iter(149..154));
        for (table, card, allowed) in [(TABLE, 0, 0..96), (TABLE, 0, 0..150), (TABLE, 4, 0..192), ("", 0, 0..192)] {
            assert_eq!(share(table, card, allowed), [0usize; 0]);
        }
        assert_eq!(Cores::near(&Device::open(DeviceSpec::Cpu).unwrap()), Cores::default());
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_pinned_thread_gets_its_cores_back() {
        let before = os::allowed();
        let last = vec![*before.last().unwrap()];
        let pinned = Cores(last.clone()).pin();
        drop(Cores::default().pin());
        assert_eq!(os::allowed(), last);
        drop(pinned);
        assert_eq!(os::allowed(), before);
    }
}
