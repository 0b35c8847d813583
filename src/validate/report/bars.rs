//! Bar charts of one tap's error by token and by expert, as inline SVG.

// The plotting area, in a picture of 560 by 170.
const LEFT: f64 = 42.0;
const RIGHT: f64 = 552.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 134.0;
const MAX_LABELS: usize = 16;

/// A bar for each `unit` with its index and its ratio to the floor, and a line at `limit`. NaN reaches the top.
pub(super) fn bars(unit: &str, ratios: &[(usize, f64)], limit: f64) -> String {
    let top = ratios.iter().map(|&(_, ratio)| ratio).filter(|ratio| ratio.is_finite()).fold(1.25 * limit, f64::max);
    let y = |ratio: f64| BOTTOM - (BOTTOM - TOP) * (ratio / top).min(1.0);
    let width = (RIGHT - LEFT) / ratios.len() as f64;
    let mut svg = format!(r#"<svg viewBox="0 0 560 170" role="img" aria-label="Error by {unit}">"#);
    for (order, &(index, ratio)) in ratios.iter().enumerate() {
        let (middle, class) = (LEFT + width * (order as f64 + 0.5), if ratio <= limit { "error" } else { "failed" });
        let bar = (0.8 * width).clamp(1.0, 40.0);
        svg += &format!(
            r#"<rect class="{class}" x="{:.1}" y="{:.1}" width="{bar:.1}" height="{:.1}"><title>{unit} {index}: {ratio:.2}</title></rect>"#,
            middle - bar / 2.0,
            y(ratio),
            BOTTOM - y(ratio)
        );
        if order % ratios.len().div_ceil(MAX_LABELS) == 0 {
            svg += &format!(r#"<text x="{middle:.1}" y="149" text-anchor="middle">{index}</text>"#);
        }
    }
    for (class, ratio) in [("grid", top), ("limit", limit)] {
        let (y, label) = (y(ratio), if ratio < 1e3 { format!("{ratio:.1}") } else { format!("{ratio:.0e}") });
        svg += &format!(r#"<path class="{class}" d="M{LEFT} {y:.1}H{RIGHT}"/>"#);
        svg += &format!(r#"<text x="36" y="{:.1}" text-anchor="end">{label}</text>"#, y + 4.0);
    }
    svg + &format!(
        r#"<path class="grid" d="M{LEFT} {BOTTOM}H{RIGHT}"/><text x="{}" y="165" text-anchor="middle">{unit}</text></svg>"#,
        LEFT.midpoint(RIGHT)
    )
}
