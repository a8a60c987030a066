"""Runners for the peer packages. R packages are located through R_LIBS, and require jsonlite."""

import json
import os
import shutil
import subprocess
import tempfile
import warnings
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
lazy import abess

from benchmarks.measurement import time_call
from cmcformula import CmcWarning, glm

_R_PACKAGES = ("base", "jsonlite", "lmSubsets", "BranchGLM", "leaps", "lme4", "mice")
# The time in seconds added to the timeout for R to start and read its data.
_STARTUP_SECONDS = 1.0
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class PeerRun:
    """A peer's run time and result. `answer` is None if it timed out after `seconds`.

    `seconds` is NaN if the peer exited with an error.
    """

    seconds: float
    answer: np.ndarray | None

    @property
    def formatted_seconds(self) -> float | str:
        if self.answer is not None:
            return self.seconds
        return "refuses" if np.isnan(self.seconds) else f"over {self.seconds:g}"


@cache
def get_peer_versions() -> dict[str, str]:
    """Return the version of each installed peer."""
    installed = {name: version(name) for name in ("abess", "statsmodels") if find_spec(name)}
    if shutil.which("Rscript"):
        script = (
            "for (p in commandArgs(TRUE)) if (nzchar(system.file(package = p)))"
            " cat(p, format(packageVersion(p)), '\\n')"
        )
        output = subprocess.check_output(["Rscript", "-e", script, *_R_PACKAGES], text=True)
        r_versions = dict(line.split() for line in output.splitlines())
        if r_versions.pop("jsonlite", None):
            installed |= {"R": r_versions.pop("base"), **r_versions}
    return installed


def run_in_r(peer: str, data: pd.DataFrame, family: str, timeout: float = 300) -> PeerRun | None:
    """Run `peer` on ``y ~ .`` with one thread, or return None if it is not installed."""
    if ("R" if peer in ("step", "glm", "coxph") else peer) not in get_peer_versions():
        return None
    with tempfile.TemporaryDirectory() as directory:
        data.to_numpy(dtype=float).T.tofile(file := Path(directory, "data"))
        return _run_rscript(peer, family, file, str(len(data)), timeout)


def run_formula_in_r(
    peer: str, formula: str, data: pd.DataFrame, family: str, timeout: float
) -> PeerRun | None:
    """Run `peer` as `run_in_r` does, for any `formula` and for data with string columns."""
    if ("R" if peer == "step" else peer) not in get_peer_versions():
        return None
    with tempfile.TemporaryDirectory() as directory:
        data.to_csv(file := Path(directory, "data.csv"), index=False)
        return _run_rscript(peer, family, file, formula, timeout)


def _run_rscript(peer: str, family: str, file: Path, argument: str, timeout: float) -> PeerRun:
    command = ["Rscript", str(Path(__file__).with_suffix(".R")), peer, family, str(file), argument]
    try:
        limit, env = timeout + _STARTUP_SECONDS, os.environ | _ONE_THREAD
        process = subprocess.run(command, capture_output=True, timeout=limit, env=env)
    except subprocess.TimeoutExpired:
        return PeerRun(timeout, None)
    if process.returncode:
        return PeerRun(np.nan, None)
    result = json.loads(process.stdout.splitlines()[-1])
    return PeerRun(result["seconds"][0], np.array(result["answer"], dtype=float))


def run_abess(data: pd.DataFrame, family: str, max_size: int) -> PeerRun | None:
    """Time abess for sizes 1 to `max_size`, and refit each size's model for its deviance."""
    if "abess" not in get_peer_versions():
        return None
    estimator = {
        "gaussian": abess.LinearRegression,
        "binomial": abess.LogisticRegression,
        "poisson": abess.PoissonRegression,
    }[family]
    x, y = data.drop(columns="y").to_numpy(dtype=float), data["y"].to_numpy(dtype=float)
    sizes = range(1, max_size + 1)
    seconds, _ = time_call(lambda: estimator(support_size=sizes).fit(x, y), min_seconds=0)
    # abess returns only the selected size of a path, so each size is fitted separately.
    supports = [np.flatnonzero(estimator(support_size=[k]).fit(x, y).coef_) for k in sizes]
    with warnings.catch_warnings(action="ignore", category=CmcWarning):
        fits = [glm("y ~ .", data.iloc[:, [*support, -1]], family) for support in supports]
    return PeerRun(seconds, np.array([fit.deviance for fit in fits]))
