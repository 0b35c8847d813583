//! What a contract works with: the arguments by name, and the binding of tensors to its kernel.

use acl_sys::{Operator, Param};

use super::error::{Objection, Result, refuse};
use super::operand::Operand;
use super::plan::{Binding, CardWorkspace, Input, Output, Role};
use super::{Arg, Args, Profile, Scalar, Tensor, overlap};
use crate::kernels::dtype::Dtype;

/// Regions of the workspace start on a cache line.
const REGION_ALIGNMENT: usize = 64;

/// One call of phase one.
///
/// Parameters go by their C names, less any `Optional` at the end. An argument that is given but never asked for
/// refuses the call as not implemented, so none is ignored by accident.
pub(super) struct Call<'a> {
    pub profile: Profile,
    /// Whether the operator wants its weight in FRACTAL_NZ.
    pub takes_nz: bool,
    /// The kernels that a card would launch beside the operator's own.
    pub hidden_copies: usize,
    pub card_workspace: CardWorkspace,
    params: &'static [Param],
    args: &'a Args,
    /// One bit for each parameter that the contract has asked for.
    asked: u64,
    /// Where the next search for a name starts: contracts mostly ask in order.
    cursor: usize,
    bindings: Vec<Binding>,
    workspace_size: usize,
}

impl<'a> Call<'a> {
    pub fn new(operator: Operator, args: &'a Args, profile: Profile) -> Self {
        let (params, bindings) = (operator.params(), Vec::new());
        assert_eq!(args.len(), params.len(), "{operator} takes one argument per parameter");
        Self {
            profile,
            takes_nz: super::nz::is_taken_by(operator),
            hidden_copies: 0,
            card_workspace: CardWorkspace::default(),
            params,
            args,
            asked: 0,
            cursor: 0,
            bindings,
            workspace_size: 0,
        }
    }

    /// Whether the limits are those of CANN 8.1.
    pub fn is_8_1(&self) -> bool {
        self.profile == Profile::Cann8_1
    }

    fn position(&self, name: &str) -> Option<usize> {
        let matches = |i: &usize| {
            let full = self.params[*i].name;
            full == name || (full.len() == name.len() + "Optional".len() && full.strip_suffix("Optional") == Some(name))
        };
        (self.cursor..self.params.len()).chain(0..self.cursor).find(matches)
    }

    /// Whether this version of the operator has the parameter.
    pub fn declares(&self, name: &str) -> bool {
        self.position(name).is_some()
    }

    fn arg(&mut self, name: &str) -> (&'static str, &'a Arg) {
        let i = self.position(name).unwrap_or_else(|| panic!("the operator has no parameter {name}"));
        (self.asked, self.cursor) = (self.asked | 1 << i, i + 1);
        (self.params[i].name, &self.args[i])
    }

    /// Accepts any value of a parameter that a card does not look at either.
    pub fn ignore(&mut self, name: &str) {
        self.arg(name);
    }

    /// Whether a pointer parameter has been given something.
    pub fn is_given(&mut self, name: &str) -> bool {
        !is_unset(self.arg(name).1)
    }

    /// A tensor, or the only member of a list.
    pub fn tensor(&mut self, name: &str) -> Result<Operand> {
        self.descriptor(name).and_then(|(name, tensor)| Operand::new(name, tensor))
    }

    /// The members of a list.
    pub fn tensors(&mut self, name: &str) -> Result<Vec<Operand>> {
        let (name, Arg::TensorList(list)) = self.arg(name) else { refuse!(Null, "{name} is NULL") };
        let member = |member: &Option<Tensor>| match member {
            Some(tensor) => Operand::new(name, tensor),
            None => refuse!(Null, "a member of {name} is NULL"),
        };
        list.iter().map(member).collect()
    }

    /// [`tensor`](Self::tensor) before any check, with the parameter's full name.
    pub fn descriptor(&mut self, name: &str) -> Result<(&'static str, &'a Tensor)> {
        match self.arg(name) {
            (name, Arg::Tensor(tensor)) => Ok((name, tensor)),
            (name, Arg::TensorList(list)) => match list.as_slice() {
                [Some(tensor)] => Ok((name, tensor)),
                [] | [None] => refuse!(Null, "{name} holds no tensor"),
                _ => refuse!(NotImplemented, "{name} with {} tensors in place of one", list.len()),
            },
            (name, _) => refuse!(Null, "{name} is NULL"),
        }
    }

    /// [`tensor`](Self::tensor) if there is one, once `rules` have accepted it.
    pub fn optional(&mut self, name: &str, rules: impl FnOnce(Operand) -> Result<Operand>) -> Result<Option<Operand>> {
        if !self.is_given(name) {
            return Ok(None);
        }
        self.cursor -= 1;
        rules(self.tensor(name)?).map(Some)
    }

    pub fn int(&mut self, name: &str) -> i64 {
        if let Arg::Int(value) = self.arg(name).1 { *value } else { 0 }
    }

    pub fn float(&mut self, name: &str) -> f64 {
        if let Arg::Float(value) = self.arg(name).1 { *value } else { 0.0 }
    }

    pub fn flag(&mut self, name: &str) -> bool {
        matches!(self.arg(name).1, Arg::Bool(true))
    }

    pub fn ints(&mut self, name: &str) -> Option<&'a [i64]> {
        if let Arg::IntArray(values) = self.arg(name).1 { Some(values) } else { None }
    }

    pub fn string(&mut self, name: &str) -> Option<&'a str> {
        if let Arg::Str(value) = self.arg(name).1 { Some(value) } else { None }
    }

    pub fn scalar(&mut self, name: &str) -> Result<Scalar> {
        match self.arg(name) {
            (_, Arg::Scalar(value)) => Ok(*value),
            (name, _) => Err(Objection::Null(format!("{name} is NULL"))),
        }
    }

    /// Asks for workspace, and gives its offset.
    pub fn reserve(&mut self, bytes: usize) -> usize {
        let offset = self.workspace_size;
        self.workspace_size += bytes.next_multiple_of(REGION_ALIGNMENT);
        offset
    }

    /// Lets the kernel read `view` as a contiguous slice.
    pub fn read(&mut self, view: Operand) -> Input {
        self.read_as(view, view.dtype)
    }

    /// [`read`](Self::read), converted to `dtype`.
    pub fn read_as(&mut self, view: Operand, dtype: Dtype) -> Input {
        Input(self.bind(view, Role::Read, dtype))
    }

    /// Lets the kernel write `view` as a contiguous slice.
    pub fn write(&mut self, view: Operand) -> Output {
        self.write_as(view, view.dtype)
    }

    /// [`write`](Self::write), converted from `dtype`.
    pub fn write_as(&mut self, view: Operand, dtype: Dtype) -> Output {
        Output(self.bind(view, Role::Write, dtype))
    }

    /// Lets the kernel read and write `view` as a contiguous slice.
    pub fn update(&mut self, view: Operand) -> Output {
        Output(self.bind(view, Role::Update, view.dtype))
    }

    /// Binds an output that this call does not use, if it is given: it must be live, and its contents are unspecified.
    pub fn clobber(&mut self, name: &str) -> Result<()> {
        if let Some(view) = self.optional(name, Ok)? {
            self.bind(view, Role::Clobber, view.dtype);
        }
        Ok(())
    }

    /// Gives a kernel that follows strides itself everything from the first element to the last, of both views.
    pub fn spans(&mut self, from: Operand, to: Operand) -> (Input, Output) {
        for (view, role) in [(from, Role::Read), (to, Role::Update)] {
            self.bindings.push(Binding { view, role, dtype: view.dtype, packed: None, converted: None });
        }
        (Input(self.bindings.len() - 2), Output(self.bindings.len() - 1))
    }

    fn bind(&mut self, view: Operand, role: Role, dtype: Dtype) -> usize {
        let packed = (!view.is_contiguous()).then(|| self.reserve(view.count() * view.dtype.size()));
        let converted = (dtype != view.dtype).then(|| self.reserve(view.count() * dtype.size()));
        let copies = usize::from(view.needs_packing) + usize::from(converted.is_some());
        self.hidden_copies += if role == Role::Update { 2 * copies } else { copies };
        if self.bindings.is_empty() {
            self.bindings.reserve(self.params.len().min(8));
        }
        self.bindings.push(Binding { view, role, dtype, packed, converted });
        self.bindings.len() - 1
    }

    /// Applies the rules that hold for every operator. Gives the bindings and the size of the workspace.
    pub fn finish(self) -> Result<(Vec<Binding>, usize)> {
        for (i, (param, arg)) in self.params.iter().zip(self.args).enumerate() {
            if self.asked & 1 << i == 0 && !is_unset(arg) {
                refuse!(NotImplemented, "a {} other than NULL or 0", param.name);
            }
        }
        for (i, binding) in self.bindings.iter().enumerate() {
            let Operand { name, shape, strides, needs_packing, fits_storage, .. } = &binding.view;
            if *needs_packing && !fits_storage {
                refuse!(
                    Invalid,
                    "{name}, of shape {shape:?} and strides {strides:?}, reaches outside its storage shape; give a \
                     slice the storage shape of the whole buffer, and count strides and offset in elements"
                );
            }
            if binding.writes() && *needs_packing && overlap::repeats_elements(&binding.view) {
                refuse!(Invalid, "{name} is written, but its strides {strides:?} make elements of {shape:?} coincide");
            }
            if let Some(other) = self.bindings[..i].iter().find(|other| conflict(binding, other)) {
                refuse!(
                    Invalid,
                    "{name} overlaps {}, which is undefined on a card; use a separate buffer",
                    other.view.name
                );
            }
        }
        Ok((self.bindings, self.workspace_size))
    }
}

/// Whether one binding writes what the other touches. Interleaved views are fine once either goes through the
/// workspace, since the kernel then never holds slices of both.
fn conflict(a: &Binding, b: &Binding) -> bool {
    (a.writes() || b.writes())
        && overlap::ranges_meet(&a.view, &b.view)
        && !((a.packed.is_some() || b.packed.is_some()) && overlap::interleave(&a.view, &b.view))
}

/// Whether `arg` is NULL or 0, or one of the empty lists that torch_npu passes for NULL.
fn is_unset(arg: &Arg) -> bool {
    match arg {
        Arg::Null | Arg::Int(0) | Arg::Bool(false) => true,
        Arg::IntArray(values) => values.is_empty(),
        Arg::TensorList(list) => match list.as_slice() {
            [] | [None, ..] => true,
            [Some(tensor)] => *tensor.dims == [0],
            _ => false,
        },
        _ => false,
    }
}
