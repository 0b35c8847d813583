//! Lookup in caches and on a hub that the tests set up. They are unit tests so that they need not set variables.

use std::fs;

use tempfile::TempDir;

use super::*;

const ID: &str = "Owner/Model-0.6B";
const REPO: &str = "hf/models--Owner--Model-0.6B";
const WHOLE: [&str; 4] = [files::CONFIG, files::WEIGHTS, files::TOKENIZER, files::TOKENIZER_CONFIG];

fn variables(set: &[(&str, &str)]) -> Variables {
    Variables { values: set.iter().map(|&(name, value)| (name.into(), value.into())).collect(), home: "/u".into() }
}

/// With the caches and the home folder in `root`.
fn sources(root: &TempDir, set: &[(&str, &str)]) -> Sources {
    let set = [&[("HF_HUB_CACHE", "~/hf"), ("MODELSCOPE_CACHE", "~/ms")], set].concat();
    Sources::new(&Variables { home: root.path().into(), ..variables(&set) })
}

fn offline(root: &TempDir) -> Sources {
    sources(root, &[("HF_HUB_OFFLINE", "1")])
}

fn set_ref(root: &TempDir, branch: &str, commit: &str) {
    fs::write(fill(root, &format!("{REPO}/refs"), &[]).join(branch), commit).unwrap();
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
        let found = Caches::new(&variables(set));
        [found.hugging_face, found.modelscope].map(|path| path.display().to_string())
    };
    assert_eq!(caches(&[]), ["/u/.cache/huggingface/hub", "/u/.cache/modelscope"]);
    assert_eq!(caches(&[("XDG_CACHE_HOME", "/x"), ("MODELSCOPE_CACHE", "/m")]), ["/x/huggingface/hub", "/m"]);
    assert_eq!(caches(&[("XDG_CACHE_HOME", "/x"), ("HF_HOME", "~/h")])[0], "/u/h/hub");
    assert_eq!(caches(&[("HF_HOME", "/h"), ("HF_HUB_CACHE", "/c")])[0], "/c");
    assert_eq!(caches(&[("HF_HOME", "$A/${B}/$UNSET"), ("A", "/a"), ("B", "b")])[0], "/a/b/$UNSET/hub");
    assert_eq!(
        caches(&[("HF_HOME", ""), ("MODELSCOPE_CACHE", "$A"), ("A", "/a")]),
        ["/u/.cache/huggingface/hub", "/a"]
    );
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
        set_ref(&root, "main", "abc");
        assert_eq!(find(&offline(&root), ID), Ok(dir));
    }
}

#[test]
fn the_main_revision_is_chosen_by_id_and_by_path() {
    let root = TempDir::new().unwrap();
    let [_, main, _] = ["a", "b", "c"].map(|commit| fill(&root, &format!("{REPO}/snapshots/{commit}"), &WHOLE));
    let (sources, repo) = (offline(&root), root.path().join(REPO));
    assert!(find(&sources, &repo).unwrap_err().contains("no main revision"));
    set_ref(&root, "main", "b\n");
    for name in [Path::new(ID), &repo, &main] {
        assert_eq!(find(&sources, name).as_ref(), Ok(&main));
    }
}

#[test]
fn another_revision_never_stands_in_for_main() {
    let root = TempDir::new().unwrap();
    let other = fill(&root, &format!("{REPO}/snapshots/abc"), &WHOLE);
    fill(&root, "ms/models/Owner--Model-0.6B/snapshots/v1", &WHOLE);
    let (sources, repo) = (offline(&root), root.path().join(REPO));
    assert!(find(&sources, ID).unwrap_err().contains("is its main branch"));
    assert_eq!(find(&sources, &repo), Ok(other));
    for (branch, commit) in [("experiment", "abc"), ("main", "def")] {
        set_ref(&root, branch, commit);
        assert!(find(&sources, ID).unwrap_err().contains("is its main branch"));
        assert!(find(&sources, &repo).unwrap_err().contains("no main revision"));
    }
}

#[test]
fn a_partial_copy_is_not_a_model() {
    let root = TempDir::new().unwrap();
    assert!(find(&offline(&root), ID).unwrap_err().contains("nor cached in"));
    let partial = fill(&root, &format!("{REPO}/snapshots/abc"), &[files::CONFIG, "one"]);
    set_ref(&root, "main", "abc");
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
#[cfg(feature = "hub")]
mod mock;
