"""A journal as text: a digest that fits the end of a terminal, and the full report.

After a run that was killed: python -m bench.hardware.digest gpu-report.jsonl
"""

import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bench import timing
from bench.hardware.journal import Entries, Key, parse

MAX_CHARACTERS = 10_000
OUTPUT = "output"  # the step whose cases are whole runs of pytest

_FAILURE_CHARACTERS = 3500  # of the digest; more if the figures leave room
_MESSAGE_CHARACTERS = 260
_NOT_FIGURES = {"began", "ended", "error", "detail", "skipped", "printed"}
_LEGENDS = {
    "lloyd": "Lloyd from one start; the peer is flashlib. speedup is per iteration",
    "default": "The default fit; the peer is e-means. inertia_ratio is ours over its",
}


def _text(name: str, value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.{6 if 'inertia' in name else 3 if value < 100 else 5}g}"


def _figures(entry: dict[str, Any]) -> dict[str, str]:
    return {name: _text(name, value) for name, value in entry.items() if name not in _NOT_FIGURES}


def _listed(entry: dict[str, Any]) -> str:
    return " ".join(f"{name}={text}" for name, text in _figures(entry).items())


def _message(entry: dict[str, Any]) -> str:
    return " ".join(entry["error"].split())[:_MESSAGE_CHARACTERS]


def news(key: Key, entry: dict[str, Any]) -> str | None:
    """One line on a failure or on new figures."""
    if "error" in entry:
        return f"FAILED {key[0]}: {key[1]}: {_message(entry)}"
    text = _listed(entry) or "\n".join(entry.get("printed", ()))
    return f"{key[0]}: {key[1]}: {text}" if text and key[0] != "compile" else None


def state(entry: dict[str, Any]) -> str:
    if "error" in entry:
        return "failed"
    if "skipped" in entry:
        return "skipped"
    return "passed" if "ended" in entry else "cut short" if "began" in entry else "not reached"


def _of(entries: Entries, step: str) -> dict[str, dict[str, Any]]:
    return {case: entry for (own, case), entry in entries.items() if own == step}


def _counts(entries: Entries) -> list[str]:
    lines = []
    for step in dict.fromkeys(step for step, _ in entries if step not in ("machine", OUTPUT)):
        cases = _of(entries, step).values()
        counts = ", ".join(f"{n} {name}" for name, n in Counter(map(state, cases)).items())
        times = [entry[name] for entry in cases for name in ("began", "ended") if name in entry]
        lines.append(f"{step}: {counts}" + (f"; {max(times) - min(times):.0f} s" if times else ""))
    reasons = Counter(entry["skipped"] for entry in entries.values() if "skipped" in entry)
    skips = "; ".join(f"{n} {reason[:60]}" for reason, n in reasons.most_common(8))
    return [*lines, f"Skipped: {skips}"] if skips else lines


def _table(entries: Entries, step: str) -> list[str]:
    cases = _of(entries, step)
    rows = {case: figures for case in sorted(cases) if (figures := _figures(cases[case]))}
    if not rows:
        return []
    names = list(dict.fromkeys(n for row in sorted(rows.values(), key=len)[::-1] for n in row))
    lines = ["", _LEGENDS[step]]
    for dtype in sorted({case.split()[-1] for case in rows}):
        own = (entry for case, entry in cases.items() if case.endswith(dtype))
        if ratios := [entry["speedup"] for entry in own if "speedup" in entry]:
            mean = f"{timing.geometric_mean(ratios):.2f}x as the geometric mean of {len(ratios)}"
            lines.append(f"{dtype}: {mean}, {min(ratios):.2f}x at worst")
    lines.append("|".join(["case", *names]))
    return lines + ["|".join([c, *(row.get(n, "-") for n in names)]) for c, row in rows.items()]


def _results(entries: Entries, steps: Iterable[str]) -> list[str]:
    lines = []
    for step in steps:
        for case, entry in _of(entries, step).items():
            if text := _listed(entry):
                lines.append(text if step == "machine" else f"{step}: {case}: {text}")
            printed = (line for line in entry.get("printed", ()) if "---" not in line)
            lines += [line.strip("#| ").replace(" | ", "|") for line in printed]
    return lines


def _failures(entries: Entries) -> list[str]:
    """Each message once, with its first case. Then the other cases, as far as room allows."""
    alike: dict[str, list[str]] = {}
    for (step, case), entry in entries.items():
        if state(entry) in ("failed", "cut short"):
            message = _message(entry) if "error" in entry else "still running when time ran out"
            alike.setdefault(message, []).append(f"{step}: {case[:120]}")
    lines = [
        f"* {cases[0]}" + (f" and {len(cases) - 1} more" if cases[1:] else "") + f"\n  {message}"
        for message, cases in alike.items()
    ]
    lines += [f"also {case}" for cases in alike.values() for case in cases[1:]]
    return ["", "Failures", *lines] if lines else []


def _within(lines: list[str], room: int) -> str:
    text, ending = "".join(f"{line}\n" for line in lines), "(more in the report)\n"
    if len(text) <= room:
        return text
    return text[: text.rfind("\n", 0, room - len(ending)) + 1] + ending if room > 40 else ""


def digest(entries: Entries, most: int = MAX_CHARACTERS) -> str:
    figures = [*_results(entries, ["machine", "fit"]), "", *_counts(entries)]
    figures += [*_table(entries, "lloyd"), *_table(entries, "default"), ""]
    figures += _results(entries, ["extras"])
    failures, room = _failures(entries), most - 1
    head = _within(figures, room - len(_within(failures, _FAILURE_CHARACTERS)))
    tail = _within(failures, room - len(head))
    return head + _within(_results(entries, ["variants"]), room - len(head + tail)) + tail


def report(entries: Entries) -> str:
    parts = [f"# gpukmeans on a GPU\n\n```\n{digest(entries, 1 << 30)}```\n"]
    for (step, case), entry in entries.items():
        if entry.get("detail"):
            parts.append(f"## {step}: {case}\n\n```\n{entry['detail']}\n```\n")
    return "\n".join(parts)


if __name__ == "__main__":
    print(digest(parse(Path(sys.argv[1]).read_text("utf-8"))), end="")
