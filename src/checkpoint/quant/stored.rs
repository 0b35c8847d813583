//! Finds a quantised module's tensors, and checks their names, shapes and types without reading them.

use safetensors::Dtype;

use super::auto_round::Layout;
use super::compressed::Target;
use super::fp8::Fp8Scales;
use super::modelslim::{Description, Kind};
use super::scheme::{Gptq, Method, WHOLE_ROW, awq_form};
use super::source::{Parts, Scales, Zeros};
use super::unpack::{Floats, Packed, Packing};
use super::{Activations, Form, Fp8Module, IntType, Quantized, Scheme};
use crate::checkpoint::{FloatType, Result, StoredTensor, Weights};

const FLOATS: &[Dtype] = &[Dtype::BF16, Dtype::F16, Dtype::F32];
const FLOATS_OR_I8: &[Dtype] = &[Dtype::BF16, Dtype::F16, Dtype::F32, Dtype::I8];

/// A quantised module in a checkpoint's files.
pub(in crate::checkpoint) struct Stored<'a> {
    /// The tensors that make it up.
    pub tensors: Vec<&'a str>,
    contents: Contents<'a>,
}

enum Contents<'a> {
    Int(Box<Parts<'a>>),
    Fp8(Fp8Module<'a>),
}

impl<'a> Stored<'a> {
    /// The module at `path`, of shape `[outputs, inputs]`, unless it is left in float.
    pub fn find(scheme: &Scheme, weights: &'a Weights, path: &str, shape: [usize; 2]) -> Result<Option<Self>> {
        let mut finder = Finder { weights, path, shape, tensors: Vec::new() };
        let is = |dtype| finder.peek("weight").is_some_and(|weight| weight.dtype() == dtype);
        let has = |name| finder.peek(name).is_some();
        let int = |parts| Contents::Int(Box::new(parts));
        let contents = match &scheme.method {
            Method::Gptq(gptq) if !has("weight") => int(finder.gptq(gptq)?),
            &Method::Awq { group } if !has("weight") => int(finder.awq(group)?),
            Method::AutoRound(auto_round) if !has("weight") => {
                let form = auto_round.form(path).unwrap_or(auto_round.usual);
                int(match auto_round.layout {
                    Layout::Gptq { zeros_less_one } => finder.gptq(&Gptq::of_auto_round(form, zeros_less_one))?,
                    Layout::Awq => finder.awq(form.group)?,
                })
            }
            Method::Compressed(compressed) => match compressed.target(path) {
                Some(Target::Int { form, act_order }) if has("weight_packed") || is(Dtype::I8) => {
                    int(finder.compressed(form, act_order)?)
                }
                Some(Target::Fp8(scales)) if is(Dtype::F8_E4M3) => Contents::Fp8(finder.fp8(scales)?),
                _ => return Ok(None),
            },
            Method::ModelSlim(description) if is(Dtype::I8) => match description.kind(path) {
                Some(kind) => int(finder.modelslim(kind, description)?),
                None => return Ok(None),
            },
            &Method::Fp8(scales) if is(Dtype::F8_E4M3) => Contents::Fp8(finder.fp8(scales)?),
            _ => return Ok(None),
        };
        // Outputs stay floats.
        finder.skip(&["output_scale", "output_zero_point"]);
        Ok(Some(Self { tensors: finder.tensors, contents }))
    }

    /// Whether the module's bias is already among its integers, so that a `.bias` beside them must not be added.
    pub fn holds_bias(&self) -> bool {
        matches!(&self.contents, Contents::Int(parts) if matches!(parts.scales, Scales::Calibrated { .. }))
    }

    pub fn into_module(self) -> Result<Quantized<'a>> {
        match self.contents {
            Contents::Int(parts) => parts.into_module().map(Quantized::Int),
            Contents::Fp8(module) => Ok(Quantized::Fp8(module)),
        }
    }
}

struct Finder<'a, 'p> {
    weights: &'a Weights,
    path: &'p str,
    shape: [usize; 2],
    tensors: Vec<&'a str>,
}

impl<'a> Finder<'a, '_> {
    fn gptq(&mut self, gptq: &Gptq) -> Result<Parts<'a>> {
        let ([outputs, inputs], mut form) = (self.shape, gptq.form);
        if gptq.varies {
            let words = self.extent("qweight", 0);
            form.int = IntType::from_bits(words * 32 / inputs).unwrap_or(form.int);
            form.group = self.group_size(form.group, self.extent("scales", 0));
        }
        let (fields, groups) = (32 / form.int.bits(), inputs.div_ceil(form.group));
        let values = self.take("qweight", &[inputs.div_ceil(fields), outputs], &[Dtype::I32])?;
        let scales = Scales::ByGroup(self.floats("scales", &[groups, outputs])?);
        let words = self.take("qzeros", &[groups, outputs.div_ceil(fields)], &[Dtype::I32])?.bytes();
        Ok(Parts {
            zeros: Zeros::Gptq { words, less_one: gptq.zeros_less_one },
            column_groups: self.column_groups("g_idx", gptq.act_order && groups > 1)?,
            ..self.parts(form, values, Packing::Gptq, scales)
        })
    }

    fn awq(&mut self, group: usize) -> Result<Parts<'a>> {
        let [outputs, inputs] = self.shape;
        let (words, groups) = (outputs.div_ceil(8), inputs.div_ceil(group));
        let values = self.take("qweight", &[inputs, words], &[Dtype::I32])?;
        let scales = Scales::ByGroup(self.floats("scales", &[groups, outputs])?);
        let zeros = Zeros::Awq(self.take("qzeros", &[groups, words], &[Dtype::I32])?.bytes());
        Ok(Parts { zeros, ..self.parts(awq_form(group), values, Packing::Awq, scales) })
    }

    fn fp8(&mut self, scales: Fp8Scales) -> Result<Fp8Module<'a>> {
        let [outputs, inputs] = self.shape;
        let codes = self.take("weight", &[outputs, inputs], &[Dtype::F8_E4M3])?.bytes();
        // Both are factors, whatever the name says.
        let name = if self.peek("weight_scale").is_some() { "weight_scale" } else { "weight_scale_inv" };
        let block = match scales {
            Fp8Scales::Blocks(block) => block,
            Fp8Scales::TensorOrRows if self.extent(name, 0) > 1 => [1, inputs],
            Fp8Scales::TensorOrRows => self.shape,
        };
        let scales = self.floats(name, &[outputs.div_ceil(block[0]), inputs.div_ceil(block[1])])?;
        // The weights are widened, so the input is never rounded to FP8.
        self.skip(&["input_scale", "input_zero_point", "activation_scale"]);
        self.tensors.extend(self.peek("weight_zero_point").filter(StoredTensor::is_all_zero).map(|zeros| zeros.name()));
        Ok(Fp8Module { codes, inputs, block, scales, order: None })
    }

    fn compressed(&mut self, mut form: Form, act_order: bool) -> Result<Parts<'a>> {
        let [outputs, inputs] = self.shape;
        let (fields, groups) = (32 / form.int.bits(), inputs.div_ceil(form.group));
        let (values, packing) = if self.peek("weight_packed").is_some() {
            (self.take("weight_packed", &[outputs, inputs.div_ceil(fields)], &[Dtype::I32])?, Packing::Offset)
        } else {
            form.int = IntType::Int8;
            (self.take("weight", &[outputs, inputs], &[Dtype::I8])?, Packing::Signed)
        };
        self.optional("weight_shape", &[2], &[Dtype::I64, Dtype::I32])?;
        let scales = Scales::ByRow(self.floats("weight_scale", &[outputs, groups])?);
        let name = "weight_zero_point";
        let zeros = match self.peek(name).map(|zeros| zeros.dtype()) {
            None if !form.zero_points => Zeros::None,
            Some(Dtype::I32) if packing == Packing::Offset => {
                Zeros::Compressed(self.take(name, &[outputs.div_ceil(fields), groups], &[Dtype::I32])?.bytes())
            }
            _ => Zeros::Signed(self.take(name, &[outputs, groups], &[Dtype::I8])?.bytes()),
        };
        let input = self.input(form, "input_zero_point")?;
        let column_groups = self.column_groups("weight_g_idx", act_order && groups > 1)?;
        Ok(Parts { zeros, column_groups, input, ..self.parts(form, values, packing, scales) })
    }

    fn modelslim(&mut self, kind: Kind, description: &Description) -> Result<Parts<'a>> {
        let [outputs, inputs] = self.shape;
        let stored_groups = if kind == Kind::W8A8Static { 1 } else { self.extent("weight_scale", 1) };
        let form = kind.form(self.group_size(description.group(), stored_groups));
        let table = [outputs, inputs.div_ceil(form.group)];
        let (values, packing) = if kind == Kind::W4A8Dynamic {
            // Row sums for a kernel with int8 activations, which are no part of the weights.
            self.skip(&["scale_bias"]);
            (self.take("weight", &[outputs.div_ceil(2), inputs], &[Dtype::I8])?, Packing::RowPairs)
        } else {
            (self.take("weight", &[outputs, inputs], &[Dtype::I8])?, Packing::Signed)
        };
        let scales = if kind == Kind::W8A8Static {
            self.optional("weight_scale", &table, FLOATS)?;
            self.take("input_offset", &[1], FLOATS_OR_I8)?;
            let biases = self.take("quant_bias", &[outputs], &[Dtype::I32])?.bytes();
            // An f16 model has the bits of each f32 in the low half of an i64.
            let products = self.take("deq_scale", &[outputs], &[FLOATS, &[Dtype::I64]].concat())?;
            let (float, step) = products.float_type().map_or((FloatType::F32, 2), |float| (float, 1));
            Scales::Calibrated { products: Floats { bytes: products.bytes(), float }, step, biases }
        } else {
            Scales::ByRow(self.floats("weight_scale", &table)?)
        };
        let zeros = self.optional("weight_offset", &table, FLOATS_OR_I8)?.map_or(Zeros::None, Zeros::MustBeZero);
        Ok(Parts { zeros, input: self.input(form, "input_offset")?, ..self.parts(form, values, packing, scales) })
    }

    fn parts(&self, form: Form, values: StoredTensor<'a>, packing: Packing, scales: Scales<'a>) -> Parts<'a> {
        let (bytes, stored_rows) = (values.bytes(), values.shape().first().unwrap_or(&1));
        let values = Packed { bytes, stride: bytes.len() / stored_rows, packing, int: form.int };
        Parts { shape: self.shape, form, values, scales, zeros: Zeros::None, column_groups: None, input: None }
    }

    fn input(&mut self, form: Form, offset: &str) -> Result<Option<(StoredTensor<'a>, Option<StoredTensor<'a>>)>> {
        if !matches!(form.activations, Activations::Static { .. }) {
            return Ok(None);
        }
        Ok(Some((self.take("input_scale", &[1], FLOATS)?, self.optional(offset, &[1], FLOATS_OR_I8)?)))
    }

    /// With act-order it is required, since without it most columns would get another group's scale.
    fn column_groups(&mut self, name: &str, is_required: bool) -> Result<Option<StoredTensor<'a>>> {
        (is_required || self.peek(name).is_some()).then(|| self.take(name, &[self.shape[1]], &[Dtype::I32])).transpose()
    }

    /// The size that gives a row `groups` groups: the `declared` one, unless only another does.
    fn group_size(&self, declared: usize, groups: usize) -> usize {
        match self.shape[1] {
            _ if groups <= 1 => WHOLE_ROW,
            inputs if inputs.div_ceil(declared) != groups && inputs.is_multiple_of(groups) => inputs / groups,
            _ => declared,
        }
    }

    /// The length of a tensor's axis, or 0 if there is no such thing.
    fn extent(&self, name: &str, axis: usize) -> usize {
        self.peek(name).and_then(|tensor| tensor.shape().get(axis).copied()).unwrap_or(0)
    }

    fn peek(&self, name: &str) -> Option<StoredTensor<'a>> {
        self.weights.find(&format!("{}.{name}", self.path))
    }

    /// Accounts for those of these tensors that are there, without using them.
    fn skip(&mut self, names: &[&str]) {
        for name in names {
            self.tensors.extend(self.peek(name).map(|tensor| tensor.name()));
        }
    }

    fn optional(&mut self, name: &str, shape: &[usize], dtypes: &[Dtype]) -> Result<Option<StoredTensor<'a>>> {
        self.peek(name).map(|_| self.take(name, shape, dtypes)).transpose()
    }

    fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Floats<'a>> {
        let tensor = self.take(name, shape, FLOATS)?;
        Ok(Floats { bytes: tensor.bytes(), float: tensor.float_type()? })
    }

    fn take(&mut self, name: &str, shape: &[usize], dtypes: &[Dtype]) -> Result<StoredTensor<'a>> {
        let name = format!("{}.{name}", self.path);
        let tensor = self.weights.get(&name)?;
        // Exporters differ on whether a column or a scalar keeps its last axis.
        let trimmed = |shape: &[usize]| shape.len() - shape.iter().rev().take_while(|&&size| size == 1).count();
        if tensor.shape()[..trimmed(tensor.shape())] != shape[..trimmed(shape)] {
            self.weights.get_shaped(&name, shape)?;
        }
        if !dtypes.contains(&tensor.dtype()) {
            let expected: Vec<_> = dtypes.iter().map(Dtype::to_string).collect();
            return Err(tensor.wrong_dtype(expected.join(" or ")));
        }
        self.tensors.push(tensor.name());
        Ok(tensor)
    }
}
