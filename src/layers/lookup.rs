//! The error for a path that names none of a model's blocks.

use crate::Error;
use crate::checkpoint::spec::MixerSpec;
use crate::weights::Loader;

pub(super) fn no_such_block(loader: &Loader, path: &str) -> Error {
    let layers = &loader.spec().layers;
    let last = layers.last().expect("a model has a layer");
    Error::InvalidInput(format!(
        "{path} is not a block of this kind in the model, whose last blocks are {} and {}",
        last.mixer.path(),
        last.mlp.path()
    ))
}

/// The error for a `path` at which the model has no attention of the kind that was asked for.
pub(super) fn no_such_mixer(loader: &Loader, path: &str) -> Error {
    Error::InvalidInput(match loader.spec().mixer(path) {
        Some(MixerSpec::Grouped(_)) => format!("{path} is grouped-query attention; load it as Attention"),
        Some(MixerSpec::Latent(_)) => format!("{path} is latent attention; load it as LatentAttention"),
        Some(MixerSpec::DeltaNet(_)) => format!("{path} is linear attention; load it as GatedDeltaNet"),
        None => return no_such_block(loader, path),
    })
}
