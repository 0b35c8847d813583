#!/usr/bin/env python3
"""Fails if a link or a repository path in the docs leads nowhere, or if the docs leave out a page or a module."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INDEX, ARCHITECTURE = ROOT / "docs/README.md", ROOT / "docs/internals/architecture.md"
FOLDERS = r"\.ci|acl-cpu|acl-sys|api|benches|cpu-cann|docs|examples|fuzz|scripts|src|test-data|tests"
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)(?:#([^)\s]+))?\)")
# A line that names one of these gives paths in that repository, not in ours.
OTHER_REPOSITORY = re.compile(r"\b(hicann|Ascend|vllm-project)/")


def paths_in(folders: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![\w/.~$-])(?:{folders})/[\w./*-]*[\w/*]")


def prose(page: Path) -> str:
    """Code blocks become empty lines."""
    return re.sub(r"(?ms)^ *```.*?^ *```", lambda block: "\n" * block[0].count("\n"), page.read_text("utf-8"))


def anchors(page: Path) -> set[str]:
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(prose(page).splitlines(), 1):
        for path, anchor in LINK.findall(line):
            target = page.parent / path if path else page
            if not target.exists():
                yield number, f"the link's target {path} does not exist"
            elif anchor and target.suffix == ".md" and anchor not in anchors(target):
                yield number, f"{target.name} has no heading #{anchor}"


def missing_paths(file: Path, pattern: re.Pattern[str]) -> Iterator[tuple[int, str]]:
    """A path may start at the root or beside the file. What a build makes need not exist."""
    for number, line in enumerate(file.read_text("utf-8").splitlines(), 1):
        for path in [] if OTHER_REPOSITORY.search(line) else pattern.findall(line):
            if "/target/" not in path and not any(any(start.glob(path)) for start in (ROOT, file.parent)):
                yield number, f"{path} does not exist"


def problems() -> Iterator[str]:
    listed = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    files = [ROOT / name for name in listed.split("\0") if (ROOT / name).is_file()]
    for file in files:
        found: list[tuple[int, str]] = []
        if file.suffix == ".md":
            found += broken_links(file)
            # The changelog names what is gone.
            found += [] if file.name == "CHANGELOG.md" else missing_paths(file, paths_in(FOLDERS))
        elif file.suffix in (".rs", ".py") or file.parent.name in (".ci", "scripts"):
            found += missing_paths(file, paths_in("docs|scripts"))
        yield from (f"{file.relative_to(ROOT)}:{number}: {what}" for number, what in found)

    indexed = {INDEX, *(INDEX.parent / path for path, _ in LINK.findall(prose(INDEX)))}
    for page in files:
        if page.suffix == ".md" and page.is_relative_to(INDEX.parent) and page not in indexed:
            yield f"{INDEX.relative_to(ROOT)}: there is no link to {page.relative_to(ROOT)}"
    for folder in sorted({file.parent for file in files if file.parent.parent == ROOT / "src"}):
        if f"src/{folder.name}/" not in prose(ARCHITECTURE):
            yield f"{ARCHITECTURE.relative_to(ROOT)}: src/{folder.name}/ is not described"


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or None)
