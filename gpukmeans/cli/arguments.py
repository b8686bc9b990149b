"""The commands and their options."""

import argparse
import codecs
import os
import re
from collections.abc import Callable, Sequence
from typing import NoReturn

import gpukmeans
from gpukmeans.utils.text import printable

AUTO_KS = range(2, 21)
INITS = "auto", "k-means++", "d2", "farthest", "random", "first", "birch"
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = "float16", "float32", "float64", *_INTEGERS
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_COLUMNS = (
    "A column is a name, a position from 1, a range such as 2-5, or 'last'. "
    "Separate several with spaces or commas."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"gpukmeans: error: {printable(message)}; see {self.prog} --help\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="gpukmeans", description=gpukmeans.__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {gpukmeans.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")

    _add_fit(command("fit", "cluster the rows of a table"))
    _add_predict(command("predict", "label the rows of a table with a saved model"))
    command("doctor", "show the devices and versions, and check each device")
    _add_warmup(command("warmup", "compile the kernels now, so that later runs start fast"))
    arguments = parser.parse_args(argv)
    if arguments.command == "fit" and arguments.k is None and arguments.init in INITS:
        parser.error("the following arguments are required: -k")
    choosing = arguments.command == "fit" and isinstance(arguments.k, range)
    if choosing and (arguments.init not in ("auto", "k-means++") or arguments.n_init != 1):
        parser.error("--init and --n-init need one value of -k")
    if hasattr(arguments, "balanced"):
        names = "min_size", "max_size", "balanced"
        arguments.sizes = {name: getattr(arguments, name) for name in names}
        has_limits = arguments.min_size is not None or arguments.max_size is not None
        if arguments.balanced and has_limits:
            parser.error("--balanced sets both limits, so it excludes --min-size and --max-size")
        if choosing and (has_limits or arguments.balanced):
            parser.error("--min-size, --max-size and --balanced need one value of -k")
    return arguments


def _add_fit(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-k",
        type=_cluster_counts,
        help=f"the number of clusters; a range such as 3-40 to choose from; "
        f"or auto for {AUTO_KS[0]}-{AUTO_KS[-1]}. It is needed unless --init gives a model",
    )
    purpose = "standard: give each column mean 0 and variance 1 (default: none)"
    add("--scale", choices=("none", "standard"), help=purpose)
    add("--metric", choices=("euclidean", "cosine"), help="default: euclidean")
    purpose = f"{', '.join(INITS)}; or MODEL.npz, to keep its cluster numbers (default: auto)"
    add("--init", type=_init, default="auto", metavar="START", help=purpose)
    add("--refine", type=_at_least(0), metavar="N", help="effort beyond plain Lloyd, which is 0")
    add("--n-init", type=_at_least(1), default=1, metavar="N", help="starts to try (default: 1)")
    add("--seed", type=_at_least(0), default=0, metavar="S", help="default: 0, so runs repeat")
    output = _add_shared(parser, "cluster exactly these (default: numeric ones that are not IDs)")
    output.add_argument("--save", metavar="MODEL.npz", help="write the model, for predict")
    output.add_argument("--plot", metavar="FILE.png", help="draw the clusters; also .svg, .pdf")


def _add_predict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.npz", help="a model from fit --save")
    _add_shared(parser, "use these for the model's columns, in its order (default: by name)")


def _add_shared(parser: argparse.ArgumentParser, columns_help: str) -> argparse._ArgumentGroup:
    """Add the options of both `fit` and `predict`, and return the group of output options."""
    parser.add_argument(
        "data",
        nargs="+",
        metavar="DATA",
        help="CSV, TSV, Excel, Parquet or .npy, gzipped or not; - is standard input; "
        "or several Parquet or .npy files, or their folder",
    )
    parser.add_argument(
        "--device", type=_device, default="auto", metavar="D", help="auto, cpu, cuda or cuda:N"
    )

    add = parser.add_argument_group("columns", _COLUMNS).add_argument
    for option, purpose in ("--columns", columns_help), ("--ignore", "do not cluster these"):
        add(option, nargs="+", action="extend", default=[], metavar="COLUMN", help=purpose)
    add("--label", metavar="COLUMN", help="known classes: not clustered, but compared")

    sizes = parser.add_argument_group("sizes", "N is one number, or one for each cluster.")
    add = sizes.add_argument
    add("--min-size", type=_sizes, metavar="N[,N...]", help="the least rows in a cluster")
    add("--max-size", type=_sizes, metavar="N[,N...]", help="the most rows in a cluster")
    add("--balanced", action="store_true", help="sizes that differ by one row at most")

    add = parser.add_argument_group("reading", "For a file that leaves doubt.").add_argument
    add("--header", type=_at_least(0), metavar="LINE", help="the line of the names; 0 for none")
    add("--sheet", metavar="NAME", help="one of a workbook's sheets")
    add("--delimiter", type=_delimiter, metavar="CHAR", help="one character, tab or space")
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark: . or ,")
    add("--encoding", type=_encoding, metavar="NAME", help="such as cp1251 or shift_jis")
    purpose = "one more text or number that means no value; may be repeated"
    add("--missing", action="append", default=[], metavar="TEXT", help=purpose)

    output = parser.add_argument_group("output")
    output.add_argument(
        "--out",
        metavar="LABELLED.csv",
        help="write each row with its cluster; also .tsv, .gz, .parquet, or - for standard "
        "output; .npy holds the clusters alone",
    )
    output.add_argument("--verbatim", action="store_true", help="do not mark formulas as text")
    output.add_argument("--json", action="store_true", help="print the summary as JSON")
    return output


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
        return int(text)

    return number


def _sizes(text: str) -> int | list[int]:
    sizes = [_at_least(0)(size.strip()) for size in text.split(",")]
    return sizes if len(sizes) > 1 else sizes[0]


def _cluster_counts(text: str) -> int | range:
    if text == "auto":
        return AUTO_KS
    ends = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if ends and 1 <= int(ends[1]) <= int(ends[2] or ends[1]):
        return range(int(ends[1]), int(ends[2]) + 1) if ends[2] else int(ends[1])
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 up, a range or auto")


def _init(text: str) -> str:
    if text in INITS or text.lower().endswith(".npz") or os.path.isfile(text):
        return text
    raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(INITS)}, nor a model's file")


def _add_warmup(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        nargs="+",
        choices=_DTYPES,
        default=["float32", "float64"],
        metavar="TYPE",
        help="the dtypes of your data, such as uint8 or float16 (default: float32 float64)",
    )
    parser.add_argument("--device", type=_device, default="cpu", help="cpu, cuda or cuda:N")


def _device(text: str) -> str:
    from gpukmeans.placement.diagnosis import check_device_name

    try:
        check_device_name(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _delimiter(text: str) -> str:
    delimiter = _DELIMITER_NAMES.get(text, text)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise argparse.ArgumentTypeError(f"{text!r} is not one character, tab or space")
    return delimiter


def _encoding(text: str) -> str:
    try:
        "".encode(text).decode(text)  # fails for codecs such as zip, which are not text encodings
        name = codecs.lookup(text).name
        return "utf-8-sig" if name == "utf-8" else name  # this one also skips a byte-order mark
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a text encoding") from None
