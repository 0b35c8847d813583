"""The results as a Markdown table and as a chart."""

from dataclasses import dataclass
from html import escape

from bench.rows import Row


@dataclass(frozen=True)
class Machine:
    threads: int
    instruction_set: str
    gigabytes_per_second: float
    gigaflops: float | None


@dataclass(frozen=True)
class Result:
    """Every run's tokens per second, and the machine's limits as measured between them."""

    ours: list[float]
    theirs: list[float]
    bytes_per_token: int | None
    machine: Machine

    @property
    def ratio(self) -> float:
        return max(self.ours) / max(self.theirs)

    @property
    def bandwidth_share(self) -> float | None:
        if self.bytes_per_token is None:
            return None
        return max(self.ours) * self.bytes_per_token / 1e9 / self.machine.gigabytes_per_second

    def meets(self, row: Row) -> bool:
        is_at_limit = row.bandwidth_target is not None and (self.bandwidth_share or 0) >= row.bandwidth_target
        return self.ratio >= row.target or is_at_limit


def table(rows: list[tuple[Row, Result]]) -> str:
    lines = [
        "| Measure | ascend-llm, tokens/s | llama.cpp, tokens/s | Ratio | Target | Met | Share of bandwidth |",
        "|---|--:|--:|--:|---|---|--:|",
    ]
    for row, result in rows:
        target = f"{row.target}" + (f", or {row.bandwidth_target:.0%} of bandwidth" if row.bandwidth_target else "")
        share = f"{result.bandwidth_share:.0%}" if result.bandwidth_share else ""
        speeds = f"{max(result.ours):.1f} | {max(result.theirs):.1f} | {result.ratio:.2f}"
        lines.append(f"| {row.title} | {speeds} | {target} | {'yes' if result.meets(row) else 'no'} | {share} |")
    machine = max((result.machine for _, result in rows), key=lambda machine: machine.gigabytes_per_second)
    peak = f", FMA peak {machine.gigaflops:.0f} GFLOP/s" if machine.gigaflops else ""
    limits = f"memory {machine.gigabytes_per_second} GB/s{peak}"
    return "\n".join([*lines, "", f"{machine.threads} threads, {machine.instruction_set}: {limits}"])


def chart(rows: list[tuple[Row, Result]]) -> str:
    width, left, top, pitch = 720, 180, 64, 32
    scale = (width - left - 70) / max(1, *(result.ratio for _, result in rows))
    bottom = top + pitch * len(rows)
    instruction_sets = " and ".join(sorted({result.machine.instruction_set for _, result in rows}))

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
