"""`gpukmeans predict`: label the rows of the user's files with a saved model."""

from argparse import Namespace

from gpukmeans.cli.commands import shared
from gpukmeans.cli.output.drafts import draft_files
from gpukmeans.cli.output.labelled_rows import write_labelled
from gpukmeans.cli.output.report import build_report, print_report
from gpukmeans.cli.reading.paths import list_files
from gpukmeans.cli.selection.columns import ColumnSelection
from gpukmeans.cli.selection.model_columns import match_columns
from gpukmeans.cli.selection.rows import select_rows


def run(arguments: Namespace) -> int:
    model = shared.load_model(arguments, arguments.model)
    data = list_files(arguments.data, arguments.out)
    with draft_files({"--out": arguments.out}, [arguments.model, *data]) as drafts:
        with shared.open_data(arguments, data) as reader:
            columns = ColumnSelection(reader, arguments)
            match_columns(columns, model.columns, model.centers.shape[1])
            rows = select_rows(columns, model.metric, model.scaling is not None)
            labels, distances = model.predict(
                rows.values, True, device=arguments.device, **arguments.sizes
            )
            write_labelled(arguments, drafts, columns, rows.expand_labels(labels))
            outcome = build_report(columns, rows, model, labels, is_brief=not arguments.json)
        outcome.report["inertia"] = float((distances.astype(float) ** 2).sum())
        outcome.report["model"] = arguments.model
        print_report(arguments, outcome)
    return 0
