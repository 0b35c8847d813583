//! Finds out how a checkpoint stores each module or, from a config alone, how it would.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::piece::{Part, Piece};
use crate::Result;
use crate::checkpoint::quant::Quantized;
use crate::checkpoint::spec::Module;
use crate::checkpoint::{Checkpoint, Config};

/// A module's path, its shape and the order of its rows.
type Key = (String, [usize; 2], Option<Arc<[usize]>>);

pub(super) struct Lookup<'a> {
    pub config: &'a Config,
    /// `None` if only the config is at hand.
    pub checkpoint: Option<&'a Checkpoint>,
    /// A model's modules are asked for twice: to size them, and to upload them.
    found: RefCell<HashMap<Key, Rc<Quantized<'a>>>>,
}

impl<'a> Lookup<'a> {
    pub fn new(config: &'a Config, checkpoint: Option<&'a Checkpoint>) -> Self {
        Self { config, checkpoint, found: RefCell::default() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.is_some_and(|checkpoint| checkpoint.weights().contains(name))
    }

    pub fn has_bias(&self, module: &Module) -> bool {
        if self.checkpoint.is_some() { self.has(&module.bias_name()) } else { module.bias }
    }

    pub fn piece(&self, part: Part) -> Result<Piece<'a>> {
        let quantized = self.quantized(&part)?;
        Ok(Piece { module: part.module, quantized, outputs: part.outputs, order: part.order })
    }

    /// The module with its rows in the part's order, unless it is stored as floats.
    fn quantized(&self, Part { module, order, .. }: &Part) -> Result<Option<Rc<Quantized<'a>>>> {
        let Some(scheme) = &self.config.quantization else { return Ok(None) };
        let key = (module.path.clone(), module.shape, order.clone());
        if let Some(known) = self.found.borrow().get(&key) {
            return Ok(Some(known.clone()));
        }
        let stored = match self.checkpoint {
            Some(checkpoint) => checkpoint.quantized(module)?,
            None => scheme.expected(module).map(Quantized::Int),
        };
        let Some(mut quantized) = stored else { return Ok(None) };
        if let Some(order) = order {
            quantized = quantized.reordered(order.clone());
        }
        let quantized = Rc::new(quantized);
        // An act-order module holds a number for each column, which for all of a model's experts can be a gigabyte.
        if !matches!(&*quantized, Quantized::Int(integers) if integers.column_groups.is_some()) {
            self.found.borrow_mut().insert(key, quantized.clone());
        }
        Ok(Some(quantized))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::{IntType, Overrides};
    use crate::weights::Share;

    #[test]
    fn a_module_is_looked_up_once_for_each_order_of_its_rows() {
        let overrides = Overrides { quantize: Some(IntType::Int8), ..Overrides::default() };
        let checkpoint = Checkpoint::open_with("test-data/tiny-qwen3-moe", &overrides).unwrap();
        let (lookup, spec) = (Lookup::new(checkpoint.config(), Some(&checkpoint)), checkpoint.config().spec());
        let module = spec.layers[0].mixer.modules()[0];
        let ([rows, columns], part) = (module.shape, Part::new(module, Share::all(module.shape[0])));
        let find = |part: &Part| lookup.quantized(part).unwrap().unwrap();
        assert!(Rc::ptr_eq(&find(&part), &find(&part)));

        let reversed = find(&part.clone().reordered((0..rows).rev().collect()));
        let last_row = find(&part).dequantize(rows - 1..rows, 0..columns).unwrap();
        assert_eq!(reversed.dequantize(0..1, 0..columns).unwrap(), last_row);
    }
}
