//! The tensors that a model's weights go into: new ones, or those of an earlier load.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use crate::acl::{DType, Error, Result, Stream, Tensor};

/// A load asks for its tensors in an order that only the model's layout decides. So a second load that is handed the
/// first one's tensors in that order overwrites the weights in place, and whatever points at them stays valid.
#[derive(Debug)]
pub(crate) struct Slots {
    tensors: RefCell<Vec<Tensor>>,
    taken: Cell<usize>,
}

impl Slots {
    pub fn over(tensors: &[Tensor]) -> Rc<Self> {
        Rc::new(Self { tensors: tensors.to_vec().into(), taken: 0.into() })
    }

    pub fn tensors(&self) -> Vec<Tensor> {
        self.tensors.borrow().clone()
    }

    /// The next of `slots`, which is allocated if there is none yet. Without slots, a tensor that only the caller keeps.
    pub(super) fn take(slots: Option<&Self>, stream: &Stream, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let Some(slots) = slots else { return Tensor::resident(stream, shape, dtype) };
        let (mut tensors, index) = (slots.tensors.borrow_mut(), slots.taken.get());
        if index == tensors.len() {
            tensors.push(Tensor::resident(stream, shape, dtype)?);
        }
        slots.taken.set(index + 1);
        let tensor = &tensors[index];
        if (tensor.shape(), tensor.dtype()) != (shape, dtype) {
            return Err(Error::Invalid(format!("a weight of {dtype}{shape:?} cannot take the place of {tensor}")));
        }
        Ok(tensor.clone())
    }
}
