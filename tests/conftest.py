import os

import pytest
from support.virtual_clock import install_virtual_clock

# Lazy, because BLAS reads its thread limit when numpy is first imported.
lazy from cmcformula import precompile
lazy from cmcformula.kernels import routine

BLAS_THREAD_VARIABLES = (
    "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS",
)  # fmt: skip


def pytest_configure():
    # xdist's workers occupy every core, and inherit this environment.
    os.environ.update(dict.fromkeys(BLAS_THREAD_VARIABLES, "1"))
    install_virtual_clock()


def pytest_sessionstart(session):
    """xdist's controller compiles before it starts the workers, which then only load the code."""
    if not session.config.option.collectonly:
        precompile()


@pytest.fixture
def compiled():
    """Make searches of any size use the compiled kernels."""
    precompile()


@pytest.fixture
def interpreted(monkeypatch):
    """Make searches of any size run interpreted, where an out-of-bounds index raises IndexError."""
    monkeypatch.setattr(routine, "ensure_loaded", lambda codes: False)


@pytest.fixture(params=["compiled", "interpreted"])
def either_engine(request):
    request.getfixturevalue(request.param)
