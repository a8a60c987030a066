"""Benchmark cmcformula against the installed peer packages, and print Markdown tables."""

import argparse
import os
import platform
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks import (
    analysis_calls,
    imputation,
    large_data,
    mixed_models,
    peer_comparisons,
    public_data,
    standalone,
    survival_and_categorical,
    validation,
)
from benchmarks.peers import get_peer_versions
from cmcformula import precompile

DEFAULT_GROUPS = {
    "least-squares": peer_comparisons.run_least_squares,
    "glms": peer_comparisons.run_glms,
    "public": public_data.run_public_problems,
    "other-models": survival_and_categorical.run_other_models,
    "million-row-cox": survival_and_categorical.run_million_row_cox,
    "tall": large_data.run_tall_problems,
    "workflow": large_data.run_workflow_benchmark,
    "analysis": analysis_calls.run_analysis_calls,
    "hard": standalone.run_hard_problems,
    "families": standalone.run_families,
    "mixed": mixed_models.run_mixed_models,
    "imputation": imputation.run_imputation,
    "small": standalone.run_small_problems,
    "threads": standalone.run_threads_benchmark,
    "bootstrap": standalone.run_bootstrap,
    "validation": validation.run_validation,
    "wide": peer_comparisons.run_wide_problems,
    "long": standalone.run_long_problems,
    "million-row-glm": peer_comparisons.run_million_row_glm,
}
OPTIONAL_GROUPS = {
    "public-peers": public_data.run_public_problems_with_peers,
    "first-call": standalone.run_first_call,
    "other-peers": peer_comparisons.run_other_peers,
}
GROUPS = DEFAULT_GROUPS | OPTIONAL_GROUPS


def main() -> int:
    descriptions = [
        f"  {name:17}{group.__doc__}{' Not run by default.' * (name in OPTIONAL_GROUPS)}"
        for name, group in GROUPS.items()
    ]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=f"{__doc__}\nThe exit status is 1 if any answers differ.",
        epilog="\n".join(["groups:", *descriptions]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("groups", nargs="*", metavar="group", help="names listed below, or 'all'")
    parser.add_argument("--seed", type=int, default=0, help="random seed of the generated problems")
    arguments = parser.parse_args()
    names = (
        list(GROUPS) if arguments.groups == ["all"] else arguments.groups or list(DEFAULT_GROUPS)
    )
    if unknown := set(names) - set(GROUPS):
        parser.error(f"unknown group {', '.join(unknown)}; the groups are {', '.join(GROUPS)}")

    peers = ", ".join(f"{name} {version}" for name, version in get_peer_versions().items())
    print(
        f"Seed {arguments.seed}; {platform.machine()}, {os.cpu_count()} cores; Python "
        f"{platform.python_version()}; {peers}. Times are wall-clock, for the whole call; "
        "cmcformula calls under a second are repeated, and the median is reported.\n",
        flush=True,
    )
    has_mismatch = False
    for name in names:
        # A separate process isolates each group's memory measurements.
        with ProcessPoolExecutor(1, initializer=precompile) as pool:
            table = pool.submit(GROUPS[name], arguments.seed).result()
        print(table, flush=True)
        has_mismatch |= table.has_mismatch
    return int(has_mismatch)


if __name__ == "__main__":
    sys.exit(main())
