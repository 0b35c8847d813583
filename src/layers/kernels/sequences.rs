//! The sequences of a step, in runs that one attention call can serve.

use crate::acl::{Result, Tensor};

/// Neighbouring sequences of a flat batch.
#[derive(Clone, Copy)]
pub(in crate::layers) struct Sequences<'a> {
    pub query_lengths: &'a [usize],
    /// These count the new tokens too.
    pub kv_lengths: &'a [usize],
    /// That of the whole batch.
    table: &'a Tensor,
    first_sequence: usize,
    first_token: usize,
}

impl<'a> Sequences<'a> {
    pub fn new(query_lengths: &'a [usize], kv_lengths: &'a [usize], block_table: &'a Tensor) -> Self {
        Self { query_lengths, kv_lengths, table: block_table, first_sequence: 0, first_token: 0 }
    }

    pub fn len(self) -> usize {
        self.query_lengths.len()
    }

    /// Cuts between any two neighbours for whose numbers of tokens `go_together` is false.
    pub fn runs(self, go_together: impl Fn(usize, usize) -> bool) -> impl Iterator<Item = Self> {
        let mut rest = self;
        self.query_lengths.chunk_by(move |&a, &b| go_together(a, b)).map(move |query_lengths| {
            let (kv_lengths, later) = rest.kv_lengths.split_at(query_lengths.len());
            let run = Self { query_lengths, kv_lengths, ..rest };
            rest.kv_lengths = later;
            rest.first_sequence += run.len();
            rest.first_token += run.tokens();
            run
        })
    }

    /// The same sequences, for tensors that hold their [`rows`](Self::rows) and no others.
    pub fn alone(self) -> Self {
        Self { first_token: 0, ..self }
    }

    /// Their tokens' entries of `x`.
    pub fn rows(self, x: &Tensor) -> Result<Tensor> {
        x.narrow(0, self.first_token, self.tokens())
    }

    pub fn block_table(self) -> Result<Tensor> {
        self.table.narrow(0, self.first_sequence, self.len())
    }

    fn tokens(self) -> usize {
        self.query_lengths.iter().sum()
    }
}
