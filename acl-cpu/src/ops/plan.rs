//! A checked call, and the one place where its addresses become slices.

use std::cell::RefCell;
use std::ops::Range;
use std::{ptr, slice};

use acl_sys::Operator;
use bytemuck::Pod;
use smallvec::SmallVec;

use super::error::{Fault, Refusal};
use super::operand::{ALIGNMENT, Operand};
use crate::kernels::ThreadPool;
use crate::kernels::dtype::{self, Dtype, Int, Lane};
use crate::kernels::strided::{self, Walk};

/// What a contract leaves to do when the stream gets there. An error is a fault's message.
pub(super) type Kernel = Box<dyn Fn(&Run) -> Result<(), String> + Send + Sync>;

/// A tensor that a kernel may read.
#[derive(Clone, Copy)]
pub(super) struct Input(pub usize);

/// A tensor that a kernel may write.
#[derive(Clone, Copy)]
pub(super) struct Output(pub usize);

/// What a kernel does with a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Read,
    Write,
    Update,
    /// Leaves it unspecified.
    Clobber,
}

/// A tensor, and the steps between it and the slice that the kernel sees.
pub(super) struct Binding {
    pub view: Operand,
    pub role: Role,
    /// What the kernel sees.
    pub dtype: Dtype,
    /// The offset in the workspace of a contiguous copy.
    pub packed: Option<usize>,
    /// The offset in the workspace of a contiguous copy in `dtype`.
    pub converted: Option<usize>,
}

impl Binding {
    pub fn writes(&self) -> bool {
        self.role != Role::Read
    }

    /// The addresses of its elements when contiguous.
    fn packed_bytes(&self, workspace: usize) -> Range<usize> {
        self.packed.map_or(self.view.bytes(), |offset| self.region(workspace + offset, self.view.dtype))
    }

    /// The addresses that the kernel sees.
    fn kernel_bytes(&self, workspace: usize) -> Range<usize> {
        self.converted.map_or(self.packed_bytes(workspace), |offset| self.region(workspace + offset, self.dtype))
    }

    fn region(&self, start: usize, dtype: Dtype) -> Range<usize> {
        start..start + self.view.count() * dtype.size()
    }

    /// Copies the tensor into its regions of the workspace.
    ///
    /// # Safety
    /// As for [`Plan::run`], with a workspace that is apart from the tensor, and no slice of either alive.
    unsafe fn stage(&self, pool: &ThreadPool, workspace: usize) {
        let Operand { dtype, shape, strides, .. } = &self.view;
        if self.packed.is_some() {
            // SAFETY: the caller vouches for both, and that they are apart.
            let (src, out) = unsafe { (shared(self.view.bytes()), exclusive(self.packed_bytes(workspace))) };
            strided::copy(&Walk::new(shape, [strides, &shape.dense_strides()]), dtype.size(), src, out);
        }
        if self.converted.is_some() {
            // SAFETY: as above, and regions of the workspace are apart from each other.
            let (src, out) = unsafe { (shared(self.packed_bytes(workspace)), exclusive(self.kernel_bytes(workspace))) };
            dtype::cast(pool, *dtype, src, self.dtype, out);
        }
    }

    /// The reverse of [`stage`](Self::stage).
    ///
    /// # Safety
    /// The same.
    unsafe fn unstage(&self, pool: &ThreadPool, workspace: usize) {
        let Operand { dtype, shape, strides, .. } = &self.view;
        if self.converted.is_some() {
            // SAFETY: the caller vouches for both, and regions of the workspace are apart from each other.
            let (src, out) = unsafe { (shared(self.kernel_bytes(workspace)), exclusive(self.packed_bytes(workspace))) };
            dtype::cast(pool, self.dtype, src, *dtype, out);
        }
        if self.packed.is_some() {
            // SAFETY: the caller vouches for both, and that they are apart.
            let (src, out) = unsafe { (shared(self.packed_bytes(workspace)), exclusive(self.view.bytes())) };
            strided::copy(&Walk::new(shape, [&shape.dense_strides(), strides]), dtype.size(), src, out);
        }
    }
}

/// The addresses that a plan touches through one argument. Never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Access {
    /// The parameter's C name.
    pub name: &'static str,
    pub bytes: Range<usize>,
    pub writes: bool,
}

/// The workspace that a card would want and our kernel does not, in bytes. The sizes are those of Huawei's tilings for
/// a chip of 20 cube cores.
#[derive(Clone, Copy, Default)]
pub(crate) struct CardWorkspace {
    pub always: usize,
    /// What `GetMaxWorkspaceSize` adds.
    pub at_other_lengths: usize,
    /// Quantised weights as floats.
    pub expanded_weights: usize,
}

/// A checked call, which can run any number of times.
pub(crate) struct Plan {
    pub(super) operator: Operator,
    pub(super) bindings: Vec<Binding>,
    pub(super) kernel: Kernel,
    pub(super) workspace_size: usize,
    pub(super) card_workspace: CardWorkspace,
    pub(super) hidden_refusal: Option<String>,
    pub(super) hidden_copies: usize,
    pub(super) fault_status: i32,
}

impl Plan {
    /// What phase one makes of a `refusal`. MoeInitRoutingV3 drops its tiling's status there, and fails in phase two.
    pub fn hiding(operator: Operator, refusal: Refusal) -> Result<Self, Refusal> {
        if (operator, refusal.status) != (Operator::MoeInitRoutingV3, acl_sys::ACLNN_ERR_INNER_TILING_ERROR) {
            return Err(refusal);
        }
        Ok(Self {
            operator,
            bindings: Vec::new(),
            kernel: Box::new(|_| Ok(())),
            workspace_size: 0,
            card_workspace: CardWorkspace::default(),
            hidden_refusal: Some(refusal.message),
            hidden_copies: 0,
            fault_status: 0,
        })
    }

    /// Why phase two must fail.
    pub fn hidden_refusal(&self) -> Option<&str> {
        self.hidden_refusal.as_deref()
    }

    pub fn operator(&self) -> Operator {
        self.operator
    }

    pub fn workspace_size(&self) -> usize {
        self.workspace_size
    }

    pub fn card_workspace(&self) -> CardWorkspace {
        self.card_workspace
    }

    /// How many copy, cast and transpose kernels a card would launch beside the operator's own.
    pub fn hidden_copies(&self) -> usize {
        self.hidden_copies
    }

    /// All the memory that `run` touches, apart from the workspace.
    pub fn accesses(&self) -> impl Iterator<Item = Access> {
        let access = |b: &Binding| Access { name: b.view.name, bytes: b.view.bytes(), writes: b.writes() };
        self.bindings.iter().map(access).filter(|access| !access.bytes.is_empty())
    }

    /// Computes the outputs. If `strict`, the workspace and whatever is unspecified are left holding NaNs.
    ///
    /// # Safety
    /// Every range of `accesses`, and `workspace_size` bytes at `workspace`, must be live memory that no other thread
    /// writes, or reads where this plan writes, until the call returns.
    pub unsafe fn run(&self, pool: &ThreadPool, workspace: *mut u8, strict: bool) -> Result<(), Fault> {
        let fault = |message| Fault { status: self.fault_status, message: format!("{}: {message}", self.operator) };
        let workspace = workspace.expose_provenance();
        self.check_workspace(workspace).map_err(fault)?;
        if self.bindings.iter().all(|binding| !binding.writes() || binding.view.count() == 0) {
            return Ok(());
        }

        for binding in self.bindings.iter().filter(|binding| matches!(binding.role, Role::Read | Role::Update)) {
            // SAFETY: our caller's promise, the check of the workspace above, and no slice is alive yet.
            unsafe { binding.stage(pool, workspace) };
        }
        let run = Run { pool, strict, bindings: &self.bindings, workspace, taken: RefCell::default() };
        (self.kernel)(&run).map_err(fault)?;
        for (i, binding) in self.bindings.iter().enumerate().filter(|(_, binding)| binding.writes()) {
            if binding.role == Role::Clobber {
                run.leave_unspecified(binding.dtype, run.write::<u8>(Output(i)));
            }
            // SAFETY: as for staging: the kernel has returned, and its slices with it.
            unsafe { binding.unstage(pool, workspace) };
        }
        if strict {
            // SAFETY: our caller's promise, and no slice is alive any more.
            unsafe { exclusive(workspace..workspace + self.workspace_size) }.fill(0xff);
        }
        Ok(())
    }

    fn check_workspace(&self, start: usize) -> Result<(), String> {
        if self.workspace_size == 0 {
            return Ok(());
        }
        if start == 0 || !start.is_multiple_of(ALIGNMENT) {
            return Err(format!("the workspace at {start:#x} must be device memory aligned to {ALIGNMENT} bytes"));
        }
        match self
            .accesses()
            .find(|access| access.bytes.start < start + self.workspace_size && start < access.bytes.end)
        {
            Some(access) => Err(format!("the workspace overlaps {}", access.name)),
            None => Ok(()),
        }
    }
}

/// What a kernel is given.
pub(super) struct Run<'a> {
    pub pool: &'a ThreadPool,
    pub strict: bool,
    bindings: &'a [Binding],
    workspace: usize,
    /// The outputs that have been handed out.
    taken: RefCell<SmallVec<[usize; 8]>>,
}

impl Run<'_> {
    pub fn view(&self, Input(i): Input) -> &Operand {
        &self.bindings[i].view
    }

    /// The elements of an input, or with `u8` its bytes.
    pub fn read<T: Pod>(&self, Input(i): Input) -> &[T] {
        let binding = &self.bindings[i];
        assert!(!binding.writes());
        // SAFETY: `Plan::run`'s caller vouches for the memory, and `Call::finish` that no output's slice overlaps it.
        bytemuck::cast_slice(unsafe { shared(binding.kernel_bytes(self.workspace)) })
    }

    /// The elements of an output, or with `u8` its bytes. Each can be taken once.
    #[allow(clippy::mut_from_ref)]
    pub fn write<T: Pod>(&self, Output(i): Output) -> &mut [T] {
        let binding = &self.bindings[i];
        assert!(binding.writes() && !self.taken.borrow().contains(&i));
        self.taken.borrow_mut().push(i);
        // SAFETY: `Plan::run`'s caller vouches for the memory, `Call::finish` that no other binding's slice overlaps
        // it, and the assertion that this is its only slice.
        bytemuck::cast_slice_mut(unsafe { exclusive(binding.kernel_bytes(self.workspace)) })
    }

    /// A small input as `f32`, whatever its dtype.
    pub fn floats(&self, input: Input) -> Vec<f32> {
        self.converted::<f32, _>(input)
    }

    /// A small input as `i64`, whatever its dtype.
    pub fn ints(&self, input: Input) -> Vec<i64> {
        self.converted::<Int, _>(input)
    }

    fn converted<L: Lane, T: Pod>(&self, input: Input) -> Vec<T> {
        let binding = &self.bindings[input.0];
        let mut values = vec![T::zeroed(); binding.view.count()];
        L::load(binding.dtype, self.read(input), bytemuck::cast_slice_mut(&mut values));
        values
    }

    /// Marks part of an output as holding whatever a card happens to leave there.
    pub fn leave_unspecified<T: Pod>(&self, dtype: Dtype, values: &mut [T]) {
        if self.strict {
            dtype.poison(bytemuck::cast_slice_mut(values));
        }
    }
}

/// The bytes at these addresses. An empty range, whose address may be anything, gives a slice aligned for any dtype.
///
/// # Safety
/// `bytes` must be live memory that nothing writes during `'a`.
unsafe fn shared<'a>(bytes: Range<usize>) -> &'a [u8] {
    if bytes.is_empty() {
        return bytemuck::cast_slice::<u64, u8>(&[]);
    }
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(bytes.start), bytes.len()) }
}

/// [`shared`], for writing.
///
/// # Safety
/// `bytes` must be live memory that nothing else touches during `'a`.
unsafe fn exclusive<'a>(bytes: Range<usize>) -> &'a mut [u8] {
    if bytes.is_empty() {
        return bytemuck::cast_slice_mut::<u64, u8>(&mut []);
    }
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(bytes.start), bytes.len()) }
}
