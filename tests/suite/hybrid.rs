//! Qwen's hybrid models against transformers.

use ascend_llm::checkpoint::{Architecture, Checkpoint};

use crate::hybrid_fixture::{self, Kind};

#[test]
fn each_model_type_opens_without_its_vision_tower() {
    let architectures =
        [Architecture::Qwen3Next, Architecture::Qwen35Moe, Architecture::Qwen35Moe, Architecture::Qwen35];
    for (kind, architecture) in Kind::ALL.into_iter().zip(architectures) {
        let checkpoint = Checkpoint::open(hybrid_fixture::write(kind).path()).unwrap();
        let config = checkpoint.config();
        assert_eq!((config.architecture, config.head_dim, config.rotary_dim()), (architecture, 256, 64));
        assert_eq!([0, 1, 2].map(|layer| config.is_linear(layer)), [true, false, true]);
        assert!(!checkpoint.weights().names().any(|name| name.contains("visual")));
    }
}
