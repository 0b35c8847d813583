//! Handles are numbers, never addresses, so that a stale or foreign one is an error and not a wild read.

use acl_sys::{ACL_ERROR_RT_CONTEXT_NULL, ACL_ERROR_RT_INVALID_HANDLE, ACLNN_ERR_PARAM_INVALID};

use super::{Error, Result};

const _: () = assert!(usize::BITS == 64, "a handle needs a 64-bit pointer");

const FIELD_BITS: u32 = 20;
/// The largest slot, generation or instance id.
pub(super) const FIELD_MAX: usize = (1 << FIELD_BITS) - 1;

/// From the low bits up: slot, generation, instance id, [`Kind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handle(usize);

impl Handle {
    pub const NULL: Self = Self(0);

    pub fn of<T>(pointer: *const T) -> Self {
        Self(pointer.addr())
    }

    pub fn as_ptr<T>(self) -> *mut T {
        std::ptr::without_provenance_mut(self.0)
    }

    pub fn is_null(self) -> bool {
        self == Self::NULL
    }

    pub(super) fn instance(self) -> usize {
        (self.0 >> (2 * FIELD_BITS)) & FIELD_MAX
    }

    fn slot(self) -> usize {
        self.0 & FIELD_MAX
    }

    fn kind(self) -> usize {
        self.0 >> (3 * FIELD_BITS)
    }

    fn next_generation(self) -> Self {
        let generation = FIELD_MAX << FIELD_BITS;
        Self((self.0 & !generation) | ((self.0 + (1 << FIELD_BITS)) & generation))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Context = 1,
    Stream,
    Event,
    Graph,
    TaskGroup,
    Tensor,
    TensorList,
    IntArray,
    FloatArray,
    BoolArray,
    Scalar,
    Executor,
    Communicator,
}

impl Kind {
    fn name_and_status(self) -> (&'static str, i32) {
        match self {
            Self::Context => ("aclrtContext", ACL_ERROR_RT_CONTEXT_NULL),
            Self::Stream => ("aclrtStream", ACL_ERROR_RT_INVALID_HANDLE),
            Self::Event => ("aclrtEvent", ACL_ERROR_RT_INVALID_HANDLE),
            Self::Graph => ("aclmdlRI", ACL_ERROR_RT_INVALID_HANDLE),
            Self::TaskGroup => ("aclrtTaskGrp", ACL_ERROR_RT_INVALID_HANDLE),
            Self::Tensor => ("aclTensor", ACLNN_ERR_PARAM_INVALID),
            Self::TensorList => ("aclTensorList", ACLNN_ERR_PARAM_INVALID),
            Self::IntArray => ("aclIntArray", ACLNN_ERR_PARAM_INVALID),
            Self::FloatArray => ("aclFloatArray", ACLNN_ERR_PARAM_INVALID),
            Self::BoolArray => ("aclBoolArray", ACLNN_ERR_PARAM_INVALID),
            Self::Scalar => ("aclScalar", ACLNN_ERR_PARAM_INVALID),
            Self::Communicator => ("HcclComm", ACL_ERROR_RT_INVALID_HANDLE),
            Self::Executor => ("aclOpExecutor", ACLNN_ERR_PARAM_INVALID),
        }
    }
}

/// The live objects of one kind in one instance.
pub(super) struct Table<T> {
    kind: Kind,
    instance: usize,
    /// A vacant slot already has the handle of its next occupant.
    slots: Vec<(Handle, Option<T>)>,
    vacant: Vec<usize>,
}

impl<T> Table<T> {
    pub fn new(kind: Kind, instance: usize) -> Self {
        Self { kind, instance, slots: Vec::new(), vacant: Vec::new() }
    }

    pub fn insert(&mut self, value: T) -> Result<Handle> {
        if let Some(slot) = self.vacant.pop() {
            self.slots[slot].1 = Some(value);
            return Ok(self.slots[slot].0);
        }
        if self.slots.len() > FIELD_MAX {
            let (name, status) = self.kind.name_and_status();
            return Err(Error::misuse(status, format!("over {FIELD_MAX} {name} objects are live; destroy them")));
        }
        let handle =
            Handle(((self.kind as usize) << (3 * FIELD_BITS)) | (self.instance << (2 * FIELD_BITS)) | self.slots.len());
        self.slots.push((handle, Some(value)));
        Ok(handle)
    }

    pub fn find(&self, handle: Handle) -> Option<&T> {
        self.slots.get(handle.slot()).filter(|slot| slot.0 == handle)?.1.as_ref()
    }

    pub fn find_mut(&mut self, handle: Handle) -> Option<&mut T> {
        self.slots.get_mut(handle.slot()).filter(|slot| slot.0 == handle)?.1.as_mut()
    }

    pub fn get(&self, handle: Handle) -> Result<&T> {
        self.find(handle).ok_or_else(|| unknown(self.kind, self.instance, handle))
    }

    pub fn get_mut(&mut self, handle: Handle) -> Result<&mut T> {
        let (kind, instance) = (self.kind, self.instance);
        self.find_mut(handle).ok_or_else(|| unknown(kind, instance, handle))
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        let slot = self.slots.get_mut(handle.slot()).filter(|slot| slot.0 == handle);
        let value = slot.and_then(|slot| slot.1.take()).ok_or_else(|| unknown(self.kind, self.instance, handle))?;
        self.slots[handle.slot()].0 = handle.next_generation();
        self.vacant.push(handle.slot());
        Ok(value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Handle, &T)> {
        self.slots.iter().filter_map(|(handle, value)| Some((*handle, value.as_ref()?)))
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.iter().map(|(_, value)| value)
    }

    pub fn handles_where(&self, wanted: impl Fn(&T) -> bool) -> Vec<Handle> {
        self.iter().filter(|(_, value)| wanted(value)).map(|(handle, _)| handle).collect()
    }
}

#[cold]
fn unknown(kind: Kind, instance: usize, handle: Handle) -> Error {
    let (name, status) = kind.name_and_status();
    let message = match kind {
        _ if handle.is_null() => format!("the {name} is NULL"),
        _ if handle.kind() != kind as usize => format!("{:#x} is not an {name}", handle.0),
        _ if handle.instance() != instance => format!("the {name} belongs to another instance of the CPU device"),
        Kind::Executor => format!("the {name} was already launched or destroyed; phase two consumes it"),
        _ => format!("the {name} was already destroyed"),
    };
    Error::misuse(status, message)
}
