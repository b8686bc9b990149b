"""The Python examples of the README and of docs/ run as printed, and their links lead somewhere."""

import re

import numpy as np
import pytest

import gpukmeans
from tests.support import cuda
from tests.support.backends import local_cluster
from tests.support.data import blobs
from tests.support.processes import ROOT

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
EXAMPLES = {
    f"{page}:{text.count(chr(10), 0, block.start()) + 1}": block[1]
    for page, text in PAGES.items()
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
}
WHOLE_PROGRAMS = "README.md", "docs/guide.md"  # other pages take rows `X` for granted


def test_no_block_is_left_out():
    assert len(EXAMPLES) == sum(text.count("```py") for text in PAGES.values()) > 0


@pytest.mark.parametrize("place", EXAMPLES)
def test_example(place, tmp_path, monkeypatch):
    code, names = EXAMPLES[place], {}
    for library in re.findall(r"^(?:from|import) (\w+)", code, re.MULTILINE):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    if not place.startswith(WHOLE_PROGRAMS):
        X, _ = blobs(1100 if "cuda" in code else 4200, 4, 12)
        names = {"X": X, "gpukmeans": gpukmeans}
        np.save("embeddings.npy", X)
        if "embeddings.zarr" in code:
            pytest.importorskip("zarr").create_array("embeddings.zarr", data=X, chunks=(2100, 4))
        if "cuda" in code:
            cuda.route(monkeypatch)
    code = re.sub(r'"tcp://.*?"', lambda _: repr(local_cluster().scheduler_address), code)
    try:
        exec(code, names)
    finally:
        if "client" in names:
            names["client"].close()


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    prose = re.sub(r"```.*?```|`.*?`", "", PAGES[page], flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", prose):
        path = (ROOT / page).parent / file if file else ROOT / page
        assert path.exists(), file
        assert not anchor or anchor in anchors(path.read_text(encoding="utf-8")), anchor


def test_the_charts_show_the_tables():
    pytest.importorskip("matplotlib")
    from bench import chart

    for draw in chart.CHARTS:
        drawn = (ROOT / "docs" / f"{draw.__name__}.svg").read_text(encoding="utf-8")
        labels = [label.get_text() for axes in draw().axes for label in axes.get_yticklabels()]
        assert labels and all(f">{label}<" in drawn for label in labels)
