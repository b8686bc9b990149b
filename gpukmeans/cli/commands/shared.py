"""How `fit` and `predict` open the model and the data that their arguments name."""

import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gpukmeans
from gpukmeans.cli.output.labelled_rows import check_out_format
from gpukmeans.cli.reading.formats import open_reader
from gpukmeans.cli.reading.number_format import MISSING_WORDS
from gpukmeans.cli.reading.reader import Reader, ReadOptions
from gpukmeans.utils.text import listed


def load_model(arguments: Namespace, name: str) -> Any:
    """Load a model, and add the `--missing` values of its fit to the arguments."""
    model = gpukmeans.load(name)
    arguments.missing = list(dict.fromkeys([*model.missing, *arguments.missing]))
    return model


@contextmanager
def open_data(arguments: Namespace, files: Sequence[str]) -> Iterator[Reader]:
    """Open the files. Warnings that the library gives in the block become notes of the report."""
    given = {name: getattr(arguments, name) for name in ReadOptions._fields}
    given["missing"] = MISSING_WORDS | {text.strip().casefold() for text in arguments.missing}
    shown = listed(["standard input" if name == "-" else name for name in arguments.data], 2)
    with open_reader(shown, files, ReadOptions(**given)) as reader, warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: reader.notes.append(f"{message}.")  # type: ignore[assignment,misc]
        check_out_format(reader, arguments.out)
        yield reader
