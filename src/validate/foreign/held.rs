//! Reads the taps that someone's tensors hold, in the shapes that the model gives them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::names::{self, TOKEN_IDS};
use crate::Result;
use crate::acl::DType;
use crate::checkpoint::{Checkpoint, Router};
use crate::validate::prompt::{self, Prompt};
use crate::validate::tap::{EMBEDDING, EXPERT_IDS, EXPERT_WEIGHTS, LOGITS, ROUTER_LOGITS, block_of_ids};
use crate::validate::tensors::{Array, Tensors};
use crate::validate::twin::Anchors;

/// Four roundoffs of bf16. Two logits, or their probabilities, that are within this share can change places.
const TIE: f32 = 1.0 / 64.0;

pub(super) struct Held<'a> {
    tensors: &'a Tensors,
    checkpoint: &'a Checkpoint,
    /// The name in `tensors` of each module's output.
    pub(super) modules: BTreeMap<String, &'a str>,
    pub(super) values: Anchors,
    /// What a report calls each of `values`.
    pub(super) names: HashMap<String, String>,
    used: BTreeSet<&'a str>,
    /// The 16-bit types that can hold every value so far. Values are often widened before they are saved.
    narrow_types: Vec<DType>,
}

impl<'a> Held<'a> {
    pub(super) fn new(tensors: &'a Tensors, checkpoint: &'a Checkpoint) -> Result<Self> {
        let (modules, narrow_types) = (names::modules(tensors)?, vec![DType::Bf16, DType::F16]);
        Ok(Self { tensors, checkpoint, modules, values: [].into(), names: [].into(), used: [].into(), narrow_types })
    }

    pub(super) fn token_ids(&mut self, prompt: Option<&Prompt>) -> Result<Vec<u32>> {
        let given = prompt.map(|prompt| prompt.token_ids(self.checkpoint)).transpose()?;
        let Some(&name) = self.modules.get(TOKEN_IDS) else {
            let problem = "has no `input_ids`; save them with the tensors, or give them with --prompt-ids or --prompt";
            return prompt::checked(
                given.ok_or_else(|| self.tensors.refusal(problem.into()))?,
                self.checkpoint.config(),
            );
        };
        let array = self.tensors.read(name)?;
        let (values, shape) = (array.values(), &array.shape);
        if shape.iter().filter(|&&axis| axis > 1).count() > 1 {
            return Err(self.tensors.refusal(format!("has {name} of shape {shape:?}; save the run of one sequence")));
        }
        let ids = Vec::from_iter(values.iter().map(|&id| id as u32));
        if ids.iter().zip(&values).any(|(&id, &value)| id as f32 != value) || array.dtype.size() < 4 {
            return Err(self.tensors.refusal(format!("has {name} that are no token ids; save them as int32 or int64")));
        }
        if given.is_some_and(|given| given != ids) {
            return Err(self.tensors.refusal(format!("has {name} that differ from the prompt given; leave that out")));
        }
        self.used.insert(name);
        prompt::checked(ids, self.checkpoint.config())
    }

    /// Reads `tap`, of so many `tokens` and of `shape` for each, if it is held.
    pub(super) fn take(&mut self, tap: &str, tokens: usize, shape: &[usize]) -> Result<()> {
        let is_there = |modules: &Vec<String>| modules.iter().all(|module| self.modules.contains_key(module));
        let Some(modules) = names::sources(tap).into_iter().find(is_there) else { return Ok(()) };
        let (width, mut parts) = (shape.iter().product::<usize>() / modules.len(), Vec::new());
        for module in &modules {
            let name = self.modules[module];
            let Some(values) = self.rows(tap, name, &self.tensors.read(name)?, [tokens, width])? else { return Ok(()) };
            parts.push(values);
        }
        let rows = (0..tokens).flat_map(|token| parts.iter().flat_map(move |part| &part[token * width..][..width]));
        let mut values = Vec::from_iter(rows.copied());
        // DeepSeek's router works in f32 whatever the rest does.
        let is_grouped = self.checkpoint.config().moe.as_ref().is_some_and(|moe| moe.router != Router::Softmax);
        let is_f32 = is_grouped && (tap.ends_with(ROUTER_LOGITS) || tap.ends_with(EXPERT_WEIGHTS));
        if block_of_ids(tap).is_none() && !is_f32 {
            self.narrow_types.retain(|dtype| dtype.decode(&dtype.encode(&values)) == values);
        }
        // These two taps include a factor that transformers applies after the module.
        let multipliers = self.checkpoint.config().multipliers;
        let factor = match modules[0].as_str() {
            EMBEDDING => multipliers.embedding,
            LOGITS => multipliers.logits,
            _ => 1.0,
        };
        values.iter_mut().for_each(|value| *value *= factor as f32);
        self.used.extend(modules.iter().map(|module| self.modules[module]));
        self.names.insert(tap.into(), if let [module] = &modules[..] { module.clone() } else { tap.into() });
        self.values.insert(tap.into(), values);
        Ok(())
    }

    /// `None` for a tensor that is rightly there, but is not the tap.
    fn rows(&self, tap: &str, name: &str, array: &Array, [tokens, width]: [usize; 2]) -> Result<Option<Vec<f32>>> {
        let (values, shape) = (array.values(), &array.shape);
        // transformers gives DeltaNet's gated norm a row for each head of each token.
        let is_by_head = tap.ends_with(".linear_attn.norm") && shape.len() == 2;
        let has_token_axis =
            shape.first() == Some(&tokens) || shape.starts_with(&[1, tokens]) || tokens == 1 || is_by_head;
        let fits =
            has_token_axis && values.len() == tokens * width && array.dtype.is_float() != tap.ends_with(EXPERT_IDS);
        let is_distribution =
            |row: &[f32]| row.iter().all(|&p| p >= 0.0) && (row.iter().sum::<f32>() - 1.0).abs() < 0.02;
        let is_something_else = match block_of_ids(tap) {
            // Without the logits that led to it, a choice cannot be told from a wrong one.
            Some(block) => !fits || !self.values.contains_key(&format!("{block}{ROUTER_LOGITS}")),
            // In some releases of transformers a router returns probabilities, or its choice first.
            None if tap.ends_with(ROUTER_LOGITS) => !fits || values.chunks(width).all(is_distribution),
            // `generate` computes only the last token's logits.
            None => tap == LOGITS && !fits && values.len() == width,
        };
        let experts = 0.0..self.checkpoint.config().moe.as_ref().map_or(0, |moe| moe.num_experts) as f32;
        let problem = if is_something_else {
            return Ok(None);
        } else if !fits {
            format!(
                "as {} {shape:?}, but the model computes {width} floats for each of the {tokens} tokens there; save one \
                 forward pass of this model over those tokens",
                array.dtype
            )
        } else if values.iter().any(|value| !value.is_finite()) {
            "with NaN or infinite values; mend the run that made it".into()
        } else if block_of_ids(tap).is_some() && !values.iter().all(|id| experts.contains(id)) {
            "with an expert that the model does not have; save a run of this model".into()
        } else if block_of_ids(tap).is_some_and(|block| !self.follow_logits(block, &values)) {
            "with experts that do not have the largest of its router's logits; mend the run that made it".into()
        } else {
            return Ok(Some(values));
        };
        Err(self.tensors.refusal(format!("holds {name} {problem}")))
    }

    /// Whether a softmax router could choose `ids` from the held logits of `block`. The judge takes that for granted.
    fn follow_logits(&self, block: &str, ids: &[f32]) -> bool {
        let moe = self.checkpoint.config().moe.as_ref();
        let Some(moe) = moe.filter(|moe| moe.router == Router::Softmax) else { return true };
        let logits = &self.values[&format!("{block}{ROUTER_LOGITS}")];
        ids.chunks(moe.top_k).zip(logits.chunks(moe.num_experts)).all(|(ids, logits)| {
            let weakest = ids.iter().map(|&id| logits[id as usize]).fold(f32::INFINITY, f32::min);
            let others = Vec::from_iter((0..logits.len()).filter(|&expert| !ids.contains(&(expert as f32))));
            others.len() + ids.len() == logits.len()
                && others.iter().all(|&expert| logits[expert] - weakest <= TIE * (1.0 + weakest.abs()))
        })
    }

    /// The type that the values were computed in, if that has 16 bits.
    pub(super) fn narrow_type(&self) -> Option<DType> {
        self.narrow_types.first().copied()
    }

    pub(super) fn unused(&self) -> Vec<String> {
        self.tensors.names().filter(|name| !self.used.contains(name)).map(String::from).collect()
    }
}
