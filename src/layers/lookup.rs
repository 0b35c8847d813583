//! The error for a path that names none of a model's blocks.

use crate::Error;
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
