//! Tensors held on the host.

use serde::{Deserialize, Serialize};

use crate::acl::{DType, Result, Tensor};

/// A view's offset is kept modulo this many bytes, in case a fault depends on alignment.
const ALIGNMENT: usize = 512;

/// Row-major elements.
#[derive(Clone, Debug)]
pub(super) struct Stored {
    pub(super) dtype: DType,
    pub(super) shape: Vec<usize>,
    pub(super) bytes: Vec<u8>,
}

/// How a [`Stored`] is passed, in elements.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct View {
    pub(super) shape: Vec<usize>,
    pub(super) strides: Vec<usize>,
    pub(super) offset: usize,
    /// Whether the stored elements are the tiles of `shape` in FRACTAL_NZ.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) nz: bool,
}

impl View {
    /// The number of elements from its first to its last.
    pub(super) fn reach(&self) -> usize {
        if self.shape.contains(&0) {
            return 0;
        }
        1 + self.shape.iter().zip(&self.strides).map(|(dim, stride)| (dim - 1) * stride).sum::<usize>()
    }
}

impl Stored {
    /// An output whose values are not known yet.
    pub(super) fn blank(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.into(), bytes: Vec::new() }
    }

    /// The memory under `tensor`, and the view of it if one is needed. No operator runs, since any may be the faulty one.
    pub(super) fn memory_of(tensor: &Tensor) -> Result<(Self, Option<View>)> {
        let (dtype, nz) = (tensor.dtype(), tensor.is_nz);
        // A file gives the shape of int4 in its view only.
        if tensor.is_empty() || (tensor.is_contiguous() && tensor.offset() == 0 && dtype != DType::I4 && !nz) {
            return Ok((Self { dtype, shape: tensor.shape().into(), bytes: tensor.to_bytes()? }, None));
        }
        let offset = tensor.offset().checked_sub(1).map_or(0, |before| before % (ALIGNMENT / dtype.size()) + 1);
        let view = View { shape: tensor.shape().into(), strides: tensor.strides().into(), offset, nz };
        let len = offset + view.reach();
        let bytes = tensor.as_strided(&[len], &[1], tensor.offset() - offset)?.to_bytes()?;
        Ok((Self { dtype, shape: vec![len], bytes }, Some(view)))
    }

    pub(super) fn elements_of(tensor: &Tensor) -> Result<Self> {
        Ok(match Self::memory_of(tensor)? {
            (memory, Some(view)) => memory.gather(&view),
            (elements, None) => elements,
        })
    }

    /// The elements of `view`, which must lie inside.
    pub(super) fn gather(&self, view: &View) -> Self {
        let mut places = vec![view.offset];
        for (&dim, &stride) in view.shape.iter().zip(&view.strides) {
            places = places.iter().flat_map(|place| (0..dim).map(move |index| place + index * stride)).collect();
        }
        if self.dtype == DType::I4 {
            let values = self.values();
            let bytes = self.dtype.encode(&places.iter().map(|&place| values[place]).collect::<Vec<_>>());
            return Self { dtype: self.dtype, shape: view.shape.clone(), bytes };
        }
        let size = self.dtype.size();
        let bytes = places.iter().flat_map(|place| &self.bytes[place * size..][..size]).copied().collect();
        Self { dtype: self.dtype, shape: view.shape.clone(), bytes }
    }

    pub(super) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(super) fn values(&self) -> Vec<f32> {
        self.dtype.decode(&self.bytes)
    }
}
