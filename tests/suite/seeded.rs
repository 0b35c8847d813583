//! Models whose weights come from a formula, so that only transformers' results for them are stored.

use std::fs;
use std::path::Path;

use half::bf16;
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;

use crate::checkpoint_fixture::Folder;
use crate::quantised_fixture::Files;

#[derive(Deserialize)]
struct Listing {
    version: u32,
    config: Value,
    tensors: Vec<Formula>,
}

#[derive(Deserialize)]
struct Formula {
    name: String,
    shape: Vec<usize>,
    f32: bool,
    seed: u32,
    mean: f32,
    step: f32,
}

impl Formula {
    /// As `Seeded.tensor` in `scripts/fixtures/seeded.py`.
    fn values(&self) -> Vec<f32> {
        let mix = |x: u32| (x ^ (x >> 16)).wrapping_mul(0x45D_9F3B);
        let value = |index: usize| {
            let level = mix(mix(self.seed.wrapping_add(index as u32))) >> 24;
            self.mean + self.step * (level as f32 - 127.5)
        };
        (0..self.shape.iter().product()).map(value).collect()
    }
}

/// The model that `listing` describes. `edit` is given each tensor's name and values.
pub fn write(listing: &Path, edit: impl Fn(&str, &mut [f32])) -> Folder {
    let listing: Listing = serde_json::from_slice(&fs::read(listing).unwrap()).unwrap();
    assert_eq!(listing.version, 1);
    let mut files = Files::default();
    for tensor in listing.tensors {
        let mut values = tensor.values();
        edit(&tensor.name, &mut values);
        if tensor.f32 {
            files.put(tensor.name, Dtype::F32, &tensor.shape, &values);
        } else {
            files.put(tensor.name, Dtype::BF16, &tensor.shape, &Vec::from_iter(values.into_iter().map(bf16::from_f32)));
        }
    }
    let folder = Folder::new();
    files.write(&folder, "model.safetensors");
    folder.write_json("config.json", &listing.config);
    folder
}
