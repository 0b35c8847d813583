//! A gated MLP of one's own, held to the values that PyTorch computed for the first layer of a dense model.
//!
//! `cargo run --example gated_mlp -- MODEL GOLDEN`, where `scripts/dump_golden.py` wrote GOLDEN.

use ascend_llm::Result;
use ascend_llm::acl::{Tensor, ops};
use ascend_llm::layers::{Linear, Loader, Step};
use ascend_llm::validate::Golden;

const PATH: &str = "model.layers.0.mlp";

struct GatedMlp {
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl GatedMlp {
    fn load(loader: &Loader) -> Result<Self> {
        let (hidden, width) = (loader.config().hidden_size, loader.config().intermediate_size);
        let linear = |name, inputs, outputs| Linear::load(loader, &format!("{PATH}.{name}"), inputs, outputs);
        Ok(Self {
            gate: linear("gate_proj", hidden, width)?,
            up: linear("up_proj", hidden, width)?,
            down: linear("down_proj", width, hidden)?,
        })
    }

    fn forward(&self, step: &Step, x: &Tensor) -> Result<Tensor> {
        let gate = self.gate.forward(x)?;
        let activated = ops::mul(&gate, &ops::sigmoid(&gate)?)?;
        let hidden = step.tap(PATH, "swiglu", ops::mul(&activated, &self.up.forward(x)?)?)?;
        self.down.forward(&hidden)
    }
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    let [model, golden] = &args[..] else { return Err("give a dense model and its golden dump".into()) };
    let golden = Golden::open(model, golden)?;
    let mlp = GatedMlp::load(&golden.loader()?)?;
    let report = golden.check(PATH, |step, x| mlp.forward(step, x))?;
    println!("{report}");
    if report.passed() { Ok(()) } else { Err("the layer does not agree with PyTorch".into()) }
}
