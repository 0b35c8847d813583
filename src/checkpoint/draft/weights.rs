//! An EAGLE3 head's tensors, and what it takes from its target.

use std::path::Path;

use safetensors::Dtype;

use super::Eagle3Config;
use crate::checkpoint::files::{self, DOWNLOAD_AGAIN, Listing};
#[cfg(feature = "tensor-files")]
use crate::checkpoint::torch::read_weights as from_torch;
use crate::checkpoint::{Checkpoint, Error, Result, StoredTensor, Weights, reconcile, spare};

/// What is added to each of the head's token ids to give the target's.
pub(in crate::checkpoint) const TOKEN_OFFSETS: &str = "d2t";
const FOR_TRAINING: [&str; 3] = ["t2d", "verifier_lm_head.weight", "verifier_norm.weight"];
const ROTATION: &str = "global_rotation";

/// Opens the head's files, notes in `config` what they hold, and checks them against it.
pub(super) fn open(dir: &Path, config: &mut Eagle3Config, target: &Checkpoint) -> Result<Weights> {
    let names = files::list(dir);
    let mut weights = match Listing::among(&names) {
        None if names.contains(files::TORCH_WEIGHTS) => from_torch(&dir.join(files::TORCH_WEIGHTS))?,
        _ => Weights::open(dir)?,
    };
    FOR_TRAINING.into_iter().for_each(|name| weights.remove(name));
    spare::remove(&config.layer, &mut weights);
    if weights.contains("layers.0.hidden_norm.weight") {
        config.contents.layer_path = "layers.0";
    }

    let spec = config.spec();
    let (embedding, lm_head) = (spec.model.embedding.weight_name(), spec.model.head.weight_name());
    let targets = target.weights.get(&target.config.spec().embedding.weight_name())?;
    // Heads are trained with the target's embedding, and some store it again.
    if weights.find(&embedding).is_some_and(|own| own.equals(targets)) {
        weights.remove(&embedding);
    }
    let contents = &mut config.contents;
    contents.has_embedding = weights.contains(&embedding);
    contents.maps_tokens |= weights.find(TOKEN_OFFSETS).is_some_and(|offsets| !offsets.is_all_zero());
    contents.has_lm_head = contents.maps_tokens || weights.contains(&lm_head);
    if !contents.has_lm_head
        && (spec.rotation.is_some() || (contents.has_embedding && config.layer.tie_word_embeddings))
    {
        // A rotated model's head has its last norm folded in, which cannot be taken out again.
        let what = "a head with no `lm_head`, for a rotated (QuaRot) model or tied to an embedding of its own,";
        return Err(Error::unsupported(dir, what, "use a head that has an `lm_head`"));
    }
    if contents.maps_tokens {
        config.token_ids(&weights)?;
    } else {
        weights.remove(TOKEN_OFFSETS);
    }
    if let Some((module, file)) = spec.rotation.zip(target.config.rotation_file()) {
        let path = target.dir.join(file);
        weights.adopt(Weights::map(path.clone(), [path], |_| None)?, ROTATION, &module.weight_name())?;
    }
    reconcile::reconcile_eagle3(config, &mut weights)?;
    Ok(weights)
}

#[cfg(not(feature = "tensor-files"))]
fn from_torch(path: &Path) -> Result<Weights> {
    Err(Error::unsupported(path, "PyTorch's format", "turn on the `tensor-files` feature of ascend-llm to read it"))
}

impl Eagle3Config {
    /// The target's id for each of the head's tokens. A card checks no index, so all are checked here.
    pub fn token_ids(&self, weights: &Weights) -> Result<Vec<u32>> {
        let tensor = weights.get_shaped(TOKEN_OFFSETS, &[self.draft_vocab_size])?;
        let id = |(offset, token): (i64, i64)| {
            let id = u32::try_from(token.saturating_add(offset)).ok();
            id.filter(|&id| (id as usize) < self.layer.vocab_size).ok_or_else(|| {
                let vocabulary = self.layer.vocab_size;
                let problem = format!(
                    "has {offset} at {token} in `{TOKEN_OFFSETS}`, and their sum is outside the vocabulary of {vocabulary}"
                );
                Error::bad_file(tensor.file(), problem, DOWNLOAD_AGAIN)
            })
        };
        integers(tensor)?.into_iter().zip(0..).map(id).collect()
    }
}

fn integers(tensor: StoredTensor) -> Result<Vec<i64>> {
    match tensor.dtype() {
        Dtype::I64 => Ok(tensor.bytes().as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect()),
        Dtype::I32 => Ok(tensor.bytes().as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes).into()).collect()),
        _ => Err(tensor.wrong_dtype("I64 or I32".into())),
    }
}
