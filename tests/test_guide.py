"""The recipes of docs/guide.md run, with their assertions."""

import re
from pathlib import Path

import pytest

GUIDE = (Path(__file__).parents[1] / "docs" / "guide.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"^## (.*?)\n.*?^```python\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE))


def test_no_block_is_left_out():
    assert len(RECIPES) == GUIDE.count("```python") > 0


@pytest.mark.parametrize("title", RECIPES)
def test_recipe(title, tmp_path, monkeypatch):
    code = RECIPES[title]
    for library in re.findall(r"^(?:from|import) (\w+)", code, re.MULTILINE):
        pytest.importorskip(library)
    if "load_sample_image" in code:
        pytest.importorskip("PIL")
    monkeypatch.chdir(tmp_path)
    exec(code, {})
