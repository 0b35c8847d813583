//! Decides in what format the card holds a rank's columns of a quantised module. Nothing here touches a device.

use std::collections::BTreeMap;
use std::iter;
use std::ops::Range;

use crate::acl::DType;
use crate::checkpoint::IntType;
use crate::checkpoint::quant::{Activations, IntModule, Quantized};

/// The quantised products take no longer axis.
pub(super) const MAX_AXIS: usize = 65535;
/// A single matrix's groups are multiples of this.
const GROUP_ALIGNMENT: usize = 32;
/// With smaller groups, an expert's scales and offsets would take more room than its weights.
const MIN_EXPERT_GROUP: usize = 8;

/// Which kind of operator multiplies by a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Matmul {
    Single,
    /// One matrix for each expert.
    Grouped,
}

impl Matmul {
    pub fn of(experts: Option<usize>) -> Self {
        if experts.is_some() { Self::Grouped } else { Self::Single }
    }
}

/// Why a module takes more device memory than its format implies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Widening {
    Int2,
    PaddedGroups,
    Fp8,
    TooWide,
    GroupedInt8Experts,
    ReorderedExperts,
    SmallExpertGroups,
    MixedExperts,
    PerHead,
}

impl Widening {
    pub(super) fn describe(self, dtype: DType) -> String {
        let what = match self {
            Self::Int2 => return "int2 weights become int4".into(),
            Self::PaddedGroups => return format!("scale groups are padded to multiples of {GROUP_ALIGNMENT}"),
            Self::Fp8 => "FP8 weights",
            Self::TooWide => "weights with over 65535 columns",
            Self::GroupedInt8Experts => "int8 experts with scales per group",
            Self::ReorderedExperts => "act-order experts",
            Self::SmallExpertGroups => "experts whose scale groups come out tiny or odd",
            Self::MixedExperts => "experts whose formats differ within a layer",
            Self::PerHead => "the up-projections of latents",
        };
        format!("{what} become {dtype}")
    }
}

/// How a weight of integers is held on the device.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct IntFormat {
    /// int4 or int8.
    pub int: IntType,
    pub activations: Activations,
    pub has_offsets: bool,
    /// The module's columns that this rank has.
    pub inputs: Range<usize>,
    pub columns: Columns,
}

/// How a rank's columns are arranged into the equal, adjacent groups that the operators want.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Columns {
    pub group_size: usize,
    /// For each group on the device, the module's group whose scale it has.
    pub groups: Vec<usize>,
    /// For each column on the device, which of the rank's it is, or `None` for padding. Absent if nothing moves.
    pub order: Option<Vec<Option<usize>>>,
}

impl IntFormat {
    /// The format, or why the module must be held as floats.
    pub fn of(module: &Quantized, inputs: Range<usize>, matmul: Matmul) -> Result<Self, Widening> {
        let Quantized::Int(module) = module else { return Err(Widening::Fp8) };
        let (form, int) = (module.form, module.form.int.widened());
        let columns = Columns::arrange(module, inputs.clone(), matmul)?;
        let is_plain_int8 = int == IntType::Int8 && !form.zero_points && form.group >= module.shape[1];
        let activations = match form.activations {
            _ if !is_plain_int8 => Activations::Float,
            // Each expert has an input scale of its own, which no operator applies to rows sorted by expert.
            Activations::Static { .. } if matmul == Matmul::Grouped => Activations::Dynamic,
            as_stored => as_stored,
        };
        let has_offsets = activations == Activations::Float && (form.zero_points || matmul == Matmul::Grouped);
        let format = Self { int, activations, has_offsets, inputs, columns };
        if format.width() > MAX_AXIS { Err(Widening::TooWide) } else { Ok(format) }
    }

    /// Takes in a module that would be held as `other`, if one product can serve both.
    pub fn absorb(&mut self, other: &Self) -> bool {
        let fits = (self.int, self.activations, &self.columns) == (other.int, other.activations, &other.columns);
        self.has_offsets |= fits && other.has_offsets;
        fits
    }

    /// Columns on the device.
    pub fn width(&self) -> usize {
        self.columns.order.as_ref().map_or(self.inputs.len(), Vec::len)
    }

    /// Why a module that stays packed is nevertheless much larger than in its file.
    pub fn widening(&self, module: &Quantized) -> Option<Widening> {
        match module {
            Quantized::Int(module) if module.form.int != self.int => Some(Widening::Int2),
            _ => (self.width() > self.inputs.len() * 9 / 8 + 1).then_some(Widening::PaddedGroups),
        }
    }

    /// Whether the integer bias is added here. A sum over ranks must hold it once, so it goes with the first column.
    pub fn adds_bias(&self) -> bool {
        matches!(self.activations, Activations::Static { .. }) && self.inputs.start == 0
    }

    /// The type that the operator wants its scales in. I64 holds the bits of an f32.
    pub fn scale_type(&self, matmul: Matmul, dtype: DType) -> DType {
        match (self.activations, matmul, dtype) {
            (Activations::Float, ..) | (Activations::Dynamic, Matmul::Grouped, DType::Bf16) => dtype,
            (Activations::Static { .. }, _, DType::F16) => DType::I64,
            _ => DType::F32,
        }
    }

    /// The types in which a norm that quantises this weight's input wants its static scale and zero point, if it can.
    pub fn norm_types(&self, dtype: DType) -> Option<[DType; 2]> {
        match (self.activations, dtype) {
            (Activations::Static { .. }, DType::Bf16) => Some([dtype; 2]),
            (Activations::Static { offset, .. }, _) if offset.fract() == 0.0 => Some([DType::F32, DType::I32]),
            _ => None,
        }
    }

    /// The device memory that `rows` rows take.
    pub fn bytes(&self, rows: usize, matmul: Matmul, dtype: DType) -> usize {
        let scales = self.columns.groups.len() * self.scale_type(matmul, dtype).size();
        let row = self.int.bytes(self.width())
            + scales * (1 + usize::from(self.has_offsets))
            + usize::from(self.adds_bias()) * size_of::<i32>();
        let order = self.columns.order.as_ref().map_or(0, |order| order.len() * size_of::<i32>());
        let is_static = matches!(self.activations, Activations::Static { .. });
        let for_norm: usize = self.norm_types(dtype).into_iter().flatten().map(DType::size).sum();
        rows * row + order + (usize::from(is_static) * 2 * dtype.size() + for_norm) * self.width()
    }
}

impl Columns {
    fn arrange(module: &IntModule, inputs: Range<usize>, matmul: Matmul) -> Result<Self, Widening> {
        let (group, len, is_int8) = (module.form.group, inputs.len(), module.form.int == IntType::Int8);
        if module.column_groups.is_some() {
            // Each expert would need its rows gathered in an order of its own.
            return if matmul == Matmul::Single {
                Ok(Self::sorted(module, inputs))
            } else {
                Err(Widening::ReorderedExperts)
            };
        }
        let fills_bytes = is_int8 || len.is_multiple_of(2);
        if inputs.start / group == (inputs.end - 1) / group {
            let order = (!fills_bytes).then(|| (0..len).map(Some).chain([None]).collect());
            return Ok(Self { group_size: len.next_multiple_of(2), groups: vec![inputs.start / group], order });
        }
        // Where a rank's columns start inside a group, smaller groups that repeat each scale are exact.
        let size = gcd(group, inputs.start);
        let group_size = if matmul == Matmul::Grouped { gcd(size, len) } else { size };
        match matmul {
            Matmul::Single if !(fills_bytes && size.is_multiple_of(GROUP_ALIGNMENT)) => {
                Ok(Self::sorted(module, inputs))
            }
            Matmul::Grouped if is_int8 => Err(Widening::GroupedInt8Experts),
            Matmul::Grouped if group_size < MIN_EXPERT_GROUP || group_size % 2 == 1 => Err(Widening::SmallExpertGroups),
            _ => {
                let groups = inputs.step_by(group_size).map(|column| column / group).collect();
                Ok(Self { group_size, groups, order: None })
            }
        }
    }

    /// Brings each group's columns together, and pads them to a length that the operator takes.
    fn sorted(module: &IntModule, inputs: Range<usize>) -> Self {
        let mut members = BTreeMap::<_, Vec<_>>::new();
        for (own, column) in inputs.enumerate() {
            members.entry(module.group_of(column)).or_default().push(Some(own));
        }
        members.values_mut().for_each(|columns| columns.resize(columns.len().next_multiple_of(GROUP_ALIGNMENT), None));
        let group_size = members.values().map(Vec::len).fold(0, gcd);
        let groups = members.iter().flat_map(|(&group, columns)| iter::repeat_n(group, columns.len() / group_size));
        Self { group_size, groups: groups.collect(), order: Some(members.into_values().flatten().collect()) }
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
