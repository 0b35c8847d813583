//! Tensors, lists, arrays and scalars, as operators' arguments are described. None needs a context.

use acl_sys::ACLNN_ERR_PARAM_INVALID;

use super::handle::{Kind, Table};
use super::operator::Executor;
use super::{Error, Handle, Result, thread};
use crate::ops::{Arg, Scalar, Tensor};

pub(super) struct Descriptors {
    tensors: Table<TensorEntry>,
    /// Members may be NULL.
    lists: Table<Vec<Handle>>,
    int_arrays: Table<Vec<i64>>,
    /// Only their lengths: no operator here takes one.
    float_arrays: Table<u64>,
    bool_arrays: Table<u64>,
    scalars: Table<Scalar>,
    pub executors: Table<Box<Executor>>,
}

struct TensorEntry {
    tensor: Tensor,
    /// A list owns its members.
    in_list: bool,
}

/// A handle, with the kind of descriptor that it should name.
#[derive(Clone, Copy)]
pub(crate) enum Descriptor {
    Tensor(Handle),
    TensorList(Handle),
    IntArray(Handle),
    Scalar(Handle),
}

impl Descriptor {
    pub fn handle(self) -> Handle {
        let (Self::Tensor(handle) | Self::TensorList(handle) | Self::IntArray(handle) | Self::Scalar(handle)) = self;
        handle
    }
}

impl Descriptors {
    pub fn new(instance: usize) -> Self {
        Self {
            tensors: Table::new(Kind::Tensor, instance),
            lists: Table::new(Kind::TensorList, instance),
            int_arrays: Table::new(Kind::IntArray, instance),
            float_arrays: Table::new(Kind::FloatArray, instance),
            bool_arrays: Table::new(Kind::BoolArray, instance),
            scalars: Table::new(Kind::Scalar, instance),
            executors: Table::new(Kind::Executor, instance),
        }
    }

    /// A copy of the descriptor's value.
    pub fn snapshot(&self, descriptor: Descriptor) -> Result<Arg> {
        let tensor = |handle| self.tensors.get(handle).map(|entry| entry.tensor.clone());
        Ok(match descriptor {
            Descriptor::Tensor(handle) => Arg::Tensor(tensor(handle)?),
            Descriptor::TensorList(handle) => {
                let members = self.lists.get(handle)?.iter();
                let members = members.map(|&member| (!member.is_null()).then(|| tensor(member)).transpose());
                Arg::TensorList(members.collect::<Result<_>>()?)
            }
            Descriptor::IntArray(handle) => Arg::IntArray(self.int_arrays.get(handle)?.clone()),
            Descriptor::Scalar(handle) => Arg::Scalar(*self.scalars.get(handle)?),
        })
    }

    /// Changes the members of a list, as some operators do to their caller's.
    pub fn rewrite_members(&mut self, list: Handle, rewrite: fn(&mut Tensor)) {
        for &member in self.lists.find(list).into_iter().flatten() {
            self.tensors.find_mut(member).into_iter().for_each(|entry| rewrite(&mut entry.tensor));
        }
    }

    pub fn is_live(&self, descriptor: Descriptor) -> bool {
        match descriptor {
            Descriptor::Tensor(handle) => self.tensors.find(handle).is_some(),
            Descriptor::TensorList(handle) => self.lists.find(handle).is_some(),
            Descriptor::IntArray(handle) => self.int_arrays.find(handle).is_some(),
            Descriptor::Scalar(handle) => self.scalars.find(handle).is_some(),
        }
    }

    pub fn leaks(&self) -> Vec<String> {
        let tensors = self.tensors.values().filter(|entry| !entry.in_list);
        let tensors = tensors.map(|entry| format!("an aclTensor of shape {:?}", entry.tensor.dims));
        let lists = self.lists.values().map(|members| format!("an aclTensorList of length {}", members.len()));
        let arrays = self.int_arrays.values().map(|values| format!("an aclIntArray of length {}", values.len()));
        let floats = self.float_arrays.values().map(|len| format!("an aclFloatArray of length {len}"));
        let bools = self.bool_arrays.values().map(|len| format!("an aclBoolArray of length {len}"));
        let scalars = self.scalars.values().map(|value| format!("an aclScalar, {value:?}"));
        let executors = self.executors.values().map(|executor| format!("an aclOpExecutor of {}", executor.operator()));
        tensors.chain(lists).chain(arrays).chain(floats).chain(bools).chain(scalars).chain(executors).collect()
    }
}

fn already_in_list() -> Error {
    Error::misuse(ACLNN_ERR_PARAM_INVALID, "the aclTensor is in an aclTensorList, which owns it and will destroy it")
}

/// `aclCreateTensor`
pub(crate) fn create_tensor(tensor: Tensor) -> Result<Handle> {
    thread::selected()?.descriptors().tensors.insert(TensorEntry { tensor, in_list: false })
}

/// `aclCreateScalar`
pub(crate) fn create_scalar(value: Scalar) -> Result<Handle> {
    thread::selected()?.descriptors().scalars.insert(value)
}

/// `aclCreateIntArray`
pub(crate) fn create_int_array(values: Vec<i64>) -> Result<Handle> {
    thread::selected()?.descriptors().int_arrays.insert(values)
}

/// The kinds of array that only other providers' operators take.
#[derive(Clone, Copy)]
pub(crate) enum Unread {
    Floats,
    Bools,
}

impl Unread {
    fn table(self, descriptors: &mut Descriptors) -> &mut Table<u64> {
        match self {
            Self::Floats => &mut descriptors.float_arrays,
            Self::Bools => &mut descriptors.bool_arrays,
        }
    }

    /// `aclCreateFloatArray` and `aclCreateBoolArray`
    pub fn create(self, len: u64) -> Result<Handle> {
        self.table(&mut thread::selected()?.descriptors()).insert(len)
    }

    /// `aclDestroyFloatArray` and `aclDestroyBoolArray`
    pub fn destroy(self, array: Handle) -> Result {
        if array.is_null() {
            return Ok(());
        }
        self.table(&mut thread::owner(array)?.descriptors()).remove(array).map(drop)
    }
}

/// `aclCreateTensorList`
pub(crate) fn create_list(members: Vec<Handle>) -> Result<Handle> {
    let shared = thread::selected()?;
    let mut descriptors = shared.descriptors();
    for (index, &member) in members.iter().enumerate().filter(|(_, member)| !member.is_null()) {
        if descriptors.tensors.get(member)?.in_list || members[..index].contains(&member) {
            return Err(already_in_list());
        }
    }
    for &member in &members {
        if let Some(entry) = descriptors.tensors.find_mut(member) {
            entry.in_list = true;
        }
    }
    descriptors.lists.insert(members)
}

/// `aclDestroyTensor` and its kin, all of which accept NULL.
pub(crate) fn destroy(descriptor: Descriptor) -> Result {
    if descriptor.handle().is_null() {
        return Ok(());
    }
    let shared = thread::owner(descriptor.handle())?;
    let mut descriptors = shared.descriptors();
    match descriptor {
        Descriptor::Tensor(handle) if descriptors.tensors.get(handle)?.in_list => Err(already_in_list()),
        Descriptor::Tensor(handle) => descriptors.tensors.remove(handle).map(drop),
        Descriptor::TensorList(handle) => {
            let mut members = descriptors.lists.remove(handle)?.into_iter().filter(|member| !member.is_null());
            members.try_for_each(|member| descriptors.tensors.remove(member).map(drop))
        }
        Descriptor::IntArray(handle) => descriptors.int_arrays.remove(handle).map(drop),
        Descriptor::Scalar(handle) => descriptors.scalars.remove(handle).map(drop),
    }
}
