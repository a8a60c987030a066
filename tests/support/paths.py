"""Paths in the repository, and the loader of the JSON fixtures that R wrote."""

import json
from pathlib import Path

TESTS_DIRECTORY = Path(__file__).parent.parent
PROJECT_DIRECTORY = TESTS_DIRECTORY.parent
FIXTURES_DIRECTORY = TESTS_DIRECTORY / "fixtures"


def load_fixture(name):
    """Return the parsed contents of tests/fixtures/`name`.json."""
    return json.loads((FIXTURES_DIRECTORY / f"{name}.json").read_text("utf-8"))
