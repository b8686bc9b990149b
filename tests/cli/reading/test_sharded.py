"""Embeddings in Parquet, and tables in several files."""

from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import gpukmeans

X = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
CUTS = [7, 7, 20, 21, 25, 30, 35, 40, 45, 50]  # part-10 must follow part-9


def documents(rows=X):
    ids = np.arange(len(rows))
    return pyarrow.table(
        {
            "id": ids,
            "text": [f"=text {at}" for at in ids],
            "embedding": pyarrow.array(list(rows), pyarrow.list_(pyarrow.float32())),
            "tokens": [[1] * (at % 3) for at in ids],
            "n_tokens": ids % 7,
        }
    )


def write_shards(suffix, rows=X):
    Path("shards").mkdir()
    Path("shards/_SUCCESS").touch()
    for at, ids in enumerate(np.split(np.arange(len(rows)), CUTS)):
        if suffix == "npy":
            np.save(f"shards/part-{at}.npy", rows[ids])
        else:
            parquet.write_table(documents(rows).take(ids), f"shards/part-{at}.parquet")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    for reader in "npy", "parquet":
        monkeypatch.setattr(f"gpukmeans.cli.reading.{reader}.BATCH_BYTES", 400)


@pytest.mark.parametrize("suffix", ["npy", "parquet"])
def test_a_folder_gives_the_result_of_its_rows_in_order(shell, suffix):
    write_shards(suffix, rows := np.insert(X, 22, 0, axis=0))
    options = "--metric", "cosine", "--save", "m.npz", "--out", "out.parquet"
    report = shell.report("fit", "shards", "-k", 3, *options)
    expected = gpukmeans.fit(X, 3, metric="cosine", seed=0)
    assert (report["centers"], report["inertia"]) == (expected.centers.tolist(), expected.inertia)
    assert report["rows_left"][0]["first"] == f"row 2 of {Path('shards', f'part-4.{suffix}')}"
    written, labels = parquet.read_table("out.parquet"), expected.labels.tolist()
    assert written["cluster"].to_pylist() == [*labels[:22], None, *labels[22:]]
    if suffix == "npy":
        assert np.array_equal(np.column_stack(written.columns[:-1]), rows)
    else:
        assert written.drop("cluster").to_pylist() == documents(rows).to_pylist()
    files = [f"shards/part-{at}.{suffix}" for at in (2, 0)]
    shell.report("predict", "m.npz", *files, "--out", "out.csv")
    assert [int(row[-1]) for row in shell.cells("out.csv")[-20:]] == labels[7:20] + labels[:7]


def test_the_embedding_is_clustered_and_written_as_text(shell):
    parquet.write_table(documents(), "data.parquet")
    report = shell.report("fit", "data.parquet", "-k", 3, "--save", "m.npz", "--out", "out.csv")
    assert report["columns"] == ["embedding"]
    _, text, embedding, *_, cluster = shell.cells("out.csv")[-1]
    assert (text, np.float32(embedding[1:-1].split(",")).tolist()) == ("'=text 59", X[-1].tolist())
    assert gpukmeans.load("m.npz").predict(documents()["embedding"])[-1] == int(cluster)
    assert shell.report("fit", "data.parquet", "-k", 3, "--columns", "n_tokens")["k"] == 3
    parquet.write_table(documents(X[:, :3]), "other.parquet")
    assert "a list of 3" in shell.error("predict", "m.npz", "other.parquet", "--columns", 3)
    parquet.write_table(documents().append_column("title", documents()[2]), "data.parquet")
    assert "choose one with --columns" in shell.error("fit", "data.parquet", "-k", 3)


@pytest.mark.parametrize(
    ("cell", "fault"), [(None, "no list"), ([1.0], "1 values"), ([np.nan] * 4, "a missing")]
)
def test_a_bad_list_is_named(shell, cell, fault):
    write_shards("parquet", [*X[:58], cell, X[59]])
    message = shell.error("fit", "shards", "-k", 3)
    assert "row 9 of shards" in message and "part-10.parquet, column 'embedding'" in message
    assert fault in message


def test_shards_may_differ_in_order_and_width_of_types(shell):
    parquet.write_table(pyarrow.table({"x": [1, 2], "y": [5.0, 7.0]}), "a.parquet")
    parquet.write_table(pyarrow.table({"y": [6.0, 1.0], "x": [1.5, None]}), "b.parquet")
    report = shell.report("fit", "a.parquet", "b.parquet", "-k", 1)
    assert (report["centers"], report["rows"]) == ([[1.5, 6.0]], 4)


def test_files_that_do_not_belong_together_are_named(shell):
    write_shards("npy")
    np.save("narrow.npy", X[:, :2])
    parquet.write_table(documents(), "a.parquet")
    parquet.write_table(documents().drop("id"), "b.parquet")
    shell.write(Path("a.parquet").read_bytes()[:-9], "cut.parquet")
    for data, message in [
        (["shards", "narrow.npy"], "narrow.npy has 2 columns"),
        (["shards", "a.parquet"], "but a.parquet is not"),
        (["a.parquet", "b.parquet"], "b.parquet has the columns 'text'"),
        (["a.parquet", "cut.parquet"], "cut.parquet: Parquet"),
        (["a.parquet", "./a.parquet"], "given twice"),
        (["."], "in the folder shards"),
        (["shards", "--out", "shards/labels.npy"], "would become one of the files"),
    ]:
        assert message in shell.error("fit", *data, "-k", 3)
