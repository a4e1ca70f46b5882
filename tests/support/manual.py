"""The manual's pages and their Python examples."""

import re

from tests.support.board import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def run_examples(page):
    """Execute the Python examples of `page` in order, and return the variables they define."""
    scope = {}
    exec("\n".join(extract_examples(page)), scope)
    return scope
