//! What a sequence holds of the cache, and the calls through which the scheduler gets it, whatever the layers keep.

use std::ops::Range;

use super::{BlockPool, BlockTable, Salt};

/// One sequence's share of the cache. It is empty until it is admitted, and again once it is released.
#[derive(Debug, Default)]
pub(crate) struct Lease {
    table: BlockTable,
}

impl Lease {
    pub fn salted(salt: Option<Salt>) -> Self {
        Self { table: BlockTable::salted(salt) }
    }

    pub fn blocks(&self) -> &[u32] {
        self.table.blocks()
    }
}

/// Gives out leases on one cache.
#[derive(Debug)]
pub(crate) struct CacheManager {
    pool: BlockPool,
}

impl CacheManager {
    pub fn new(pool: BlockPool) -> Self {
        Self { pool }
    }

    pub fn pool(&self) -> &BlockPool {
        &self.pool
    }

    /// Forgets every prefix. No lease may be in use.
    pub fn clear(&mut self) {
        self.pool.clear();
    }

    /// The most tokens that `lease` could grow to hold now.
    pub fn reach(&self, lease: &Lease) -> usize {
        self.pool.reach(&lease.table)
    }

    /// Starts an empty lease for `tokens`, and returns how many of them it holds already. `None` if they do not all fit,
    /// or if one of the `running` sequences is computing a prefix that is worth the wait.
    pub fn admit<'a>(
        &mut self,
        lease: &mut Lease,
        tokens: &[u32],
        reuses_prefix: bool,
        mut running: impl Iterator<Item = (&'a Lease, &'a [u32])>,
    ) -> Option<usize> {
        if tokens.len() > self.reach(lease) {
            return None;
        }
        if !reuses_prefix {
            return Some(0);
        }
        // The last token is always run, since its logits are not cached.
        let reusable = &tokens[..tokens.len() - 1];
        let reused = self.pool.share_prefix(&mut lease.table, reusable);
        if running
            .any(|(other, tokens)| self.pool.have_same_next_block((&lease.table, reusable), (&other.table, tokens)))
        {
            self.pool.shrink(&mut lease.table, 0);
            return None;
        }
        Some(reused)
    }

    /// Extends `lease` to hold `tokens` tokens, which must be within its [`reach`](Self::reach).
    pub fn grow(&mut self, lease: &mut Lease, tokens: usize) {
        self.pool.grow(&mut lease.table, tokens);
    }

    /// Records that the next step runs these `positions`, which follow those planned before.
    pub fn plan(&mut self, lease: &mut Lease, positions: Range<usize>) {
        self.grow(lease, positions.end);
    }

    /// The longest draft that could follow `tokens` tokens.
    pub fn draft_room(&self, lease: &Lease, tokens: usize) -> usize {
        self.reach(lease) - tokens
    }

    /// Adds `count` guesses, within the [`draft_room`](Self::draft_room), to the step that was planned up to `tokens`.
    pub fn plan_draft(&mut self, lease: &mut Lease, tokens: usize, count: usize) {
        self.grow(lease, tokens + count);
    }

    /// Takes back the guesses after the first `tokens` tokens. It must come before the lease's next step is planned.
    pub fn roll_back(&mut self, lease: &mut Lease, tokens: usize) {
        // The rejected rows stay in the cache, past the sequence's end, until later steps overwrite them.
        self.pool.shrink(&mut lease.table, tokens);
    }

    /// Lets other sequences find what `lease` holds of the `computed` tokens.
    pub fn commit(&mut self, lease: &mut Lease, computed: &[u32]) {
        self.pool.publish(&mut lease.table, computed);
    }

    /// Empties `lease`. `ran` are the tokens that the steps launched so far have run or will run, as far as that is sure.
    pub fn release(&mut self, lease: &mut Lease, _ran: &[u32]) {
        self.pool.shrink(&mut lease.table, 0);
    }
}
