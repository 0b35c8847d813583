//! What CANN keeps for a whole process: loaded operators, the deterministic flags and the plan cache.

use std::ptr::{null, null_mut};

use acl_cpu::Counters;
use acl_sys::*;

use crate::card::*;

/// A call of a generated operator.
struct Norm<'a> {
    card: &'a Card,
    tensors: [*mut aclTensor; 4],
}

impl<'a> Norm<'a> {
    /// Tiling refuses a `gamma_len` other than [`LEN`].
    fn new(card: &'a Card, gamma_len: i64) -> Self {
        let view = |len| card.view(card.vector(1.0), ACL_FLOAT, len, 1, 0);
        Self { card, tensors: [LEN as i64, gamma_len, LEN as i64, 1].map(view) }
    }

    fn plan(&self, epsilon: f64) -> (aclnnStatus, u64, *mut aclOpExecutor) {
        let ([x, gamma, y, rstd], mut size, mut executor) = (self.tensors, 0, null_mut());
        (
            call!(self.card, aclnnRmsNormGetWorkspaceSize(x, gamma, epsilon, y, rstd, &mut size, &mut executor)),
            size,
            executor,
        )
    }

    fn launch(&self) {
        let (card, (_, size, executor)) = (self.card, self.plan(1e-6));
        ok!(card, aclnnRmsNorm(card.malloc(size as usize), size, executor, card.stream));
    }
}

#[test]
fn only_strict_mode_wants_the_operators_loaded() {
    let relaxed = Card::relaxed();
    ok!(relaxed, aclnnFinalize());
    Norm::new(&relaxed, LEN as i64).launch();

    let card = Card::strict();
    ok!(card, aclnnFinalize());
    let norm = Norm::new(&card, LEN as i64);
    card.assert_failed(norm.plan(1e-6).0, ACLNN_ERR_INNER_NULLPTR, "aclnnInit has not been called");
    assert_eq!(card.instance.violations().len(), 1);
    ok!(card, aclnnInit(null()));
    norm.launch();
}

#[test]
fn determinism_needs_both_flags_and_generated_operators_read_it_once() {
    // Whether a plain operator, and then a generated one, is unrepeatable.
    let unrepeatable = |card: &Card| {
        let count = || card.instance.counters().unrepeatable_calls;
        let before = count();
        card.neg(card.vector(1.0), card.vector(0.0), card.stream);
        let between = count();
        Norm::new(card, LEN as i64).launch();
        [between - before, count() - between]
    };
    let late = Card::strict();
    ok!(late, aclrtSetSysParamOpt(ACL_OPT_DETERMINISTIC, 1));
    assert_eq!(unrepeatable(&late), [1, 1]);
    ok!(late, aclrtCtxSetSysParamOpt(ACL_OPT_DETERMINISTIC, 1));
    assert_eq!(unrepeatable(&late), [0, 1]);

    let early = Card::strict();
    ok!(early, aclrtCtxSetSysParamOpt(ACL_OPT_DETERMINISTIC, 1));
    assert_eq!(unrepeatable(&early), [1, 1]);
    ok!(early, aclrtSetSysParamOpt(ACL_OPT_DETERMINISTIC, 1));
    assert_eq!(unrepeatable(&early), [0, 0]);
}

#[test]
fn a_call_that_tiling_refused_stops_the_plan_cache_from_evicting() {
    for (refusals, expected) in [(0, 10_000), (1, 10_051)] {
        let card = Card::strict();
        for _ in 0..refusals {
            assert_eq!(Norm::new(&card, 3).plan(1e-6).0, ACLNN_ERR_INNER_TILING_ERROR);
        }
        let norm = Norm::new(&card, LEN as i64);
        // The last ten come twice.
        for call in (1..=10_050).chain(10_041..=10_050) {
            ok!(card, aclDestroyAclOpExecutor(norm.plan(f64::from(call) * 1e-9).2));
        }
        let Counters { cached_plans, pinned_plans, .. } = card.instance.counters();
        assert_eq!((cached_plans, pinned_plans), (expected, refusals));
    }
}

#[test]
fn float_and_bool_arrays_are_tracked() {
    let card = Card::strict();
    let (floats, bools) = (call!(card, aclCreateFloatArray(&1.0, 1)), call!(card, aclCreateBoolArray(&true, 1)));
    assert_eq!(card.instance.leaks().iter().filter(|leak| leak.contains("Array of length 1")).count(), 2);
    ok!(card, aclDestroyFloatArray(floats));
    ok!(card, aclDestroyBoolArray(bools));
    caught!(card, ACLNN_ERR_PARAM_INVALID, "already destroyed", aclDestroyBoolArray(bools));
}
