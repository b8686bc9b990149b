"""The disk cache of CUDA kernels follows the source, and does not grow with each release."""

import os
import shutil

from gpukmeans.backends.cuda.runtime import compiler, source
from tests.support.processes import ROOT, python


def test_an_edit_in_a_subfolder_changes_the_digest(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(ROOT / "gpukmeans", tmp_path / "gpukmeans", ignore=ignore)
    code = "from gpukmeans.backends.cuda.runtime import compiler; print(compiler._DIGEST)"
    for file, is_same in ("cpu/assign/search.py", True), ("cuda/assign/search.py", False):
        with (package / "backends" / file).open("a") as module:
            module.write("# edited\n")
        assert (python(code, tmp_path).strip() == compiler._DIGEST) == is_same


def test_only_old_entries_of_other_digests_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv(compiler.CACHE_VARIABLE, str(tmp_path))
    names = f"a-sm90-{'0' * 24}.zip", f"a-sm90-{compiler._DIGEST}{'0' * 16}.zip", "notes.zip"
    other, own, foreign, recent = (tmp_path / name for name in (*names, f"b-sm90-{'0' * 24}.zip"))
    recent.touch()
    for old in other, own, foreign:
        old.touch()
        os.utime(old, (0, 0))

    def nothing():
        pass

    compiler.build(nothing, "nothing", (), (32, 1), 90)
    (new,) = tmp_path.glob("nothing-*")
    assert set(tmp_path.iterdir()) == {own, foreign, recent, new}


def test_an_entry_is_reused_unless_it_is_damaged_or_stale(tmp_path, monkeypatch):
    compiled, translate = [], compiler._translate
    monkeypatch.setattr(compiler, "_translate", lambda *a: compiled.append(a) or translate(*a))

    def compiles():
        compiled.clear()
        assert source.scan.build(("f*", "q", "L*"), 80).cubin.startswith(b"\x7fELF")
        return bool(compiled)

    monkeypatch.setenv(compiler.CACHE_VARIABLE, str(tmp_path))
    assert compiles() and not compiles()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-40])
    assert compiles() and not compiles()
    monkeypatch.setattr(compiler, "_DIGEST", "edited")
    assert compiles()
    monkeypatch.setenv(compiler.CACHE_VARIABLE, str(entry / "not a folder"))
    assert compiles()
