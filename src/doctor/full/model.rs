//! The tiny model, built into the binary with its golden dump from transformers.

use std::path::Path;

use tempfile::TempDir;

use crate::acl::Device;
use crate::checkpoint::IntType;
use crate::doctor::{Check, Subject};
use crate::validate::Validation;
use crate::{Engine, Error, Request, Result};

const GOLDEN: &str = "golden/dump.safetensors";
static FILES: [(&str, &[u8]); 4] = [
    ("config.json", include_bytes!("../../../test-data/tiny-qwen3-moe/config.json")),
    ("model.safetensors", include_bytes!("../../../test-data/tiny-qwen3-moe/model.safetensors")),
    ("tokenizer.json", include_bytes!("../../../test-data/tiny-qwen3-moe/tokenizer.json")),
    (GOLDEN, include_bytes!("../../../test-data/golden/tiny-qwen3-moe.safetensors")),
];

pub(super) fn checks(&Subject { device, log, .. }: &Subject) {
    let check = |name: &str, run: &dyn Fn(&Path) -> Result<()>| {
        log.check(name, |name| Check::of(name, unpack().and_then(|folder| run(folder.path())).map(|()| None)));
    };
    check("validate the built-in model", &|model| {
        let report = Validation::new(model, model.join(GOLDEN)).run(device)?;
        if report.passed() { Ok(()) } else { Err(Error::WrongResult(report.to_string())) }
    });
    for (how, eager, int) in [
        ("eagerly", true, None),
        ("with graphs", false, None),
        ("in int8", false, Some(IntType::Int8)),
        ("in int4", false, Some(IntType::Int4)),
    ] {
        check(&format!("generate from the built-in model {how}"), &|model| generate(model, device, eager, int));
    }
}

fn unpack() -> Result<TempDir> {
    let write = || {
        let folder = tempfile::tempdir()?;
        std::fs::create_dir(folder.path().join("golden"))?;
        FILES.iter().try_for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes))?;
        Ok(folder)
    };
    write().map_err(|cause| Error::Write { path: std::env::temp_dir(), cause })
}

/// Twice, since a graph is replayed only after a step that has captured it.
fn generate(model: &Path, device: &Device, eager: bool, int: Option<IntType>) -> Result<()> {
    const EXPECTED: &str = " Paris.";
    let mut builder = Engine::builder(model).on_device(device.clone()).max_model_len(64).max_batch(1).eager(eager);
    if let Some(int) = int {
        builder = builder.quantize(int);
    }
    let engine = builder.build()?;
    for _ in 0..2 {
        let text =
            engine.submit(Request::text("The capital of France is").temperature(0.0).max_tokens(8))?.wait()?.text;
        if !text.starts_with(EXPECTED) {
            return Err(Error::WrongResult(format!("a wrong result: it wrote {text:?} in place of {EXPECTED:?}")));
        }
    }
    Ok(())
}
