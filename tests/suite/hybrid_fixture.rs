//! A small hybrid of each `model_type`: gated DeltaNet, gated attention, then DeltaNet again. Their states decay slowly,
//! so a lost one shows. `test-data/README.md` describes their references.

use std::fs;
use std::path::{Path, PathBuf};

use crate::checkpoint_fixture::Folder;
use crate::{common, seeded};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Next,
    /// Under `text_config`, as released.
    Moe,
    /// With one key head, of which two ranks hold copies.
    MoeText,
    /// It has no experts, and so no ties between them.
    Dense,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Next, Self::Moe, Self::MoeText, Self::Dense];

    pub fn model_type(self) -> &'static str {
        match self {
            Self::Next => "qwen3_next",
            Self::Moe => "qwen3_5_moe",
            Self::MoeText => "qwen3_5_moe_text",
            Self::Dense => "qwen3_5",
        }
    }
}

pub fn data(kind: Kind, name: &str) -> PathBuf {
    common::repository_path("test-data/seeded-hybrids").join(kind.model_type()).join(name)
}

/// The model, with the tiny model's tokenizer of 768 tokens.
pub fn write(kind: Kind) -> Folder {
    write_with(kind, |_, _| {})
}

/// `edit` is given each tensor's name and values.
pub fn write_with(kind: Kind, edit: impl Fn(&str, &mut [f32])) -> Folder {
    let folder = seeded::write(&data(kind, "model.json"), edit);
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        folder.write(name, fs::read(Path::new(common::TINY).join(name)).unwrap());
    }
    folder
}
