"""The results as a Markdown table and as a chart."""

from dataclasses import dataclass
from html import escape
from statistics import median

from bench.rows import Row


@dataclass(frozen=True)
class Run:
    """Each side's tokens per second, one right after the other."""

    ours: float
    # By the setting of flash attention.
    theirs: dict[str, float]
    # The faster of two measurements, just before ours and just after.
    gigabytes_per_second: float

    def bandwidth_share(self, bytes_per_token: int | None) -> float:
        return self.ours * (bytes_per_token or 0) / 1e9 / self.gigabytes_per_second


@dataclass(frozen=True)
class Result:
    runs: list[Run]
    bytes_per_token: int | None
    threads: int
    instruction_set: str

    @property
    def theirs(self) -> list[float]:
        """With the setting whose median is the best."""
        return max(([run.theirs[setting] for run in self.runs] for setting in self.runs[0].theirs), key=median)

    @property
    def ratios(self) -> list[float]:
        """Run by run, so that a slow minute of the host counts against both sides."""
        return [run.ours / theirs for run, theirs in zip(self.runs, self.theirs, strict=True)]

    @property
    def ratio(self) -> float:
        return median(self.ratios)

    @property
    def bandwidth_share(self) -> float | None:
        """A median above 1 is no share: the bandwidth was measured in slow moments, or the weights fit a cache."""
        share = median(run.bandwidth_share(self.bytes_per_token) for run in self.runs)
        return share if 0 < share <= 1 else None

    def meets(self, row: Row) -> bool:
        is_at_limit = row.bandwidth_target is not None and (self.bandwidth_share or 0) >= row.bandwidth_target
        return self.ratio >= row.target or is_at_limit


def table(rows: list[tuple[Row, Result]]) -> str:
    lines = [
        "| Measure | ascend-llm, tokens/s | llama.cpp, tokens/s | Ratio | Range | Share of bandwidth | Target | Met |",
        "|---|--:|--:|--:|--:|--:|---|---|",
    ]
    for row, result in rows:
        cells = [
            row.title,
            f"{median(run.ours for run in result.runs):.1f}",
            f"{median(result.theirs):.1f}",
            f"{result.ratio:.2f}",
            f"{min(result.ratios):.2f} to {max(result.ratios):.2f}",
            f"{result.bandwidth_share:.0%}" if result.bandwidth_share else "unknown" if result.bytes_per_token else "",
            f"{row.target}" + (f", or {row.bandwidth_target:.0%} of bandwidth" if row.bandwidth_target else ""),
            "yes" if result.meets(row) else "no",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    setups = "; ".join(sorted({f"{result.threads} threads, {result.instruction_set}" for _, result in rows}))
    rates = [run.gigabytes_per_second for _, result in rows for run in result.runs]
    return "\n".join([*lines, "", f"{setups}: memory {median(rates):.1f} GB/s ({min(rates)} to {max(rates)})"])


def chart(rows: list[tuple[Row, Result]]) -> str:
    width, left, top, pitch = 760, 240, 64, 28
    scale = (width - left - 70) / max(1, *(result.ratio for _, result in rows))
    bottom = top + pitch * len(rows)
    instruction_sets = " and ".join(sorted({result.instruction_set for _, result in rows}))

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 30}" width="{width}"',
        ' font-family="sans-serif" font-size="13" fill="#222"><rect width="100%" height="100%" fill="#fff"/>',
        text(16, 26, "Tokens per second on the CPU device, relative to llama.cpp", 'font-size="16" font-weight="bold"'),
        text(16, 46, f"With {instruction_sets}. This is not a measurement of an Ascend card.", 'fill="#666"'),
    ]
    for index, (row, result) in enumerate(rows):
        y = top + pitch * index
        parts += [
            text(left - 10, y + 17, row.title, 'text-anchor="end"'),
            f'<rect x="{left}" y="{y + 2}" width="{result.ratio * scale:.0f}" height="20" fill="#3572b0"/>',
            text(left + result.ratio * scale + 8, y + 17, f"{result.ratio:.2f}×"),
        ]
    parts += [
        f'<path d="M{left + scale:.0f} {top - 6}V{bottom}" stroke="#999" stroke-dasharray="3"/>',
        text(left + scale, bottom + 16, "llama.cpp", 'text-anchor="middle" fill="#666"'),
    ]
    return "\n".join([*parts, "</svg>\n"])
