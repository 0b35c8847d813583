//! Making a case of a live call.

use std::collections::BTreeMap;

use acl_sys::Operator;
use serde_json::json;

use super::{Case, Results, Stored, Ties, Tolerance};
use crate::acl::launch::{Arg, Call, Role};
use crate::acl::ops::CausalMask;
use crate::acl::{DType, Result, Stream, Tensor};

impl Case {
    /// Copies the arguments of a call that is yet to be queued. [`expect_results_of`](Self::expect_results_of) completes
    /// the case.
    pub(crate) fn of_call(call: &Call) -> Result<Self> {
        let mut case = Self {
            operator: call.operator,
            inputs: BTreeMap::new(),
            expected: BTreeMap::new(),
            args: BTreeMap::new(),
            views: BTreeMap::new(),
            causal_mask: None,
            ignored: unspecified_outputs(call).iter().map(|&name| name.into()).collect(),
            valid_rows: BTreeMap::new(),
            ties: BTreeMap::new(),
            tolerance: Tolerance::default(),
            refusal: None,
            source: None,
        };
        for (name, arg) in call.args {
            let value = match *arg {
                Arg::None | Arg::Tensor(..) | Arg::List(..) => continue,
                Arg::Ints(values) => json!(values),
                Arg::Scalar(value, dtype) => json!({ "scalar": value, "dtype": dtype.to_stored() }),
                Arg::Str(text) => json!(text.to_string_lossy()),
                Arg::Int(value) => json!(value),
                Arg::Float(value) => json!(value),
                Arg::Bool(value) => json!(value),
                Arg::Single(value) => json!(value),
                Arg::Floats(values) => json!(values),
                Arg::Bools(values) => json!(values),
            };
            case.args.insert(c_name(call.operator, name).into(), value);
        }
        for (name, tensor, role) in named_tensors(call) {
            if role != Role::Input {
                case.expected.insert(name.clone(), Stored::blank(tensor.dtype(), tensor.shape()));
            }
            // Attention's wrapper takes no mask but the causal one.
            if name.starts_with("attenMask") && tensor.shape() == [CausalMask::SIDE; 2] {
                case.causal_mask = Some(name);
            } else if role != Role::Output {
                let (memory, view) = Stored::memory_of(tensor)?;
                case.views.extend(view.map(|view| (name.clone(), view)));
                case.inputs.insert(name, memory);
            }
        }
        case.allow_for_rounding();
        Ok(case)
    }

    /// Runs the call on `reference`, and expects those results from now on.
    pub(crate) fn expect_results_of(&mut self, reference: &Stream) -> Result<()> {
        self.expected = self.run(reference)?.0;
        for unspecified in &self.ignored {
            self.expected.entry(unspecified.clone()).and_modify(|stored| stored.bytes.fill(0));
        }
        if let Some(counts) = self.group_counts() {
            self.valid_rows.insert("out.0".into(), counts.iter().sum());
        }
        if self.operator == Operator::GroupedMatmulSwigluQuantWeightNZ {
            let used = self.indices("groupList").and_then(|ends| ends.last().copied()).unwrap_or(0);
            self.valid_rows.extend(["output", "outputScale"].map(|name| (name.into(), used)));
        }
        self.source = Some(format!("device {} of ascend-llm {}", reference.device(), env!("CARGO_PKG_VERSION")));
        Ok(())
    }

    /// Each expert's number of rows, if this is a grouped product that is given them as counts.
    pub(super) fn group_counts(&self) -> Option<Vec<usize>> {
        self.args.get("groupListType").filter(|kind| **kind == 1)?;
        self.indices("groupListOptional")
    }

    pub(super) fn indices(&self, name: &str) -> Option<Vec<usize>> {
        let stored = self.inputs.get(name)?;
        let values = self.views.get(name).map_or_else(|| stored.values(), |view| stored.gather(view).values());
        Some(values.into_iter().map(|value| value as usize).collect())
    }

    /// The limits are those of the vectors that Huawei's reference functions computed.
    fn allow_for_rounding(&mut self) {
        use Operator::*;
        let has = |dtype| self.expected.values().any(|stored| stored.dtype == dtype);
        let is_attention = matches!(self.operator, FusedInferAttentionScore | FusedInferAttentionScoreV4);
        let is_weight_only = self.inputs.keys().any(|name| name.starts_with("antiquantScale"));
        let quantises = has(DType::I8) && matches!(self.operator, DynamicQuant | AscendQuantV3 | MoeInitRoutingV3);
        let norms_to_int8 = matches!(self.operator, AddRmsNormQuant | AddRmsNormQuantV2 | AddRmsNormDynamicQuant);
        let gates_to_int8 = self.operator == GroupedMatmulSwigluQuantWeightNZ;
        let limit = match self.operator {
            _ if gates_to_int8 => 1e-4,
            _ if quantises => 1e-5,
            IndexSelect | ScatterNdUpdate | InplaceCopy | Cast | Neg | Topk | MoeInitRoutingV2 | MoeInitRoutingV3 => {
                0.0
            }
            Gather | Sort => 0.0,
            _ if has(DType::Bf16) && is_weight_only => 8e-3,
            _ if is_weight_only => 2e-3,
            _ if has(DType::Bf16) && is_attention => 1e-2,
            _ if has(DType::Bf16) => 6e-3,
            _ if has(DType::F16) && is_attention => 2e-3,
            _ if has(DType::F16) => 1e-3,
            _ if has(DType::F32) => 1e-5,
            _ => 0.0,
        };
        self.tolerance = Tolerance { rel_l2: limit, int8_ties: quantises || norms_to_int8 || gates_to_int8 };
        let (output, scores, within) = match self.operator {
            // Logits this close give probabilities that may round to the same value.
            MoeGatingTopKSoftmax | MoeGatingTopKSoftmaxV2 => ("expertIdxOut", "x", 2.0 * limit),
            ArgMax | Argsort => ("out", "self", 0.0),
            Topk => ("indicesOut", "self", 0.0),
            _ => return,
        };
        self.ties.insert(output.into(), Ties { scores: scores.into(), within });
    }
}

impl Call<'_> {
    /// Waits for the call, once queued, and copies what it wrote.
    pub(crate) fn results(&self) -> Result<Results> {
        let written = named_tensors(self).filter(|(_, _, role)| *role != Role::Input);
        written.map(|(name, tensor, _)| Ok((name, Stored::elements_of(tensor)?))).collect::<Result<_>>().map(Results)
    }
}

/// Outputs that must be passed although the modes that we use leave them unwritten.
fn unspecified_outputs(call: &Call) -> &'static [&'static str] {
    let quantises = call.tensors().any(|(_, tensor, _)| tensor.dtype() == DType::I8);
    match call.operator {
        Operator::AddRmsNormQuant | Operator::AddRmsNormQuantV2 => &["y2Out"],
        Operator::AddRmsNormDynamicQuant => &["y2Out", "scale2Out"],
        Operator::GroupedMatmulSwigluQuantWeightNZ => &["outputOffset"],
        Operator::MoeGatingTopK => &["outOut"],
        Operator::MoeInitRoutingV2 => &["expertTokensBeforeCapacityOutOptional"],
        Operator::MoeInitRoutingV3 if !quantises => &["expandedScaleOut"],
        _ => &[],
    }
}

/// A call may leave the suffix off a parameter's name, and a case may not.
fn c_name(operator: Operator, name: &str) -> &str {
    let mut names = operator.params().iter().map(|param| param.name);
    names.find(|full| full.strip_suffix("Optional") == Some(name)).unwrap_or(name)
}

fn named_tensors<'a>(call: &Call<'a>) -> impl Iterator<Item = (String, &'a Tensor, Role)> {
    let operator = call.operator;
    call.args.iter().flat_map(move |(name, arg)| {
        let (name, (tensors, role)) = (c_name(operator, name), arg.tensors());
        tensors.iter().enumerate().map(move |(index, tensor)| {
            (if matches!(arg, Arg::List(..)) { format!("{name}.{index}") } else { name.into() }, tensor, role)
        })
    })
}
