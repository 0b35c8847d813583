//! The plot of error by depth, as inline SVG whose points link to the table.

use super::breakdown::Figures;
use super::html::escape;
use super::text::RunOf;
use super::{TapReport, Verdict};

// The plotting area, in a picture of 560 by 250.
const LEFT: f64 = 42.0;
const RIGHT: f64 = 552.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 214.0;
const MAX_LAYER_LABELS: usize = 16;

/// Every tap in execution order, on a logarithmic axis. Zero lies on its lower edge, and NaN on its upper.
pub(super) fn error_by_depth(taps: &[TapReport], run_of: RunOf) -> String {
    let (low, high) = decades(taps);
    let x = |index: f64| LEFT + (RIGHT - LEFT) * index / taps.len() as f64;
    let y = |error: f64| {
        let share = (error.log10() - f64::from(low)) / f64::from(high - low);
        BOTTOM - (BOTTOM - TOP) * if share.is_nan() { 1.0 } else { share.clamp(0.0, 1.0) }
    };
    let mut svg = String::from(r#"<svg viewBox="0 0 560 250" role="img" aria-label="Relative L2 error by layer">"#);

    let layers: Vec<_> = taps.chunk_by(|a, b| a.layer == b.layer).collect();
    let mut start = 0.0;
    for (order, group) in layers.iter().enumerate() {
        let (left, right) = (x(start), x(start + group.len() as f64));
        start += group.len() as f64;
        let Some(layer) = group[0].layer else { continue };
        if order % 2 == 1 {
            svg += &format!(r#"<path class="band" d="M{left:.1} {TOP}H{right:.1}V{BOTTOM}H{left:.1}"/>"#);
        }
        if layer % layers.len().div_ceil(MAX_LAYER_LABELS) == 0 {
            svg += &format!(r#"<text x="{:.1}" y="229" text-anchor="middle">{layer}</text>"#, left.midpoint(right));
        }
    }
    svg += &format!(r#"<text x="{}" y="245" text-anchor="middle">layer</text>"#, LEFT.midpoint(RIGHT));
    for decade in low..=high {
        let y = y(10f64.powi(decade));
        svg += &format!(r#"<path class="grid" d="M{LEFT} {y:.1}H{RIGHT}"/>"#);
        svg += &format!(r#"<text x="36" y="{:.1}" text-anchor="end">1e{decade}</text>"#, y + 4.0);
    }

    let (mut floors, mut limits, mut points) = (String::new(), String::new(), String::new());
    let radius = (25.0 / (taps.len() as f64).sqrt()).clamp(1.0, 3.0);
    for (index, tap) in taps.iter().enumerate() {
        let Some(run) = run_of(tap) else { continue };
        let Some(Figures { error, floor, limit }) = run.deciding_figures() else { continue };
        let (x, whose) = (x(index as f64 + 0.5), if run.fails_by_one_token() { " in its worst token" } else { "" });
        floors += &format!("{x:.1},{:.1} ", y(floor));
        limits += &format!("{x:.1},{:.1} ", y(limit));
        let (class, radius) = if run.verdict == Verdict::Failed { ("failed", radius + 0.8) } else { ("error", radius) };
        points += &format!(
            r##"<a href="#tap{index}"><circle class="{class}" cx="{x:.1}" cy="{:.1}" r="{radius:.1}"><title>{}: {error:.2e}{whose}</title></circle></a>"##,
            y(error),
            escape(&tap.name)
        );
    }
    svg + &format!(
        r#"<polyline class="floor" points="{floors}"/><polyline class="limit" points="{limits}"/>{points}</svg>"#
    )
}

/// The powers of ten that span both runs, so that their plots can be compared by eye.
fn decades(taps: &[TapReport]) -> (i32, i32) {
    let runs = || {
        taps.iter()
            .flat_map(|tap| [tap.run_alone(), tap.accumulated.as_ref()])
            .filter_map(|run| run?.deciding_figures())
    };
    let lowest = runs().map(|run| run.floor).fold(1.0, f64::min) / 2.0;
    let values = runs().flat_map(|run| [run.limit, run.error]);
    let highest = values.filter(|value| value.is_finite()).fold(lowest * 10.0, f64::max);
    (lowest.log10().floor() as i32, highest.log10().ceil().min(3.0) as i32)
}
