//! A chip's speeds, from other people's measurements. `docs/guide/plan.md` gives each one's source.

/// Times are in microseconds, and rates are for one microsecond.
#[derive(Clone, Debug)]
pub(in crate::plan) struct Rates {
    /// Where they come from.
    pub source: String,
    /// The least that a kernel takes.
    pub kernel: f64,
    /// Bytes that a product reads.
    pub weights: f64,
    /// Bytes that attention and the vector cores move.
    pub streamed: f64,
    /// Operations of a product in 16-bit floats.
    pub flops: f64,
    pub attention_flops: f64,
    /// Values that go through a few steps of arithmetic, as a weight that is widened or a state that is updated does.
    pub computed: f64,
    /// Values that a search for the largest goes through.
    pub selected: f64,
    pub cores: f64,
    /// The least that a collective takes.
    pub collective: f64,
    /// Bytes over the link between two cards of a host.
    pub link: f64,
    /// Bytes from a card to another host.
    pub network: f64,
    pub cards_per_host: usize,
    /// The host's time to launch an operator, and to update an attention call in a graph.
    pub launch: f64,
    pub update: f64,
}

const TERA: f64 = 1e6;
const GIGA: f64 = 1e3;

impl Rates {
    /// For the chip of this full name, which has `memory` bytes.
    pub fn published(chip: &str, memory: usize) -> Self {
        let (flops, cores) = match chip.trim_start_matches("Ascend910") {
            "B3" | "_9372" => (295.0 * TERA, 20.0),
            "B4" | "B4-1" | "_9362" => (246.0 * TERA, 20.0),
            _ => (354.0 * TERA, 24.0),
        };
        // What a copy reaches. Only on the smaller chips is the memory slower than the cores that read it.
        let copy = if memory > 32 << 30 { 1.43 * TERA } else { 0.715 * TERA };
        Self {
            source: "published times of operators".into(),
            kernel: 4.5,
            weights: copy.min(1.3 * TERA),
            streamed: copy.min(0.86 * TERA),
            flops,
            attention_flops: 0.7 * flops,
            computed: 1.2 * TERA,
            selected: 34.0 * GIGA,
            cores,
            collective: 10.0,
            link: 17.5 * GIGA,
            network: 25.0 * GIGA,
            cards_per_host: if chip.contains('_') { 16 } else { 8 },
            launch: 61.0,
            update: 61.0,
        }
    }
}
