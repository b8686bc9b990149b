"""`gpukmeans predict`."""

from argparse import Namespace

import gpukmeans
from gpukmeans.cli import job
from gpukmeans.cli.columns import Columns
from gpukmeans.cli.matching import match
from gpukmeans.cli.outputs import drafts
from gpukmeans.cli.rows import select_rows


def run(arguments: Namespace) -> int:
    model = gpukmeans.load(arguments.model)
    arguments.missing = [*model.missing, *arguments.missing]
    inputs = [arguments.model, arguments.data]
    with drafts({"--out": arguments.out}, inputs) as files:
        with job.opened(arguments) as table:
            columns = Columns(table, arguments)
            match(columns, model.columns, model.centers.shape[1])
            rows = select_rows(columns.cells, columns.used)
            labels, distances = model.predict(rows.values, True, device=arguments.device)
            report = job.conclude(arguments, files, columns, rows, model, labels)
        report["inertia"] = float((distances.astype(float) ** 2).sum())
        report["model"] = arguments.model
        job.show(arguments, report)
    return 0
