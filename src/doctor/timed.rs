//! The names of the measurements that `plan` reads back.

use super::Measurement;
use super::timing::MICROSECONDS;

/// Something that is timed at a size.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Timed {
    Launch,
    TinyReplay,
    AttentionReplay,
    AllReduce,
    Copy,
    Norm,
    Matmul,
    Decode,
    Prompt,
    TopK,
    Routing,
    GroupedMatmul,
}

const _: () = assert!(super::collectives::LEN == 4096, "it is in a name");

impl Timed {
    /// What stands before and after the size.
    fn words(self) -> [&'static str; 2] {
        match self {
            Self::Launch => ["a launch, on the host", ""],
            Self::TinyReplay => ["a replay of ", " tiny operators"],
            Self::AttentionReplay => ["a replay of ", " attention calls"],
            Self::AllReduce => ["an all-reduce of 4096 bf16 across ", " device(s)"],
            Self::Copy => ["a copy on the device, ", " MiB"],
            Self::Norm => ["RmsNorm, ", " tokens"],
            Self::Matmul => ["Matmul for Q, K and V, ", " tokens"],
            Self::Decode => ["attention of a decode step, ", " keys"],
            Self::Prompt => ["attention of a prompt, ", " tokens"],
            Self::TopK => ["Topk of logits, ", " rows"],
            Self::Routing => ["expert choice, routing and combining, ", " tokens"],
            Self::GroupedMatmul => ["GroupedMatmul for gate and up, ", " tokens"],
        }
    }

    /// Without a size.
    pub(super) fn name(self) -> &'static str {
        self.words()[0].trim_end_matches(", ")
    }

    pub(super) fn at(self, size: usize) -> String {
        self.words().join(&size.to_string())
    }

    /// The size at which `measurement` timed this, or 1 if it has none. One device's all-reduce sends nothing.
    pub(crate) fn size_in(self, measurement: &Measurement) -> Option<f64> {
        let [before, after] = self.words();
        let size = measurement.name.strip_prefix(before)?.strip_suffix(after)?;
        let size = if size.is_empty() { 1 } else { size.parse::<u32>().ok()? };
        (measurement.unit == MICROSECONDS && !matches!((self, size), (Self::AllReduce, 1))).then_some(size.into())
    }
}
