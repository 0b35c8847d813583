//! Every operation of an instruction set against plain arithmetic, in a few microseconds.

use std::array::from_fn;
use std::hint::black_box;

use half::{bf16, f16};

use super::{HIGH_HALF, LIMB_BITS, Limbs, MAX_LANES, Simd, vectorized};
use crate::kernels::Element;

type Lanes = [f32; MAX_LANES];

/// Ties and near-ties of both 16-bit types, values that they cannot hold, and NaNs that a carry would turn to numbers.
const AWKWARD: [u32; MAX_LANES] = [
    0x3f80_8000,
    0x3f81_8000,
    0x3f80_1000,
    0x3f80_3000,
    0x7fff_ffff,
    0xff80_0000,
    0x7f7f_ffff,
    0x3380_0001, //
    0xbf80_8001,
    0xbf81_7fff,
    0x477f_f000,
    0x8000_0000,
    0x7fc0_0000,
    0x7f80_0000,
    0x0000_8001,
    0xc2f6_e979,
];

/// Names the first operation of `s` that gives a wrong answer.
pub fn first_fault<S: Simd>(s: S) -> Option<&'static str> {
    // Few enough bits that sums and products are exact, whatever their order.
    let small = |step: usize| black_box(from_fn(|lane| ((lane + 1) * step % 23) as f32 - 11.5));
    let [a, b, c]: [Lanes; 3] = [5, 7, 9].map(small);
    let checks = [
        ("arithmetic", arithmetic(s, a, b, c)),
        ("comparison", comparison(s, a, b)),
        ("bf16 pairs", pairs(s, a, b, c)),
        ("integers", integers(s, a)),
        ("nibbles", nibbles(s)),
        ("lookup", lookup::<S, bf16>(s) && lookup::<S, f16>(s) && lookup::<S, f32>(s)),
        ("bf16 conversion", conversion::<S, bf16>(s)),
        ("f16 conversion", conversion::<S, f16>(s)),
        ("f32 conversion", conversion::<S, f32>(s)),
        ("transposition", transposition::<S, bf16>(s) && transposition::<S, f16>(s) && transposition::<S, f32>(s)),
    ];
    checks.into_iter().find(|&(_, passed)| !passed).map(|(name, _)| name)
}

fn same(a: f32, b: f32) -> bool {
    a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
}

#[inline(always)]
fn holds<S: Simd>(s: S, vector: S::Vector, expected: impl Fn(usize) -> f32) -> bool {
    let mut lanes = [0.0; MAX_LANES];
    s.write(&mut lanes, vector);
    (0..S::LANES).all(|lane| same(lanes[lane], expected(lane)))
}

fn arithmetic<S: Simd>(s: S, a: Lanes, b: Lanes, c: Lanes) -> bool {
    let exponents: Lanes = from_fn(|lane| f32::from_bits(0x4b40_0078 + lane as u32));
    vectorized!(s, {
        let (x, y, z) = (s.read(&a), s.read(&b), s.read(&c));
        holds(s, s.splat(a[1]), |_| a[1])
            && holds(s, s.add(x, y), |i| a[i] + b[i])
            && holds(s, s.sub(x, y), |i| a[i] - b[i])
            && holds(s, s.mul(x, y), |i| a[i] * b[i])
            && holds(s, s.div(x, y), |i| a[i] / b[i])
            && holds(s, s.mul_add(x, y, z), |i| a[i] * b[i] + c[i])
            && holds(s, s.shift_into_exponent(s.read(&exponents)), |i| f32::from_bits(exponents[i].to_bits() << 23))
            && s.sum_lanes(x) == a[..S::LANES].iter().sum::<f32>()
            && s.sum_four([x, y, z, s.mul(x, y)]) == [x, y, z, s.mul(x, y)].map(|vector| s.sum_lanes(vector))
    })
}

fn comparison<S: Simd>(s: S, a: Lanes, b: Lanes) -> bool {
    (0..S::LANES).all(|lane| {
        let with = |value: f32| -> Lanes { from_fn(|i| if i == lane { value } else { a[i] }) };
        let (peak, hole) = (with(99.0), with(f32::NAN));
        let orders = [(hole, b), (b, hole)].into_iter().all(|(p, q)| {
            vectorized!(s, {
                holds(s, s.max(s.read(&p), s.read(&q)), |i| if p[i] > q[i] { p[i] } else { q[i] })
                    && holds(s, s.min(s.read(&p), s.read(&q)), |i| if p[i] < q[i] { p[i] } else { q[i] })
            })
        });
        vectorized!(s, {
            let (a, peak, hole) = (s.read(&a), s.read(&peak), s.read(&hole));
            let bounds = s.all_at_most(a, peak) && !s.all_at_most(peak, a) && !s.all_at_most(hole, peak);
            orders && bounds && s.max_lane(peak) == 99.0
        })
    })
}

fn pairs<S: Simd>(s: S, a: Lanes, b: Lanes, c: Lanes) -> bool {
    let join = |even: Lanes, odd: Lanes| -> Lanes {
        from_fn(|i| f32::from_bits((even[i].to_bits() >> 16) | (odd[i].to_bits() & HIGH_HALF)))
    };
    let (ab, bc) = (join(a, b), join(b, c));
    vectorized!(s, {
        let [even, odd] = s.split_pairs(s.read(&ab));
        let product = !s.has_pair_product() || {
            // SAFETY: just checked.
            let sums = unsafe { s.mul_add_pairs(s.read(&ab), s.read(&bc), s.read(&c)) };
            holds(s, sums, |i| a[i] * b[i] + b[i] * c[i] + c[i])
        };
        holds(s, even, |i| a[i]) && holds(s, odd, |i| b[i]) && holds(s, s.join_pairs([even, odd]), |i| ab[i]) && product
    })
}

fn integers<S: Simd>(s: S, a: Lanes) -> bool {
    const FLIPPED: u32 = 0x0880_0808;
    let bytes: [i8; 4 * MAX_LANES] = black_box(from_fn(|at| (128 + at * 77) as i8));
    let words: [u32; MAX_LANES] = bytemuck::cast(bytes);
    let product = |at: usize| i32::from(bytes[at]) * i32::from(bytes[at + 1]);
    let sum = |lane: usize| a[lane].to_bits().wrapping_add_signed(product(2 * lane) + product(2 * lane + 1));
    vectorized!(s, {
        let flipped = s.flip_bits(s.read_bits(bytemuck::cast_slice(&bytes)), FLIPPED);
        // SAFETY: there are twice as many bytes as either load reads.
        let (x, y) = unsafe { (s.load_integer_pairs(bytes.as_ptr()), s.load_integer_pairs(bytes[1..].as_ptr())) };
        holds(s, s.masked_integer(flipped, 0xf080_0f00), |i| ((words[i] ^ FLIPPED) & 0xf080_0f00) as i32 as f32)
            && holds(s, s.or_bits(flipped, s.read(&a)), |i| f32::from_bits(words[i] ^ FLIPPED | a[i].to_bits()))
            // SAFETY: there are more bytes than lanes.
            && holds(s, unsafe { s.load_integers(bytes.as_ptr()) }, |i| bytes[i].into())
            && holds(s, s.mul_add_integer_pairs(x, y, s.read(&a)), |i| f32::from_bits(sum(i)))
    })
}

fn nibbles<S: Simd>(s: S) -> bool {
    const STRIDE: usize = 17;
    let bytes: [[u8; STRIDE]; MAX_LANES] = black_box(from_fn(|lane| from_fn(|at| (lane * 59 + at * 77) as u8)));
    let limbs: Limbs = black_box(bytemuck::cast(from_fn::<_, 96, _>(|at| (128 + at * 45) as i8)));
    let term = |lane: usize, at: usize| {
        let value: i32 = (0..3).map(|limb| i32::from(limbs[limb][at % 2][at / 2]) << (limb * LIMB_BITS)).sum();
        value * i32::from(bytes[lane][at / 2] >> (at % 2 * 4) & 0xf)
    };
    vectorized!(s, {
        // SAFETY: each lane has a row of more than 16 bytes.
        let words = unsafe { s.load_words_across(bytes.as_flattened().as_ptr(), STRIDE) };
        holds(s, s.limb_product(words, &limbs, -5), |i| ((0..32).map(|at| term(i, at)).sum::<i32>() - 5) as f32)
    })
}

fn lookup<S: Simd, T: Element>(s: S) -> bool {
    let entries: Lanes = black_box(from_fn(|at| T::from_f32((at as f32 - 6.3).powi(3)).to_f32()));
    // No two nibbles are alike in both rounds.
    [|at| at % 16, |at| at / 2].into_iter().all(|nibble: fn(usize) -> usize| {
        let bytes = black_box(from_fn(|at| (nibble(2 * at) | nibble(2 * at + 1) << 4) as u8));
        let expected = |position| entries[nibble(S::lookup_order::<T>(position))];
        vectorized!(s, {
            let mut values = [s.splat(0.0); 4];
            for (vector, entries) in values.iter_mut().zip(entries.chunks(S::LANES)) {
                *vector = s.read(entries);
            }
            let found = s.look_up::<T>(&s.table::<T>(values), &bytes);
            (0..32 / S::LANES).all(|vector| holds(s, found[vector], |lane| expected(vector * S::LANES + lane)))
        })
    })
}

fn conversion<S: Simd, T: Element>(s: S) -> bool {
    black_box(AWKWARD.map(f32::from_bits)).chunks(S::LANES).all(|values| {
        let rounded = |i: usize| T::from_f32(values[i]).to_f32();
        let mut stored = [T::zeroed(); MAX_LANES];
        vectorized!(s, {
            s.write(&mut stored, s.read(values));
            (0..S::LANES).all(|i| same(stored[i].to_f32(), rounded(i)))
                && holds(s, s.read(&stored), rounded)
                && holds(s, s.round::<T>(s.read(values)), rounded)
        })
    })
}

fn transposition<S: Simd, T: Element>(s: S) -> bool {
    let src: [[T; MAX_LANES + 1]; MAX_LANES] =
        black_box(from_fn(|row| from_fn(|column| T::from_f32((row * MAX_LANES + column) as f32))));
    let mut dst = [[-1.0; MAX_LANES + 2]; MAX_LANES];
    let (from, to) = (src.as_flattened().as_ptr(), dst.as_flattened_mut().as_mut_ptr());
    // SAFETY: both arrays hold the largest square, at these strides.
    vectorized!(s, unsafe { s.transpose(from, MAX_LANES + 1, to, MAX_LANES + 2) });
    let expected = |row: usize, column| if row.max(column) < S::LANES { src[column][row].to_f32() } else { -1.0 };
    dst.iter().enumerate().all(|(row, x)| x.iter().enumerate().all(|(column, &x)| x == expected(row, column)))
}
