//! FusedInferAttentionScore. Every version wraps one operator, so what is legal depends on the release alone.

mod batch;
mod layout;
mod mask;

use batch::Batch;
use layout::{Keys, Layout, Queries};
use mask::Visibility;

use super::plan::Output;
use super::prelude::*;
use crate::kernels::{Attention, BlockTable, Element, Heads, HeadsMut, Strides};

const MAX_HEADS: i64 = 256;
const MAX_HEADS_PER_KV_HEAD: usize = 64;
/// The width of MLA's latent, and of the rotary part beside it.
const LATENT_DIM: usize = 512;
const ROPE_DIM: usize = 64;

/// Which of a card's kernels takes the call. Their limits differ.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Path {
    /// One query per request, outside TND.
    Decode,
    /// Several queries per request, outside TND.
    Prefill,
    /// TND.
    Packed,
    /// MLA in latent space, in any layout.
    Latent,
}

pub(super) fn fused_infer_attention_score(call: &mut Call) -> Result<Kernel> {
    let (query, key, value) = (call.tensor("query")?, call.tensor("key")?, call.tensor("value")?);
    if [query, key, value].iter().any(|tensor| matches!(tensor.dtype, Dtype::I8 | Dtype::I32)) {
        refuse!(NotImplemented, "a quantised query, key or value");
    }
    let dtype = query.typed(&[Dtype::F16, Dtype::BF16])?.dtype;
    let table = call.optional("blockTable", |table| table.typed(&[Dtype::I32])?.not_empty())?;
    let rope = rope_pair(call, dtype)?;
    let (heads, kv_heads) = head_counts(call)?;
    let scale = call.float("scaleValue") as f32;
    let layout = Layout::parse(call.string("inputLayout"))?;
    // Mode 1 lets a card trade precision for speed, and results within its tolerance include the precise one.
    let precision = call.int("innerPrecise");
    require!(matches!(precision, 0..=3), "innerPrecise is {precision}, but must be in 0..=3");
    let block_size = Some(call.int("blockSize")).filter(|_| table.is_some());

    let q = Queries::new(&query, layout, heads)?;
    let k = Keys::new(&key.typed(&[dtype])?, &q, kv_heads, block_size)?;
    let v = k.sibling(&value.typed(&[dtype])?, &key, &q)?;
    require!(k.dim == q.dim, "key has heads of {}, but query has heads of {}", k.dim, q.dim);
    let path = match (layout, q.tokens) {
        _ if rope.is_some() && q.dim == LATENT_DIM => Path::Latent,
        (Layout::Tnd, _) => Path::Packed,
        (_, 1) => Path::Decode,
        _ => Path::Prefill,
    };
    if table.is_none() && !call.is_8_1() {
        // Some releases pack these first, but others hand the view to a tiling that refuses it.
        for tensor in [key, value].into_iter().chain(rope.map(|(_, key_rope)| key_rope)) {
            require!(tensor.is_contiguous(), "{} is strided, but must be contiguous without a blockTable", tensor.name);
        }
    }
    let batch = Batch::new(call, &q, &k, table)?;
    let takes_spare_tokens = table.is_some() && rope.is_none() && v.dim == q.dim && !call.is_8_1();
    if layout == Layout::Tnd && !takes_spare_tokens {
        batch.covers_every_token(&q, &k)?;
    }
    let wants_lse = call.flag("softmaxLseFlag");
    match path {
        Path::Latent => latent_limits(call, &q, &k, &v, &batch, wants_lse)?,
        _ => limits(call, path, dtype, &q, &k, &v, rope.is_some())?,
    }
    let visibility = Visibility::new(call, path, &q, &k, &batch)?;

    let out = call.tensor("attentionOut")?.is(dtype, &q.shape_with(v.dim))?.contiguous()?;
    let lse = if wants_lse {
        let lse = call.tensor("softmaxLse")?.is(Dtype::F32, &q.lse_shape())?.contiguous()?;
        Some((call.write(lse), q.lse_strides()))
    } else {
        call.ignore("softmaxLse");
        None
    };
    let extra = match rope {
        Some((query_rope, key_rope)) => {
            query_rope.shaped(&q.shape_with(ROPE_DIM))?;
            let key_heads = k.sibling(&key_rope, &key, &q)?;
            require!(key_heads.dim == ROPE_DIM, "keyRope has heads of {}, but must have {ROPE_DIM}", key_heads.dim);
            Some((Bound::queries(call, query_rope, &q, ROPE_DIM), Bound::keys(call, key_rope, &key_heads)))
        }
        None => None,
    };
    // A card keeps each query's running maximum and sum here. Only shapes count, so a graph's workspace fits any lengths.
    call.reserve(2 * size_of::<f32>() * q.batch * q.tokens);
    // It takes 3 MiB for each cube core, and from CANN 9.0 on may split long keys, with room for at least 8 heads.
    call.card_workspace.always += 20 * (3 << 20);
    call.card_workspace.at_other_lengths = q.heads.max(8) * 2580 * 1024;

    let attend = Attend {
        query: Bound::queries(call, query, &q, q.dim),
        key: Bound::keys(call, key, &k),
        value: Bound::keys(call, value, &v),
        extra,
        table: table.map(|table| (call.read(table), table.shape[1])),
        out: (call.write(out), q.strides_with(v.dim)),
        lse,
        latent_in_two_buffers: path == Path::Latent && key.address != value.address,
        zeroes_blind_rows: precision >= 2,
        q,
        k,
        batch,
        visibility,
        scale,
    };
    Ok(match dtype {
        Dtype::F16 => Box::new(move |run| attend.run::<half::f16>(run)),
        _ => Box::new(move |run| attend.run::<half::bf16>(run)),
    })
}

/// MLA's `queryRope` and `keyRope`.
fn rope_pair(call: &mut Call, dtype: Dtype) -> Result<Option<(Operand, Operand)>> {
    if !call.declares("queryRope") {
        return Ok(None);
    }
    let query = call.optional("queryRope", |rope| rope.typed(&[dtype]))?;
    let key = call.optional("keyRope", |rope| rope.typed(&[dtype]))?;
    require!(query.is_some() == key.is_some(), "queryRope and keyRope go together: pass both or neither");
    Ok(query.zip(key))
}

fn head_counts(call: &mut Call) -> Result<(usize, usize)> {
    let (heads, kv_heads) = (call.int("numHeads"), call.int("numKeyValueHeads"));
    require!((1..=MAX_HEADS).contains(&heads), "numHeads is {heads}, but must be in 1..={MAX_HEADS}");
    let kv_heads = if kv_heads == 0 { heads } else { kv_heads };
    require!(
        kv_heads > 0 && heads % kv_heads == 0,
        "numHeads, {heads}, is no multiple of numKeyValueHeads, {kv_heads}"
    );
    Ok((heads as usize, kv_heads as usize))
}

/// The limits on heads and blocks outside the latent form.
fn limits(call: &Call, path: Path, dtype: Dtype, q: &Queries, k: &Keys, v: &Keys, has_rope: bool) -> Result<()> {
    let (dim, group) = (q.dim, q.heads / k.heads);
    require!(group <= MAX_HEADS_PER_KV_HEAD, "{group} heads share a KV head, and at most {MAX_HEADS_PER_KV_HEAD} may");
    require!(
        v.dim == dim || (path == Path::Packed && (dim, v.dim) == (192, 128)),
        "value has heads of {}, but query has heads of {dim}",
        v.dim
    );
    if has_rope {
        require!(dim == 128, "with queryRope the head dim must be 128 or {LATENT_DIM}, and it is {dim}");
        if path != Path::Packed {
            refuse!(NotImplemented, "queryRope with head dim 128 outside TND");
        }
    }
    match path {
        Path::Packed if call.is_8_1() => {
            require!(k.block_size.is_none(), "CANN 8.1 has no paged attention in TND; use BSH");
            require!(dtype == Dtype::BF16, "CANN 8.1 has only BF16 kernels for TND");
            require!(matches!(dim, 128 | 192), "the head dim is {dim}, but TND takes 128 or 192 in CANN 8.1");
        }
        Path::Packed => {
            require!(dim <= 256, "the head dim is {dim}, but TND takes at most 256");
        }
        _ => {
            require!(dim <= 512, "the head dim is {dim}, but may be at most 512");
            require!(path == Path::Decode || dim % 16 == 0, "the head dim is {dim}, but must be a multiple of 16");
        }
    }
    if let Some(size) = k.block_size {
        let (step, most) = match path {
            Path::Decode => (16, 512),
            _ if call.is_8_1() => (128, 512),
            _ => (16, 1024),
        };
        require!(
            size % step == 0 && size <= most,
            "blockSize is {size}, but must be a multiple of {step} up to {most} here; 128 is legal everywhere"
        );
    }
    Ok(())
}

/// The limits of MLA in latent space. The newest sources relax some, but from which release on is not confirmed.
fn latent_limits(call: &mut Call, q: &Queries, k: &Keys, v: &Keys, batch: &Batch, wants_lse: bool) -> Result<()> {
    let least_heads = if q.layout == Layout::Tnd { 32 } else { 1 };
    require!(matches!(k.block_size, Some(16 | 128)), "MLA needs a paged cache with a blockSize of 16 or 128");
    require!(k.heads == 1 && v.dim == LATENT_DIM, "MLA needs one KV head, and the latent cache as both key and value");
    require!(
        q.heads.is_power_of_two() && (least_heads..=128).contains(&q.heads),
        "numHeads is {}, but MLA needs a power of two in {least_heads}..=128 in this layout",
        q.heads
    );
    require!(batch.longest_query() <= 16, "MLA takes at most 16 queries per request in latent space");
    let precision = call.int("innerPrecise");
    require!(precision <= 1, "innerPrecise is {precision}, but MLA takes 0 or 1");
    require!(!wants_lse, "MLA gives no softmaxLse");
    require!(q.layout == Layout::Tnd || !call.is_given("actualSeqLengths"), "MLA takes actualSeqLengths only in TND");
    Ok(())
}

/// A bound input, and where its heads are.
#[derive(Clone, Copy)]
struct Bound {
    input: Input,
    dim: usize,
    strides: Strides,
}

impl Bound {
    fn queries(call: &mut Call, tensor: Operand, q: &Queries, dim: usize) -> Self {
        Self { input: call.read(tensor), dim, strides: q.strides_with(dim) }
    }

    fn keys(call: &mut Call, tensor: Operand, k: &Keys) -> Self {
        Self { input: call.read(tensor), dim: k.dim, strides: k.strides }
    }

    fn heads<'a, T: Element>(self, run: &'a Run) -> Heads<'a, T> {
        Heads { data: run.read(self.input), dim: self.dim, strides: self.strides }
    }
}

/// A checked call.
struct Attend {
    q: Queries,
    k: Keys,
    batch: Batch,
    visibility: Visibility,
    scale: f32,
    query: Bound,
    key: Bound,
    value: Bound,
    extra: Option<(Bound, Bound)>,
    /// With the length of its rows.
    table: Option<(Input, usize)>,
    out: (Output, Strides),
    lse: Option<(Output, Strides)>,
    latent_in_two_buffers: bool,
    /// Whether a query whose keys are all masked gets zeros, rather than something unspecified.
    zeroes_blind_rows: bool,
}

impl Attend {
    fn run<T: Element>(&self, run: &Run) -> Result<(), String> {
        let block_table = self.table.zip(self.k.block_size).map(|((table, row_len), block_size)| BlockTable {
            blocks: run.read(table),
            row_len,
            block_size,
        });
        if let Some(table) = &block_table {
            self.batch.verify_blocks(table, self.k.outer)?;
        }
        if run.strict && self.latent_in_two_buffers {
            verify!(run.read::<u8>(self.key.input) == run.read::<u8>(self.value.input), "MLA's key and value differ");
        }
        let attention = Attention {
            sequences: &self.batch.sequences,
            heads: self.q.heads,
            kv_heads: self.k.heads,
            query: self.query.heads(run),
            key: self.key.heads(run),
            value: self.value.heads(run),
            extra: self.extra.map(|(query, key)| (query.heads(run), key.heads(run))),
            block_table,
            mask: self.visibility.mask(run, &self.batch)?,
            scale: self.scale,
        };

        let out = run.write::<T>(self.out.0);
        let mut lse = self.lse.map(|(lse, strides)| (run.write::<f32>(lse), strides));
        if self.batch.query_count() < self.q.batch * self.q.tokens {
            // The rows of no request are unspecified.
            out.fill(T::from_f32(if run.strict { f32::NAN } else { 0.0 }));
            lse.iter_mut().for_each(|(lse, _)| lse.fill(if run.strict { f32::NAN } else { f32::INFINITY }));
        }
        let lse_out = lse.as_mut().map(|(data, strides)| HeadsMut { data, strides: *strides });
        kernels::attention(run.pool, &attention, HeadsMut { data: out, strides: self.out.1 }, lse_out);

        // A card marks a query that sees no key with plus infinity.
        let blind = lse.iter_mut().flat_map(|(lse, _)| lse.iter_mut()).filter(|lse| **lse == f32::NEG_INFINITY);
        blind.for_each(|lse| *lse = f32::INFINITY);
        if run.strict && !self.zeroes_blind_rows {
            self.poison_blind_rows(&attention, out);
        }
        Ok(())
    }

    /// A request with no keys at all gives zeros, but a query whose keys are all masked gives nothing that is specified.
    fn poison_blind_rows<T: Element>(&self, attention: &Attention<T>, out: &mut [T]) {
        let Strides { outer, token, head } = self.out.1;
        for (b, sequence) in self.batch.sequences.iter().enumerate().filter(|(_, sequence)| sequence.kv_len > 0) {
            for i in (0..sequence.query_len).filter(|&i| mask::hides_all(&attention.mask, b, sequence, i)) {
                for h in 0..self.q.heads {
                    let start = b * outer + (sequence.query_start + i) * token + h * head;
                    out[start..][..self.value.dim].fill(T::from_f32(f32::NAN));
                }
            }
        }
    }
}
