"""The `cli` extra: the command without it, and which of its libraries a file needs."""

import sys
import tomllib

import pyarrow.csv
import pyarrow.parquet
import pytest

from gpukmeans.cli.dependencies import READERS
from tests.cli.samples import CLEAN
from tests.support.processes import ROOT, python


def test_the_readers_are_the_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extra = project["optional-dependencies"]["cli"]
    assert [requirement.partition(">=")[0] for requirement in extra] == [*READERS]


@pytest.mark.parametrize("command", [("fit", "-k", 3), ("predict", "model.npz")])
def test_a_command_says_what_to_install(shell, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "clevercsv", None)
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    message = shell.error(*command, shell.write(CLEAN))
    assert "needs clevercsv, python-calamine: " in message and 'pip install ".[cli]"' in message


def test_the_library_and_the_other_commands_do_without_the_readers():
    code = f"""
import contextlib, sys
sys.modules.update(dict.fromkeys({[*READERS.values()]}))
import gpukmeans, pandas
from gpukmeans.cli import main
print(gpukmeans.fit(pandas.DataFrame({{"a": [[0.0], [2.0]]}}), 1, device="cpu").inertia)
with contextlib.suppress(SystemExit):
    main(["fit", "--help"])
sys.exit(main(["doctor"]))
"""
    out = python(code)
    assert out.startswith("2.0") and "--columns" in out and "self-check passed" in out


@pytest.mark.parametrize(
    ("name", "needed"), [("data.csv", "chardet duckdb"), ("data.parquet", "duckdb pyarrow")]
)
def test_reading_and_writing_import_only_what_the_file_needs(shell, tmp_path, name, needed):
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(shell.write(CLEAN)), "data.parquet")
    code = f"""
import sys, gpukmeans
from gpukmeans.cli import main

def loaded(*others):
    print(*(name for name in [*{[*READERS.values()]}, "pandas", *others] if name in sys.modules))

def fit(*arguments, **options):
    loaded("numba")
    del gpukmeans.fit
    return gpukmeans.fit(*arguments, **options)

gpukmeans.fit = fit
main(["fit", {name!r}, "-k", "3", "--device", "cpu", "--out", "out.parquet", "--json"])
loaded()
"""
    before_the_fit, _, at_the_end = python(code, tmp_path, PYTHONPATH=str(ROOT)).splitlines()
    assert before_the_fit == at_the_end == needed
