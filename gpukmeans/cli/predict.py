"""`gpukmeans predict`."""

from argparse import Namespace

from gpukmeans.cli import job
from gpukmeans.cli.columns import Columns
from gpukmeans.cli.matching import match
from gpukmeans.cli.outputs import drafts
from gpukmeans.cli.rows import select_rows
from gpukmeans.cli.sources import files_of


def run(arguments: Namespace) -> int:
    model = job.load_model(arguments, arguments.model)
    data = files_of(arguments.data, arguments.out)
    with drafts({"--out": arguments.out}, [arguments.model, *data]) as files:
        with job.opened(arguments, data) as table:
            columns = Columns(table, arguments)
            match(columns, model.columns, model.centers.shape[1])
            rows = select_rows(columns, model.metric, model.scaling is not None)
            labels, distances = model.predict(
                rows.values, True, device=arguments.device, **arguments.sizes
            )
            outcome = job.conclude(arguments, files, columns, rows, model, labels)
        outcome.report["inertia"] = float((distances.astype(float) ** 2).sum())
        outcome.report["model"] = arguments.model
        job.show(arguments, outcome)
    return 0
