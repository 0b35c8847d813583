//! Element types chosen at run time, and conversion between them.

use std::fmt;
use std::num::Wrapping;
use std::ops::{Add, Mul, Neg};

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};

use super::{ThreadPool, narrow, widen};

/// How many elements are converted at a time: few enough to stay on the stack and in L1.
pub const TILE: usize = 256;

/// An element type. Within a kind, later variants hold more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dtype {
    Bool,
    U8,
    I8,
    I16,
    I32,
    I64,
    F16,
    BF16,
    F32,
    F64,
}

impl Dtype {
    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    pub fn is_float(self) -> bool {
        self >= Self::F16
    }

    /// The type of an operation on both, as in PyTorch.
    pub fn promote(self, other: Self) -> Self {
        match (self.min(other), self.max(other)) {
            (Self::U8, Self::I8) => Self::I16,
            (Self::F16, Self::BF16) => Self::F32,
            (_, wider) => wider,
        }
    }

    /// Fills `bytes` with NaNs, or with integers too large to pass for an index or a count.
    pub fn poison(self, bytes: &mut [u8]) {
        bytes.fill(if self.is_float() { 0xff } else { 0x7f });
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// The lane of integer arithmetic, which wraps as it does on a card.
pub type Int = Wrapping<i64>;

/// A type to compute in: `f32`, `f64` or [`Int`].
pub trait Lane: bytemuck::Pod + Send + Sync + Add<Output = Self> + Mul<Output = Self> + Neg<Output = Self> {
    /// Converts the first `out.len()` elements of `src`.
    fn load(dtype: Dtype, src: &[u8], out: &mut [Self]);
    /// Converts `src` into the first `src.len()` elements of `out`.
    fn store(dtype: Dtype, src: &[Self], out: &mut [u8]);
}

fn convert<S: Copy, D>(src: &[S], out: &mut [D], f: impl Fn(S) -> D) {
    out.iter_mut().zip(src).for_each(|(out, &x)| *out = f(x));
}

fn load_half<H: super::Element, L>(src: &[H], out: &mut [L], f: impl Fn(f32) -> L) {
    convert(src, out, |x| f(x.to_f32()));
}

macro_rules! lane {
    ($lane:ty, $number:ty, load_half: $load_half:expr, store_half: $store_half:expr) => {
        impl Lane for $lane {
            #[allow(clippy::unnecessary_cast, clippy::redundant_closure_call)]
            fn load(dtype: Dtype, src: &[u8], out: &mut [Self]) {
                let (src, out) = (&src[..out.len() * dtype.size()], cast_slice_mut::<_, $number>(out));
                match dtype {
                    Dtype::Bool => convert(src, out, |x| u8::from(x != 0) as $number),
                    Dtype::U8 => convert(src, out, |x| x as $number),
                    Dtype::I8 => convert(cast_slice(src), out, |x: i8| x as $number),
                    Dtype::I16 => convert(cast_slice(src), out, |x: i16| x as $number),
                    Dtype::I32 => convert(cast_slice(src), out, |x: i32| x as $number),
                    Dtype::I64 => convert(cast_slice(src), out, |x: i64| x as $number),
                    Dtype::F16 => $load_half(cast_slice::<_, f16>(src), out),
                    Dtype::BF16 => $load_half(cast_slice::<_, bf16>(src), out),
                    Dtype::F32 => convert(cast_slice(src), out, |x: f32| x as $number),
                    Dtype::F64 => convert(cast_slice(src), out, |x: f64| x as $number),
                }
            }

            #[allow(clippy::unnecessary_cast, clippy::redundant_closure_call)]
            fn store(dtype: Dtype, src: &[Self], out: &mut [u8]) {
                let (out, src) = (&mut out[..src.len() * dtype.size()], cast_slice::<_, $number>(src));
                match dtype {
                    Dtype::Bool => convert(src, out, |x| u8::from(x != 0 as $number)),
                    Dtype::U8 => convert(src, out, |x| x as u8),
                    Dtype::I8 => convert(src, cast_slice_mut(out), |x| x as i8),
                    Dtype::I16 => convert(src, cast_slice_mut(out), |x| x as i16),
                    Dtype::I32 => convert(src, cast_slice_mut(out), |x| x as i32),
                    Dtype::I64 => convert(src, cast_slice_mut(out), |x| x as i64),
                    Dtype::F16 => $store_half(src, cast_slice_mut::<_, f16>(out)),
                    Dtype::BF16 => $store_half(src, cast_slice_mut::<_, bf16>(out)),
                    Dtype::F32 => convert(src, cast_slice_mut(out), |x| x as f32),
                    Dtype::F64 => convert(src, cast_slice_mut(out), |x| x as f64),
                }
            }
        }
    };
}
lane!(f32, f32, load_half: widen, store_half: narrow);
lane!(f64, f64,
    load_half: |src, out| load_half(src, out, f64::from),
    store_half: |src, out| convert(src, out, |x: f64| super::Element::from_f32(x as f32)));
lane!(Int, i64,
    load_half: |src, out| load_half(src, out, |x| x as i64),
    store_half: |src, out| convert(src, out, |x: i64| super::Element::from_f32(x as f32)));

/// Runs `$body` with `$lane` naming the [`Lane`] that holds every value of `$dtype`.
macro_rules! with_lane {
    ($dtype:expr, $lane:ident => $body:expr) => {{
        use $crate::kernels::dtype::{Dtype, Int};
        match $dtype {
            Dtype::F16 | Dtype::BF16 | Dtype::F32 => {
                type $lane = f32;
                $body
            }
            Dtype::F64 => {
                type $lane = f64;
                $body
            }
            _ => {
                type $lane = Int;
                $body
            }
        }
    }};
}
pub(crate) use with_lane;

/// Calls `task(first, chunk)` on pieces of `out` that hold whole elements of `size` bytes, `first` counting elements.
pub fn for_each_chunk(pool: &ThreadPool, out: &mut [u8], size: usize, task: impl Fn(usize, &mut [u8]) + Sync) {
    const CHUNK: usize = 32 * TILE;
    let whole = out.len() / size / CHUNK * CHUNK;
    let (body, tail) = out.split_at_mut(whole * size);
    if whole > 0 {
        pool.for_each_row(body, CHUNK * size, |i, chunk| task(i * CHUNK, chunk));
    }
    task(whole, tail);
}

/// Converts every element. Floats round to nearest even, and towards zero when they become integers.
pub fn cast(pool: &ThreadPool, from: Dtype, src: &[u8], to: Dtype, out: &mut [u8]) {
    for_each_chunk(pool, out, to.size(), |first, out| {
        let src = &src[first * from.size()..][..out.len() / to.size() * from.size()];
        match (from, to) {
            _ if from == to => out.copy_from_slice(src),
            (_, Dtype::F32) => f32::load(from, src, cast_slice_mut(out)),
            (Dtype::F32, _) => f32::store(to, cast_slice(src), out),
            _ => with_lane!(from, L => cast_through::<L>(from, src, to, out)),
        }
    });
}

fn cast_through<L: Lane>(from: Dtype, src: &[u8], to: Dtype, out: &mut [u8]) {
    let mut tile = [L::zeroed(); TILE];
    for (src, out) in src.chunks(TILE * from.size()).zip(out.chunks_mut(TILE * to.size())) {
        let tile = &mut tile[..src.len() / from.size()];
        L::load(from, src, tile);
        L::store(to, tile, out);
    }
}
