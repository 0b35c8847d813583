//! A report as one web page, with no script and nothing to fetch.

use super::bars::bars;
use super::breakdown::Breakdown;
use super::text::{COLUMNS, RUNS, RunOf, WORST_TOKEN, cells};
use super::{Report, TapReport, Verdict, plot};
use crate::validate::tap::split_name;

const STYLE: &str = include_str!("report.css");

pub(super) fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;").replace('\'', "&#39;")
}

impl Report {
    /// One self-contained page: the verdict, plots of error by depth, token and expert, a map of modules by layer, and the table.
    pub fn to_html(&self) -> String {
        let headline = escape(&self.headline());
        let verdict = if self.passed() { Verdict::Passed } else { Verdict::Failed }.key();
        let findings: String = self.findings().iter().map(|line| format!("<p>{}</p>", escape(line))).collect();
        let facts = self.facts().map(|(label, value)| format!("<dt>{label}</dt><dd>{}</dd>", escape(&value))).concat();
        let runs: [RunOf; 2] = [TapReport::run_alone, |tap| tap.accumulated.as_ref()];
        let [isolated, accumulated] = runs.map(|run_of| plot::error_by_depth(&self.taps, run_of));
        let breakdowns =
            String::from_iter(self.breakdowns().into_iter().map(|Breakdown { unit, tap, ratios, limit }| {
                let (tap, bars) = (escape(tap), bars(unit, ratios, limit));
                format!("<figure><figcaption><b>By {unit}:</b> {tap}</figcaption>{bars}</figure>\n")
            }));
        let (map, table) = (self.module_map(), self.tables());
        format!(
            r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>ascend-llm validate: {headline}</title>
<style>{STYLE}</style>
</head>
<body>
<header class="{verdict}"><h1>{headline}</h1>{findings}</header>
<dl>{facts}</dl>
<h2>Relative L2 error by depth</h2>
<p class="key"><span class="error">●</span> tap <span class="failed">●</span> failing tap
<span class="floor">━</span> noise floor <span class="failed">╌</span> limit.
A tap that fails only in one token, or under one condition, is drawn with the error and the limit there.</p>
<div class="plots">
<figure><figcaption><b>Isolated:</b> each module fed the golden input</figcaption>{isolated}</figure>
<figure><figcaption><b>Accumulated:</b> each module fed the device's own results</figcaption>{accumulated}</figure>
</div>
<h2>Error by token and by expert, as a multiple of the noise floor for one token</h2>
<div class="plots">
{breakdowns}</div>
<h2>Isolated error by module, as a multiple of the noise floor</h2>
<div class="wide">{map}</div>
<h2>Every tap</h2>
{table}
</body>
</html>
"#
        )
    }

    /// A row for each module and a column for each layer, so that a fault of one operator shows as a row.
    fn module_map(&self) -> String {
        let mut rows: Vec<(&str, Vec<String>)> = Vec::new();
        for (index, tap) in self.taps.iter().enumerate() {
            let Some((layer, module)) = split_name(&tap.name) else { continue };
            let Some(column) = self.layers.iter().position(|&checked| checked == layer) else { continue };
            let row = rows.iter().position(|&(name, _)| name == module).unwrap_or_else(|| {
                rows.push((module, vec!["<td></td>".into(); self.layers.len()]));
                rows.len() - 1
            });
            rows[row].1[column] = map_cell(index, tap);
        }
        let layers: String = self.layers.iter().map(|layer| format!("<th>{layer}</th>")).collect();
        let rows = rows.iter().map(|&(module, ref cells)| {
            let module = if module.is_empty() { "layer output".into() } else { escape(module) };
            format!("<tr><th>{module}</th>{}</tr>\n", cells.concat())
        });
        format!("<table class=\"map\"><tr><th>layer</th>{layers}</tr>\n{}</table>", rows.collect::<String>())
    }

    /// A folded table for each layer, open where the fault is.
    fn tables(&self) -> String {
        let columns = COLUMNS.map(|column| format!("<th>{column}</th>")).concat().repeat(RUNS.len());
        let runs = RUNS.map(|(mode, _)| format!("<th class=\"run\" colspan=\"5\">{mode}</th>")).concat();
        let first_failure = self.first_failure().map(|tap| &tap.name);
        let taps: Vec<_> = self.taps.iter().enumerate().collect();
        let tables = taps.chunk_by(|(_, a), (_, b)| a.layer == b.layer).map(|taps| {
            let last = taps[taps.len() - 1].1;
            let title = last.layer.map_or_else(|| escape(&last.name), |layer| format!("Layer {layer}"));
            let verdict = taps.iter().map(|(_, tap)| tap.verdict()).max().unwrap_or(Verdict::Passed).key();
            let open = if taps.iter().any(|(_, tap)| Some(&tap.name) == first_failure) { " open" } else { "" };
            let rows: String = taps.iter().map(|&(index, tap)| table_row(index, tap)).collect();
            format!(
                "<details{open}><summary>{title} <span class=\"{verdict}\">{}</span></summary><div class=\"wide\">\
                 <table class=\"taps\"><tr><td></td>{runs}</tr><tr><th>tap</th>{columns}<th>result</th></tr>\n\
                 {rows}</table></div></details>\n",
                verdict.replace('_', "-")
            )
        });
        tables.collect()
    }
}

fn map_cell(index: usize, tap: &TapReport) -> String {
    let run = tap.run_alone();
    let verdict = run.map_or(Verdict::Failed, |run| run.verdict);
    let label = match (run.and_then(|run| Some(run.deciding_figures()?.ratio())), verdict) {
        (Some(ratio), _) if ratio < 10.0 => format!("{ratio:.1}"),
        (Some(ratio), _) if ratio < 1e4 => format!("{ratio:.0}"),
        (_, Verdict::Failed) => "✕".into(),
        (_, Verdict::NearTie) => "tie".into(),
        (_, Verdict::Passed) => "=".into(),
    };
    format!("<td class=\"{}\"><a href=\"#tap{index}\" title=\"{}\">{label}</a></td>", verdict.key(), escape(&tap.name))
}

fn table_row(index: usize, tap: &TapReport) -> String {
    let figures = RUNS.map(|(_, run_of)| {
        let run = run_of(tap);
        let marked = COLUMNS.into_iter().zip(cells(run)).map(|(column, cell)| {
            let is_within_limit = column != WORST_TOKEN && run.is_some_and(|run| run.fails_by_one_token());
            let verdict = run.filter(|_| !is_within_limit).map_or(Verdict::Passed, |run| run.verdict);
            format!("<td class=\"{}\">{cell}</td>", verdict.key())
        });
        marked.collect::<String>()
    });
    let notes: Vec<_> =
        RUNS.iter().filter_map(|(mode, run_of)| Some(format!("{mode}: {}", run_of(tap)?.note.as_ref()?))).collect();
    let (name, notes, result) = (escape(&tap.name), escape(&notes.join("\n")), escape(&tap.result()));
    let conditions = tap.failing_conditions().map(|(condition, run)| {
        let figures = cells(Some(run)).map(|cell| format!("<td class=\"failed\">{cell}</td>")).concat();
        format!("<tr><th>… {condition}</th>{figures}<td colspan=\"6\"></td></tr>\n")
    });
    let (figures, conditions) = (figures.concat(), conditions.collect::<String>());
    format!("<tr id=\"tap{index}\"><th>{name}</th>{figures}<td title=\"{notes}\">{result}</td></tr>\n{conditions}")
}
