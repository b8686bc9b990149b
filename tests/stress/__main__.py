"""Check random jobs against the promises, on each target in turn, for as long as asked."""

import argparse
import faulthandler
import sys
import time
import traceback
from collections import Counter

import pytest

from tests.stress.promises import SOMETIMES
from tests.stress.runner import EVERY_DTYPE, Tally, run
from tests.stress.targets import TARGETS

MOST_FAILURES = 10  # on one target, which is then given up
SLOW_SECONDS = 20

parser = argparse.ArgumentParser("python -m tests.stress", description=__doc__)
parser.add_argument("--minutes", type=float, default=10)
parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
parser.add_argument("--first", type=int, default=0, help="the number of the first case")
parser.add_argument("--cases", type=int, default=sys.maxsize, help="the most for each target")
parser.add_argument("--dtypes", nargs="+", default=EVERY_DTYPE, help="each one takes compiling")
parser.add_argument("--size", type=float, default=1, help="scales the work of the largest job")
parser.add_argument("--checks", nargs="+", choices=SOMETIMES, help="in place of random ones")
arguments = parser.parse_args()

faulthandler.enable()
tally, done, failed = Tally(), Counter(), Counter()
spent = dict.fromkeys(arguments.targets, 0.0)
while sum(spent.values()) < 60 * arguments.minutes and (
    waiting := [
        name for name in spent if done[name] < arguments.cases and failed[name] < MOST_FAILURES
    ]
):
    name, start = min(waiting, key=spent.get), time.monotonic()
    number = arguments.first + done[name]
    try:
        run(name, number, tally, arguments.dtypes, arguments.size, arguments.checks)
    except (Exception, pytest.fail.Exception):
        failed[name] += 1
        print(traceback.format_exc(), flush=True)
    if (seconds := time.monotonic() - start) > SLOW_SECONDS:
        print(f"case {number} on {name} took {seconds:.0f} s, with any compiling", flush=True)
    done[name] += 1
    spent[name] += seconds

for title, counts in (vars(tally) | {"cases": done, "failed": failed}).items():
    print(title, *(f"{count:8,}  {name}" for name, count in sorted(counts.items())), sep="\n")
sys.exit(bool(failed))
