import subprocess
import sys

LAZY_MODULES = ["matplotlib", "sklearn", "numba", "llvmlite", "statsmodels", "jinja2", "joblib"]


def test_import_loads_no_slow_or_optional_library():
    script = f"import sys, cmcformula; print([m for m in {LAZY_MODULES} if m in sys.modules])"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == "[]", result.stderr
