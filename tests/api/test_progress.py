import gc
import io
import signal
import sys
import threading

import numpy as np
import pytest

import gpukmeans
from gpukmeans.api import progress

X = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
PLAIN = {"init": X[:8], "tol": 0}


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_callback_sees_each_iteration_and_changes_nothing(backend):
    seen = []

    def watch(step):
        seen.append((step.iteration, (step.churn, step.moved), step.centers.copy()))
        step.centers[:] = 0

    result = gpukmeans.fit(X, 8, progress=watch, **PLAIN)
    numbers, records, centers = zip(*seen, strict=True)
    assert numbers == tuple(range(1, result.n_iter + 1))
    assert records == result.history
    np.testing.assert_array_equal(centers[-1], gpukmeans.fit(X, 8, **PLAIN).centers, strict=True)


def test_a_stopped_fit_resumes_from_its_saved_centres(tmp_path):
    def save_and_stop(step):
        gpukmeans.Clustering.from_centers(step.centers).save(tmp_path / "checkpoint")
        return step.iteration == 3

    stopped = gpukmeans.fit(X, 8, progress=save_and_stop, **PLAIN)
    assert (stopped.n_iter, stopped.converged) == (3, False)
    np.testing.assert_array_equal(stopped.labels, stopped.predict(X))
    resumed = gpukmeans.fit(X, 8, init=gpukmeans.load(tmp_path / "checkpoint").centers, tol=0)
    np.testing.assert_array_equal(resumed.centers, gpukmeans.fit(X, 8, **PLAIN).centers)


def test_stopping_skips_local_search():
    calls = []
    stopped = gpukmeans.fit(X, 8, refine=50, seed=0, progress=lambda step: not calls.append(step))
    assert len(calls) == 1
    assert stopped.inertia == gpukmeans.fit(X, 8, refine=0, max_iter=1, seed=0).inertia


@pytest.mark.parametrize(
    ("setting", "stream", "delay", "shows"),
    [
        ("auto", Terminal, 0, True),
        ("auto", Terminal, 1e6, False),
        ("auto", io.StringIO, 0, False),
        (True, io.StringIO, 1e6, True),
        (False, Terminal, 0, False),
    ],
)
@pytest.mark.parametrize(
    ("fit", "data"), [("fit", X), ("fit_minibatch", X), ("fit_batch", X[None])]
)
def test_when_the_bar_shows(monkeypatch, capsys, fit, data, setting, stream, delay, shows):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "SECONDS_OF_SILENCE", delay)
    getattr(gpukmeans, fit)(data, 8, progress=setting, **PLAIN)
    written = sys.stderr.getvalue()
    assert "k-means" in written if shows else not written
    assert not capsys.readouterr().out


@pytest.mark.parametrize("setting", ["yes", None, 1.5])
def test_other_settings_are_refused(setting):
    with pytest.raises(ValueError, match="progress must be"):
        gpukmeans.fit(X, 2, progress=setting)


@pytest.mark.parametrize(("fit", "data"), [("fit", X), ("fit_batch", np.stack([X] * 4))])
def test_ctrl_c_ends_a_long_fit(fit, data):
    expected = gpukmeans.fit(X, 8, seed=0, refine=0)
    # Python drops an interrupt that arrives in a finalizer, as of an earlier test's garbage.
    getattr(gpukmeans, fit)(data, 8, n_init=2, refine=0, threads=2)
    gc.collect()
    # A test run in the background starts with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            getattr(gpukmeans, fit)(data, 8, n_init=5000, refine=0, threads=2)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    np.testing.assert_array_equal(gpukmeans.fit(X, 8, seed=0, refine=0).labels, expected.labels)


def test_only_true_stops_a_fit():
    def iterations(answer):
        return gpukmeans.fit(X, 8, progress=lambda _: answer, **PLAIN).n_iter

    assert iterations(17) == iterations(None) > iterations(np.True_) == 1
    assert len(gpukmeans.fit_batch([X, X], 2, progress=lambda _: 17)) == 2
