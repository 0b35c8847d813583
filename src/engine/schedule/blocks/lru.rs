//! The order in which idle blocks are evicted.

#[derive(Debug, Clone, Copy)]
struct Links {
    older: u32,
    newer: u32,
}

/// A ring linked through block numbers, so every operation takes constant time. One extra entry closes the ring.
#[derive(Debug)]
pub(super) struct Lru {
    links: Vec<Links>,
    end: u32,
    len: usize,
}

impl Lru {
    pub fn new(blocks: usize) -> Self {
        let end = blocks as u32;
        Self { links: vec![Links { older: end, newer: end }; blocks + 1], end, len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Adds a block that is not in the list.
    pub fn push_newest(&mut self, block: u32) {
        self.link(self.links[self.end as usize].older, block);
        self.link(block, self.end);
        self.len += 1;
    }

    /// Removes a block that is in the list.
    pub fn remove(&mut self, block: u32) {
        let Links { older, newer } = self.links[block as usize];
        self.link(older, newer);
        self.len -= 1;
    }

    pub fn pop_oldest(&mut self) -> Option<u32> {
        Some(self.links[self.end as usize].newer)
            .filter(|&block| block != self.end)
            .inspect(|&block| self.remove(block))
    }

    fn link(&mut self, older: u32, newer: u32) {
        self.links[older as usize].newer = newer;
        self.links[newer as usize].older = older;
    }
}
