//! Folders with a file for each tensor: plain ones, and msprobe's dumps.

use std::path::{Path, PathBuf};

use super::{Entries, Parsed, npy, torch};

/// msprobe writes `step0/rank0/dump_tensor_data/`, with `proc1234` in place of the rank if there is none.
const MSPROBE_DATA: &str = "dump_tensor_data";

pub(super) fn list(path: &Path) -> Parsed<(&'static str, Entries)> {
    let folder = tensor_folder(path)?;
    let files = children(&folder)?.into_iter().filter(|file| file.is_file()).filter_map(|file| {
        let (name, extension) = file.file_name()?.to_str()?.rsplit_once('.')?;
        let read: fn(&Path) -> _ = match extension {
            "npy" => npy::read,
            "pt" => torch::read_one,
            _ => return None,
        };
        // macOS leaves a `._` twin of each file in archives and on shared drives.
        (!name.starts_with('.')).then(|| name.to_owned()).map(|name| (name, file.clone(), read))
    });
    let files: Vec<_> = files.collect();
    let is_msprobe = folder.ends_with(MSPROBE_DATA) || files.iter().any(|(name, ..)| msprobe_name(name).is_some());
    let mut entries = Entries::new();
    for (name, file, read) in files {
        // What is not a module's first result keeps its file's name, and so is no module's.
        let name = msprobe_name(&name).unwrap_or(name);
        if entries.insert(name.clone(), Box::new(move || read(&file))).is_some() {
            return Err(format!("has two files for {name}; remove one"));
        }
    }
    if entries.is_empty() {
        return Err("is a folder without .npy or .pt files; msprobe saves them only with \"task\": \"tensor\"".into());
    }
    Ok((if is_msprobe { "an msprobe dump" } else { "a folder of tensors" }, entries))
}

fn children(folder: &Path) -> Parsed<Vec<PathBuf>> {
    let paths = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    paths.map_err(|cause| format!("cannot be read: {cause}"))
}

/// Goes down through msprobe's folders for as long as there is one way to go.
fn tensor_folder(path: &Path) -> Parsed<PathBuf> {
    let mut folder = path.to_owned();
    // A process without a rank, beside those with one, only prepared data.
    for level in [&["step"][..], &["rank", "proc"]] {
        let children = children(&folder)?;
        let numbered = |prefix: &&str| {
            let is_numbered = |child: &&PathBuf| {
                let number = child.file_name().and_then(|name| name.to_str()?.strip_prefix(*prefix));
                number.is_some_and(|number| number.parse::<u64>().is_ok()) && child.is_dir()
            };
            Some(Vec::from_iter(children.iter().filter(is_numbered))).filter(|found| !found.is_empty())
        };
        let Some(mut found) = level.iter().find_map(numbered) else { continue };
        found.sort();
        if found.len() > 1 {
            return Err(format!("holds {} of msprobe's dumps; name one, such as {}", found.len(), found[0].display()));
        }
        folder = found[0].clone();
    }
    Ok(Some(folder.join(MSPROBE_DATA)).filter(|data| data.is_dir()).unwrap_or(folder))
}

/// `Module.{path}.{class}.forward.0.output.{item}` as `{path}.{item}`, and the embedding's input as `input_ids`.
fn msprobe_name(file: &str) -> Option<String> {
    let (module, part) = file.strip_prefix("Module.")?.split_once(".forward.0.")?;
    let (path, _class) = module.rsplit_once('.')?;
    if path.ends_with("embed_tokens") && part == "input.0" {
        return Some("input_ids".into());
    }
    Some(format!("{path}{}", part.strip_prefix("output")?))
}
