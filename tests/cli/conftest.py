import csv
import json
from pathlib import Path

import pytest

from gpukmeans.cli import main


class Shell:
    """Runs commands in this process, in an empty folder."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, *arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return status, *self._capsys.readouterr()

    def text(self, *arguments):
        status, out, err = self.run(*arguments)
        assert (status, err) == (0, "")
        return out

    def report(self, *arguments):
        return json.loads(self.text(*arguments, "--json"))

    def error(self, *arguments):
        status, out, err = self.run(*arguments)
        assert status != 0 and out == ""
        assert err.startswith("gpukmeans: error: ") and err.count("\n") == 1
        return err

    def fit(self, content, *options, k=3):
        return self.report("fit", self.write(content), "-k", k, *options)

    def fit_error(self, content, *options, k=3):
        return self.error("fit", self.write(content), "-k", k, *options)

    def write(self, content, name="data.csv"):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    def cells(self, name, delimiter=","):
        with open(name, encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file, delimiter=delimiter))

    def clusters(self, name):
        return [int(row[-1]) for row in self.cells(name)[1:]]


@pytest.fixture
def shell(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Shell(capsys)
