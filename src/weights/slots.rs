//! The tensors that a model's weights go into: new ones, or those of an earlier load.

use std::cell::{Cell, RefCell};
use std::mem::Discriminant;
use std::rc::Rc;

use crate::acl::{Result, Tensor};
use crate::checkpoint::quant::Activations;

/// What a layer does with a tensor, as far as its shape and its place among the others do not tell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Purpose {
    Floats,
    Bias,
    /// The values of an integer weight, or any of their tables.
    Ints {
        activations: Discriminant<Activations>,
        group_size: usize,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct Slot {
    purpose: Purpose,
    tensor: Tensor,
}

/// A load asks for its tensors in an order that only the model's layout decides. So a second load that is handed the
/// first one's tensors in that order overwrites the weights in place, and whatever points at them stays valid.
#[derive(Debug)]
pub(crate) struct Slots {
    slots: RefCell<Vec<Slot>>,
    taken: Cell<usize>,
}

impl Slots {
    /// A load over earlier `slots` must be one in which [`mismatch`](Self::mismatch) has found none.
    pub fn over(slots: &[Slot]) -> Rc<Self> {
        Rc::new(Self { slots: slots.to_vec().into(), taken: 0.into() })
    }

    pub fn to_vec(&self) -> Vec<Slot> {
        self.slots.borrow().clone()
    }

    /// Why the load that filled these cannot take the place of the one that filled `running`. Tiles do not count, since a
    /// weight is written in the layout that its slot has.
    pub fn mismatch(&self, running: &[Slot]) -> Option<String> {
        let slots = self.slots.borrow();
        let describe = |slot: &Slot| (slot.purpose, slot.tensor.dtype(), slot.tensor.shape().to_vec());
        match slots.iter().zip(running).find(|(new, old)| describe(new) != describe(old)) {
            None if slots.len() == running.len() => None,
            Some((new, old)) if new.purpose == old.purpose => {
                Some(format!("it has a weight of {} where that has {}", new.tensor, old.tensor))
            }
            _ => Some("its modules differ in their biases or their quantisation".into()),
        }
    }

    /// The next of `slots`, which is allocated if there is none yet. Without slots, a tensor that only the caller keeps.
    pub(super) fn take(
        slots: Option<&Self>,
        purpose: Purpose,
        allocate: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        let Some(Self { slots, taken }) = slots else { return allocate() };
        let (mut slots, index) = (slots.borrow_mut(), taken.get());
        if index == slots.len() {
            slots.push(Slot { purpose, tensor: allocate()? });
        }
        taken.set(index + 1);
        Ok(slots[index].tensor.clone())
    }
}
