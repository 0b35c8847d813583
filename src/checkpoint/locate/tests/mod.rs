//! Lookup in caches and on a hub that the tests set up. They are unit tests so that they need not set variables.

use std::fs;

use tempfile::TempDir;

use super::*;

const ID: &str = "Owner/Model-0.6B";
const REPO: &str = "hf/models--Owner--Model-0.6B";
const WHOLE: [&str; 4] = [files::CONFIG, files::WEIGHTS, files::TOKENIZER, files::TOKENIZER_CONFIG];

fn offline(root: &TempDir) -> Sources {
    Sources {
        caches: Caches { hugging_face: root.path().join("hf"), modelscope: root.path().join("ms") },
        offline: true,
        #[cfg(feature = "hub")]
        hub: hub::Hub {
            endpoint: String::new(),
            token: Some("secret".into()),
            patience: std::time::Duration::from_secs(60),
        },
    }
}

fn find(sources: &Sources, model: impl AsRef<Path>) -> Result<PathBuf, String> {
    sources.locate(model.as_ref(), &mut |_, _| {}).map_err(|error| error.to_string())
}

fn fill(root: &TempDir, folder: &str, names: &[&str]) -> PathBuf {
    let dir = root.path().join(folder);
    fs::create_dir_all(&dir).unwrap();
    names.iter().for_each(|name| fs::write(dir.join(name), "{}").unwrap());
    dir
}

#[test]
fn variables_choose_the_caches() {
    let caches = |set: &[(&str, &str)]| {
        let found =
            Caches::new(|name| set.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()), Path::new("/u"));
        [found.hugging_face, found.modelscope].map(|path| path.display().to_string())
    };
    assert_eq!(caches(&[]), ["/u/.cache/huggingface/hub", "/u/.cache/modelscope"]);
    assert_eq!(caches(&[("XDG_CACHE_HOME", "/x"), ("MODELSCOPE_CACHE", "/m")]), ["/x/huggingface/hub", "/m"]);
    assert_eq!(caches(&[("XDG_CACHE_HOME", "/x"), ("HF_HOME", "~/h")])[0], "/u/h/hub");
    assert_eq!(caches(&[("HF_HOME", "/h"), ("HF_HUB_CACHE", "/c")])[0], "/c");
}

#[test]
fn every_cache_layout_is_found() {
    for folder in [
        &format!("{REPO}/snapshots/abc"),
        "ms/hub/models/Owner/Model-0___6B",
        "ms/models/Owner/Model-0___6B",
        "ms/hub/Owner/Model-0.6B",
        "ms/models/Owner--Model-0.6B/snapshots/master",
    ] {
        let root = TempDir::new().unwrap();
        let dir = fill(&root, folder, &WHOLE);
        assert_eq!(find(&offline(&root), ID), Ok(dir));
    }
}

#[test]
fn the_main_revision_is_chosen_by_id_and_by_path() {
    let root = TempDir::new().unwrap();
    let [_, main, _] = ["a", "b", "c"].map(|commit| fill(&root, &format!("{REPO}/snapshots/{commit}"), &WHOLE));
    let (sources, repo) = (offline(&root), root.path().join(REPO));
    assert!(find(&sources, &repo).unwrap_err().contains("no main revision"));
    fs::write(fill(&root, &format!("{REPO}/refs"), &[]).join("main"), "b\n").unwrap();
    for name in [Path::new(ID), &repo, &main] {
        assert_eq!(find(&sources, name).as_ref(), Ok(&main));
    }
}

#[test]
fn a_partial_copy_is_not_a_model() {
    let root = TempDir::new().unwrap();
    assert!(find(&offline(&root), ID).unwrap_err().contains("nor cached in"));
    let partial = fill(&root, &format!("{REPO}/snapshots/abc"), &[files::CONFIG, "one"]);
    fs::write(partial.join(files::WEIGHTS_INDEX), r#"{"weight_map": {"a": "one", "b": "two"}}"#).unwrap();
    assert!(find(&offline(&root), ID).unwrap_err().contains("is incomplete"));
    let whole = fill(&root, "ms/models/Owner/Model-0___6B", &WHOLE);
    assert_eq!(find(&offline(&root), ID), Ok(whole));
}

#[test]
fn a_file_is_not_a_model() {
    let root = TempDir::new().unwrap();
    let dir = fill(&root, "model", &[files::CONFIG, "q4.gguf"]);
    assert!(find(&offline(&root), dir.join(files::CONFIG)).unwrap_err().contains("give the folder"));
    assert!(find(&offline(&root), dir.join("q4.gguf")).unwrap_err().contains("GGUF"));
}

#[cfg(feature = "hub")]
mod downloads;
