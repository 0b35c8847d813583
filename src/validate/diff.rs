//! Two files of tensors against each other, with no model.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::path::Path;

use serde_json::json;

use super::reference::Floors;
use super::report::printable;
use super::tap::{EMBEDDING, block_of_ids, split_name};
use super::tensors::{Array, Tensors};
use crate::difference::{Difference, worst};
use crate::{Error, Result};

/// How many differing tensors the text lists.
const LISTED: usize = 10;

/// How two dumps, saved runs or other files of tensors differ. It displays as a summary.
///
/// ```
/// let dump = "test-data/golden/tiny-qwen3-moe.safetensors";
/// let diff = ascend_llm::validate::Diff::between(dump, dump, None)?;
/// assert_eq!(diff.first_difference(), None, "{diff}");
/// # Ok::<(), ascend_llm::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Diff {
    tolerance: Option<f64>,
    tensors: usize,
    /// Each name with how it differs, in execution order.
    differences: Vec<(String, String)>,
}

impl Diff {
    /// Compares every tensor bit for bit. With a `tolerance`, each token's row of floats may be off by that relative L2
    /// error, and its experts may be in another order. Neither file may change meanwhile.
    ///
    /// # Errors
    /// If either cannot be read or has no tensor, or `tolerance` is negative or not finite.
    pub fn between(a: impl AsRef<Path>, b: impl AsRef<Path>, tolerance: Option<f64>) -> Result<Self> {
        if let Some(value) = tolerance.filter(|value| !(0.0..f64::INFINITY).contains(value)) {
            return Err(Error::BadSetting {
                name: "tolerance",
                value: value.to_string(),
                expected: "a number, at least 0",
            });
        }
        let paths = [a.as_ref(), b.as_ref()];
        let files = [Tensors::open(paths[0])?, Tensors::open(paths[1])?];
        if let Some(empty) = files.iter().find(|file| file.names().next().is_none()) {
            return Err(empty.refusal("holds no tensor".into()));
        }
        let (names, mut differences) = (in_execution_order(&files), Vec::new());
        for &name in &names {
            let how = match files.iter().position(|file| !file.has(name)) {
                Some(lacking) => Some(format!("is not in {}", paths[lacking].display())),
                None => compare(name, &files[0].read(name)?, &files[1].read(name)?, tolerance),
            };
            differences.extend(how.map(|how| (name.to_owned(), how)));
        }
        Ok(Self { tolerance, tensors: names.len(), differences })
    }

    /// The name of the first tensor that differs, or that only one file has.
    pub fn first_difference(&self) -> Option<&str> {
        self.differences.first().map(|(name, _)| name.as_str())
    }

    /// The object that `docs/guide/diff.md` describes, on one line.
    pub fn to_json(&self) -> String {
        let differences = self.differences.iter().map(|(name, note)| json!({ "name": name, "note": note }));
        let object = json!({
            "equal": self.differences.is_empty(),
            "first_difference": self.first_difference(),
            "tolerance": self.tolerance,
            "tensors": self.tensors,
            "differences": Vec::from_iter(differences),
        });
        object.to_string()
    }
}

/// The tokens, then the taps in the order that a dump lists, then the rest by layer.
fn in_execution_order(files: &[Tensors; 2]) -> Vec<&str> {
    let taps = files.iter().filter_map(|file| serde_json::from_str::<Vec<Floors>>(file.metadata.get("taps")?).ok());
    let taps = taps.max_by_key(Vec::len).unwrap_or_default();
    let listed: HashMap<_, _> = taps.iter().enumerate().map(|(index, tap)| (tap.name.as_str(), index)).collect();
    let mut names = Vec::from_iter(BTreeSet::from_iter(files.iter().flat_map(Tensors::names)));
    names.sort_by_key(|&name| {
        let place = match split_name(name) {
            Some((layer, module)) => (1, layer, place_in_layer(module)),
            None if name.starts_with(EMBEDDING) => (0, 0, 0),
            None => (if name.starts_with("model.") { 2 } else { 3 }, 0, 0),
        };
        (!matches!(name, "token_ids" | "input_ids"), listed.get(name).copied().unwrap_or(usize::MAX), place)
    });
    names
}

/// A module's output comes after those of its parts.
fn place_in_layer(module: &str) -> usize {
    const STARTS: [&str; 24] = [
        "input_layernorm",
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "self_attn.q",
        "self_attn.k",
        "self_attn.attention",
        "self_attn.o_proj",
        "self_attn",
        "linear_attn.in_proj",
        "linear_attn.q",
        "linear_attn.k",
        "linear_attn.v",
        "linear_attn.beta",
        "linear_attn.log_decay",
        "linear_attn.attention",
        "linear_attn.state",
        "linear_attn.norm",
        "linear_attn.out_proj",
        "linear_attn",
        "attention_residual",
        "post_attention_layernorm",
        "mlp.",
        "mlp",
    ];
    STARTS.iter().position(|start| module.starts_with(start)).unwrap_or(STARTS.len())
}

/// How they differ, if they do.
fn compare(name: &str, a: &Array, b: &Array, tolerance: Option<f64>) -> Option<String> {
    if a.shape != b.shape || (a.dtype != b.dtype && tolerance.is_none()) {
        return Some(format!("is {} {:?} in one and {} {:?} in the other", a.dtype, a.shape, b.dtype, b.shape));
    }
    if a.bytes.is_empty() || (a.dtype == b.dtype && a.bytes == b.bytes) {
        return None;
    }
    // A batch axis of one may come before the tokens'.
    let rows = if let [1, rows, _, ..] = a.shape[..] { rows } else { a.shape.first().copied().unwrap_or(1) };
    let [mut ours, mut theirs] = [a, b].map(Array::values);
    let width = ours.len() / rows;
    if tolerance.is_some() && block_of_ids(name).is_some() {
        ours.chunks_mut(width).chain(theirs.chunks_mut(width)).for_each(|ids| ids.sort_by(f32::total_cmp));
    }
    if !(a.dtype.is_float() && b.dtype.is_float()) {
        let Some(index) = ours.iter().zip(&theirs).position(|(a, b)| a != b) else {
            return tolerance.is_none().then(|| "differs in integers past 2^24".into());
        };
        return Some(format!("has {} for {} in row {}", theirs[index], ours[index], index / width));
    }
    let rows: Vec<_> = theirs.chunks(width).zip(ours.chunks(width)).map(|(b, a)| Difference::between(b, a)).collect();
    let row = worst(rows.iter().map(Difference::relative_l2));
    let (error, all) = (rows[row].relative_l2(), rows.into_iter().fold(Difference::default(), Difference::merge));
    let (all, max_abs) = (all.relative_l2(), all.max_abs());
    let how = format!("has a relative L2 error of {all:.2e}, and of {error:.2e} in row {row}; max error {max_abs:.2e}");
    (!tolerance.is_some_and(|tolerance| error <= tolerance)).then_some(how)
}

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (all, differing) = (self.tensors, self.differences.len());
        let measure = self.tolerance.map_or("bit for bit".into(), |tolerance| format!("within {tolerance}"));
        let Some(first) = self.first_difference() else { return write!(f, "EQUAL: all {all} tensors, {measure}") };
        write!(f, "DIFFERENT: first at {}\n  {differing} of {all} tensors are not equal {measure}.", printable(first))?;
        for (name, how) in self.differences.iter().take(LISTED) {
            write!(f, "\n  {}", printable(&format!("{name} {how}.")))?;
        }
        Ok(())
    }
}
