"""The manual's pages, and the blocks of Python in them."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# test_guides.py runs each of these as a script.
GUIDES = [ROOT / f"docs/{name}.md" for name in ("fine-tuning", "optuna", "porting", "scikit-learn", "tracking")]
FENCE = re.compile(r"^(?: *<!-- test: ([^\n]*) -->\n+)?( *)```(?:python|py)\b[^\n]*\n(.*?)^\2```", re.M | re.S)


class Block(NamedTuple):
    page: Path
    line: int
    mark: str | None
    source: str

    def run(self, names):
        exec(compile("\n" * self.line + self.source, self.page, "exec"), names)  # tracebacks give the page's lines


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(page, text.count("\n", 0, found.start(3)), found[1], textwrap.dedent(found[3]))
        for found in FENCE.finditer(text)
    ]
