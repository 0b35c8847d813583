//! Runs a draft head on the reference's hidden states, two drafts deep from every token.
//!
//! The tokens that it is given are those of the sequence, and past its end those of its start again.

use std::ops::Range;

use crate::Result;
use crate::acl::Tensor;
use crate::model::{BLOCK_SIZE, Batch, KvCache, Model};
use crate::validate::drive::Route;
use crate::validate::tap::{
    DRAFT, EXPERT_IDS, EXPERT_WEIGHTS, Listener, Mode, NORM, ROUTER_LOGITS, Tap, input_of_layer,
};
use crate::weights::Loader;

/// Hands the head's taps to `listener`, in both modes. Only the head, the embedding and the output head are loaded.
pub(crate) fn run_draft_head(loader: &Loader, route: &Route, listener: &mut dyn Listener) -> Result<()> {
    loader.stream().release_cached_memory()?;
    let model = Model::load_draft_head(loader.with_vocabulary(usize::MAX))?;
    let blocks: Vec<_> = (0..=(route.token_ids.len() / BLOCK_SIZE) as u32).collect();
    let cache = model.new_cache(blocks.len())?;
    let mut run = DraftRun { model: &model, cache, blocks, route, listener, mode: Mode::Isolated };
    run.both_drafts()?;
    run.mode = Mode::Accumulated;
    run.both_drafts()
}

struct DraftRun<'a> {
    model: &'a Model,
    cache: KvCache,
    blocks: Vec<u32>,
    route: &'a Route<'a>,
    listener: &'a mut dyn Listener,
    mode: Mode,
}

impl DraftRun<'_> {
    fn both_drafts(&mut self) -> Result<()> {
        let (config, tokens) = (self.model.config(), self.route.token_ids.len());
        let width = config.hidden_size;
        let names = match config.eagle3() {
            Some(head) => head.taps.iter().copied().map(input_of_layer).collect(),
            None => vec![NORM.to_owned()],
        };
        let mut taps = Vec::new();
        for name in names {
            taps.push(upload(self.model, &self.listener.input(self.mode, &name, 0..tokens)?)?);
        }
        let features = self.model.draft_features(&taps)?;
        let features = show(self.listener, self.mode, &format!("{DRAFT}features"), 0..tokens, features)?.to_f32()?;

        let (mut hidden, mut start) = (Vec::new(), 0);
        for len in self.route.steps {
            let rows = start..start + len;
            hidden.extend(self.pass(1, start, &features[rows.start * width..rows.end * width], rows.clone())?);
            start = rows.end;
        }
        // A second draft takes the next row's place in the cache, so each step begins by putting its own row back.
        for (row, (features, hidden)) in features.chunks(width).zip(hidden.chunks(width)).enumerate() {
            self.pass(2, row, &[features, hidden].concat(), row..row + 1)?;
        }
        Ok(())
    }

    /// Runs `features` from `position` on. Its last rows give draft number `depth` of `tokens`, and their hidden state.
    fn pass(&mut self, depth: usize, position: usize, features: &[f32], tokens: Range<usize>) -> Result<Vec<f32>> {
        let Self { model, cache, blocks, route, listener, mode } = self;
        let features = upload(model, features)?;
        let next = route.token_ids.iter().copied().cycle().skip(position + 1).take(features.shape()[0]);
        let mut batch = Batch::new();
        batch.push(&Vec::from_iter(next), position, blocks, tokens.len());

        let mut show =
            |name: &str, tensor| show(*listener, *mode, &format!("{DRAFT}{depth}.{name}"), tokens.clone(), tensor);
        // The reference's choice of experts is carried on with, as in the model's own layers.
        let mut router = |name: &str, tensor: Tensor| {
            let mut taps = [ROUTER_LOGITS, EXPERT_IDS, EXPERT_WEIGHTS].into_iter().map(|end| format!("mlp{end}"));
            match taps.find(|tap| name.ends_with(tap)) {
                Some(tap) => show(&tap, tensor),
                None => Ok(tensor),
            }
        };
        let hidden = model.draft(&model.draft_backdrop().step(&batch)?.observed_by(&mut router), &features, cache)?;
        let hidden = show("hidden", hidden)?;
        show("lm_head", model.draft_logits(&hidden)?)?;
        Ok(hidden.to_f32()?)
    }
}

fn upload(model: &Model, rows: &[f32]) -> Result<Tensor> {
    let width = model.config().hidden_size;
    Ok(Tensor::from_f32(model.stream(), rows, &[rows.len() / width, width], model.backdrop().dtype())?)
}

/// The tensor to carry on with. Every rank holds all of it.
fn show(listener: &mut dyn Listener, mode: Mode, name: &str, tokens: Range<usize>, tensor: Tensor) -> Result<Tensor> {
    let tap =
        Tap { mode, name, tokens, shape: &tensor.shape()[1..], values: tensor.to_f32()?, shard: None, term: None };
    let Some(values) = listener.tap(tap)? else { return Ok(tensor) };
    Ok(Tensor::from_f32(tensor.stream(), &values, tensor.shape(), tensor.dtype())?)
}
