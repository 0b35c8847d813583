//! Chooses a request's replica: among those that are not much busier than the idlest, the one that was sent the
//! longest start of its prompt.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::mem;

use crate::engine::schedule::Salt;
use crate::model::BLOCK_SIZE;

/// For a cached prefix's sake, a replica may have this many more open requests than the idlest, and a quarter on top.
const SLACK: usize = 4;

/// How busy a replica is.
#[derive(Debug, Clone, Copy)]
pub(super) struct Load {
    pub replica: usize,
    pub open: usize,
    pub max_batch: usize,
}

#[derive(Debug)]
pub(super) struct Router {
    hasher: RandomState,
    histories: Vec<History>,
    requests: u64,
}

/// A guess at a replica's prefix cache: hashes of the prefixes lately sent to it, one for each block. A wrong guess costs
/// only time.
#[derive(Debug, Default)]
struct History {
    blocks: usize,
    recent: HashSet<u64>,
    /// What `recent` held when it last grew as large as the cache.
    older: HashSet<u64>,
    last_request: u64,
}

impl Router {
    /// For replicas whose caches have these numbers of blocks.
    pub fn new(blocks: impl Iterator<Item = usize>) -> Self {
        let histories = blocks.map(|blocks| History { blocks, ..History::default() }).collect();
        Self { hasher: RandomState::new(), histories, requests: 0 }
    }

    /// One of the replicas in `loads`, unless there is none.
    pub fn choose(&mut self, loads: &[Load], prompt: &[u32], salt: Option<Salt>) -> Option<usize> {
        let least = loads.iter().map(|load| load.open).min()?;
        let mut hash = self.hasher.hash_one(salt);
        let chain = |block: &[u32]| {
            hash = self.hasher.hash_one((hash, block));
            hash
        };
        let prefixes: Vec<_> = prompt.chunks_exact(BLOCK_SIZE).map(chain).collect();

        // No prefix is worth waiting in one queue while another replica could start at once.
        let starts_as_soon = |load: &Load| load.open < load.max_batch || least >= load.max_batch;
        let candidates = loads.iter().filter(|load| load.open <= least + SLACK + least / 4 && starts_as_soon(load));
        let chosen = candidates.min_by_key(|load| {
            let history = &self.histories[load.replica];
            let cached = prefixes.iter().take_while(|prefix| history.has(prefix)).count();
            (prefixes.len() - cached, load.open, history.last_request)
        });
        let replica = chosen?.replica;
        self.requests += 1;
        self.histories[replica].record(prefixes, self.requests);
        Some(replica)
    }
}

impl History {
    fn has(&self, prefix: &u64) -> bool {
        self.recent.contains(prefix) || self.older.contains(prefix)
    }

    fn record(&mut self, prefixes: Vec<u64>, request: u64) {
        if self.recent.len() >= self.blocks {
            self.older = mem::take(&mut self.recent);
        }
        self.recent.extend(prefixes);
        self.last_request = request;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(router: &mut Router, open: [usize; 2], max_batch: usize, token: u32, salt: Option<Salt>) -> usize {
        let loads = [0, 1].map(|replica| Load { replica, open: open[replica], max_batch });
        router.choose(&loads, &[token; 2 * BLOCK_SIZE], salt).unwrap()
    }

    #[test]
    fn a_prefix_holds_a_request_until_its_replica_is_much_busier() {
        for (open, max_batch, salt, expected) in [
            ([0, 0], 64, None, 0),
            ([4, 0], 64, None, 0),
            ([5, 0], 64, None, 1),
            ([54, 40], 64, None, 0),
            ([2, 1], 2, None, 1),
            ([3, 2], 2, None, 0),
            ([1, 0], 64, Some([1; 8]), 1),
        ] {
            let mut router = Router::new([8, 8].into_iter());
            assert_eq!(choose(&mut router, [0, 0], max_batch, 7, None), 0);
            assert_eq!(choose(&mut router, open, max_batch, 7, salt), expected, "{open:?} of {max_batch}");
        }
    }

    #[test]
    fn new_prompts_take_turns_and_old_ones_are_forgotten() {
        let mut router = Router::new([4, 4].into_iter());
        for token in 0..40 {
            assert_eq!(choose(&mut router, [0, 0], 8, token, None), token as usize % 2);
        }
        assert_eq!(choose(&mut router, [1, 0], 8, 38, None), 0);
        assert_eq!(choose(&mut router, [1, 0], 8, 0, None), 1);
    }
}
