//! One forward pass's inputs on the device, and the taps on its intermediates.

mod backdrop;
mod batch;
mod cache;
mod mirror;
mod passes;
mod recurrent;
mod shard;
mod slots;

use std::cell::RefCell;

pub use backdrop::Backdrop;
pub use batch::Batch;
pub(crate) use batch::StepIndices;
pub(crate) use cache::CacheSize;
pub use cache::LayerCache;
pub(crate) use mirror::IndexMirror;
pub(crate) use recurrent::StateShape;
pub use shard::Shard;
pub(crate) use slots::{MAX_STATE_DRAFT, Resume, StateSlots};

use crate::Result;
use crate::acl::{Tensor, ops};
use crate::layers::kernels::{AttentionForm, Kernels, Sequences};
use crate::layers::rope::Angles;

/// Sees each intermediate result of the layers, in the order computed.
///
/// Names follow transformers' module paths, such as `model.layers.3.self_attn.o_proj`, and the first axis of every
/// tensor counts tokens. One rank of a sharded model sees only its own heads and its own columns of a dense MLP.
/// Closures of the method's signature implement it.
///
/// In a W8A8 model, a norm that would quantise its own result gives floats to an observer, so the last bits of what
/// follows differ from those of an unobserved step.
pub trait Observer {
    /// Returns the tensor to carry on with: `tensor`, or a replacement of the same shape and dtype. Later operators may
    /// overwrite it, so to keep its values call [`Tensor::download`] here.
    fn tap(&mut self, name: &str, tensor: Tensor) -> Result<Tensor>;

    /// Like [`tap`](Self::tap), which it calls by default, for a tensor of which other ranks compute the rest.
    fn tap_shard(&mut self, name: &str, shard: Shard, tensor: Tensor) -> Result<Tensor> {
        let _ = shard;
        self.tap(name, tensor)
    }
}

impl<F: FnMut(&str, Tensor) -> Result<Tensor>> Observer for F {
    fn tap(&mut self, name: &str, tensor: Tensor) -> Result<Tensor> {
        self(name, tensor)
    }
}

type ShowTerm<'a> = &'a dyn Fn(&Tensor) -> Result<()>;

/// A [`Batch`] on the device, made by [`Backdrop::step`].
pub struct Step<'a> {
    pub(super) backdrop: &'a Backdrop,
    pub(super) embedding_rows: Tensor,
    positions: Tensor,
    pub(super) angles: Angles,
    pub(super) slots: Tensor,
    pub(super) wanted_rows: Tensor,
    pub(super) block_table: Tensor,
    pub(super) attention_form: AttentionForm,
    packed: StepIndices,
    /// All of its index arrays.
    indices: Tensor,
    pub(super) observer: Option<RefCell<&'a mut dyn Observer>>,
    show_term: Option<ShowTerm<'a>>,
}

impl<'a> Step<'a> {
    /// Hands every intermediate of the layers that run on this step to `observer`.
    #[must_use]
    pub fn observed_by(self, observer: &'a mut dyn Observer) -> Self {
        Self { observer: Some(RefCell::new(observer)), ..self }
    }

    /// Hands `show` this rank's term of each sum over ranks, which the sum then overwrites.
    pub(crate) fn showing_terms(self, show: ShowTerm<'a>) -> Self {
        Self { show_term: Some(show), ..self }
    }

    /// Each token's position in its sequence, from 0: `[tokens]`, of i32. It is on the device, and the layers share it.
    pub fn positions(&self) -> &Tensor {
        &self.positions
    }

    pub(crate) fn is_observed(&self) -> bool {
        self.observer.is_some()
    }

    pub(crate) fn wants_results(&self) -> bool {
        !self.wanted_rows.is_empty()
    }

    /// Those rows of `x`, which has one for each token, for which the batch wants a result. There must be some.
    pub(crate) fn wanted_rows_of(&self, x: &Tensor) -> Result<Tensor> {
        let wants_all = self.wanted_rows.len() == self.positions.len();
        Ok(if wants_all { x.clone() } else { ops::index_select(x, 0, &self.wanted_rows)? })
    }

    pub(crate) fn is_on(&self, backdrop: &Backdrop) -> bool {
        std::ptr::eq(self.backdrop, backdrop)
    }

    pub(super) fn kernels(&self) -> &Kernels {
        &self.backdrop.kernels
    }

    pub(super) fn sequences(&self) -> Sequences<'_> {
        Sequences::new(&self.packed.query_lengths, &self.packed.kv_lengths, &self.block_table)
    }

    /// The sum of every rank's `partial`, in its memory.
    pub(super) fn sum_over_ranks(&self, partial: Tensor) -> Result<Tensor> {
        if let Some(communicator) = self.backdrop.communicator() {
            if let Some(show) = self.show_term {
                show(&partial)?;
            }
            communicator.all_reduce_sum(&partial)?;
        }
        Ok(partial)
    }

    /// Passes `tensor` through the observer as `path.name`, or as `path` if `name` is empty. Carry on with the result,
    /// which the observer may have replaced. Without an observer this does nothing.
    ///
    /// A layer that taps `expert_ids` must tap `expert_weights` next, since an observer may reorder both.
    pub fn tap(&self, path: &str, name: &str, tensor: Tensor) -> Result<Tensor> {
        self.tap_shard(path, name, None, tensor)
    }

    /// Like [`tap`](Self::tap), for a `tensor` that may be only this rank's `shard` of the intermediate.
    pub(crate) fn tap_shard(&self, path: &str, name: &str, shard: Option<Shard>, tensor: Tensor) -> Result<Tensor> {
        let Some(observer) = &self.observer else { return Ok(tensor) };
        let name = if name.is_empty() { path } else { &format!("{path}.{name}") };
        match shard {
            Some(shard) => observer.borrow_mut().tap_shard(name, shard, tensor),
            None => observer.borrow_mut().tap(name, tensor),
        }
    }
}
