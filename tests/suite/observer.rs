//! Watching and changing a whole model's intermediates.

use ascend_llm::acl::{Stream, Tensor};
use ascend_llm::checkpoint::Checkpoint;
use ascend_llm::model::{Batch, Model};

use crate::common::{self, TINY};

#[test]
fn an_observer_sees_each_layer_and_can_replace_what_it_sees() {
    let device = common::device();
    let stream = Stream::new(&device).unwrap();
    let model = Model::load(&stream, &Checkpoint::open(TINY).unwrap(), &mut |_, _| {}).unwrap();
    let mut cache = model.new_cache(1).unwrap();
    let [first, second] = [[5, 9, 40], [7, 300, 2]].map(|tokens| {
        let mut batch = Batch::new();
        batch.push(&tokens, 0, &[0], 1);
        batch
    });
    let [plain, other] = [&first, &second].map(|batch| model.forward(batch, &mut cache).unwrap().to_f32().unwrap());
    assert_ne!(plain, other);

    let (mut mlp_rows, mut embedding) = (Vec::new(), Vec::new());
    let mut watch = |name: &str, tensor: Tensor| {
        if name == "model.embed_tokens" {
            embedding = tensor.to_f32()?;
        } else if name.ends_with(".mlp") {
            mlp_rows.push(format!("{name}: {}", tensor.shape()[0]));
        }
        Ok(tensor)
    };
    assert_eq!(model.forward_observed(&first, &mut cache, &mut watch).unwrap().to_f32().unwrap(), plain);
    // Past the last attention only the wanted row is left.
    assert_eq!(mlp_rows, ["0.mlp: 3", "1.mlp: 3", "2.mlp: 3", "3.mlp: 1"].map(|tap| format!("model.layers.{tap}")));

    let mut replace = |name: &str, tensor: Tensor| match name {
        "model.embed_tokens" => Ok(Tensor::from_f32(&stream, &embedding, tensor.shape(), tensor.dtype())?),
        _ => Ok(tensor),
    };
    assert_eq!(model.forward_observed(&second, &mut cache, &mut replace).unwrap().to_f32().unwrap(), plain);
}
