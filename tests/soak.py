"""Compare `cmc` with the independent brute force on many hard problems.

Prints each difference, then the rows left unproven, and exits 1 if there was any difference.
`soak.py SEED 1` replays one seed and shows its call; add `--save FILE` for its data.
"""

import argparse
import os
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

lazy from oracle import mixed, other_models
lazy from oracle.checks import CheckResult, check_seed
lazy from oracle.problems import describe_seed, draw_problem

# Lazy, so that `--interpreted` sets NUMBA_DISABLE_JIT before the import.
lazy import cmcformula

MODELS = ("cox", "clogit", "ordinal", "multinomial", "mixed")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--interpreted", action="store_true", help="run the kernels as Python")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument("--only", default="", help="run seeds whose kind or family contains this")
    parser.add_argument("--model", help="the model class (default: GLMs)", choices=MODELS)
    parser.add_argument("--tolerated", action="store_true", help="print tolerated differences too")
    parser.add_argument("--save", metavar="FILE", help="write the first seed's data as CSV")
    return parser.parse_args()


def precompile_kernels(interpreted):
    if not interpreted:
        getattr(cmcformula, "precompile", lambda: None)()


def run_seed(seed):
    start_time = time.process_time()
    try:
        result = check_seed(seed)
    except Exception:
        result = CheckResult([f"crash: {traceback.format_exc()}"])
    return result, time.process_time() - start_time


def soak_other_model(family, seeds):
    failure_count = 0
    for seed in seeds:
        is_mixed = family == "mixed"
        case = mixed.draw_problem(seed) if is_mixed else other_models.draw_problem(family, seed)
        try:
            differences = (mixed if is_mixed else other_models).find_differences(case)
        except Exception:
            differences = [traceback.format_exc()]
        if differences:
            failure_count += 1
            options = f"{case.family}, {case.link}" if is_mixed else case.options
            print(seed, case.formula, options, *differences, sep="\n  ", flush=True)
    print(f"{failure_count} of {len(seeds)} problems differ from brute force")
    return failure_count


def report_results(seeds, results, show_tolerated):
    """Print each result when it is available, and return the number of problems that differ."""
    row_counts, unproven_counts, tolerated, failure_count, seconds = (
        Counter(),
        Counter(),
        Counter(),
        0,
        0.0,
    )
    for seed, (result, elapsed) in zip(seeds, results, strict=True):
        messages = [f"tolerated, {text}" for text in result.tolerated if show_tolerated]
        for text in dict.fromkeys(result.differences + messages):
            print(seed, *describe_seed(seed), text, flush=True)
        for group in describe_seed(seed):
            row_counts[group] += result.row_count
            unproven_counts[group] += result.unproven_count
        tolerated.update({text.partition(":")[0] for text in result.tolerated})
        failure_count, seconds = failure_count + bool(result.differences), seconds + elapsed
    for group, count in (+unproven_counts).most_common():
        print(f"unproven: {count} of {row_counts[group]} rows, {group}")
    for reason, count in tolerated.most_common():
        print(f"tolerated: {count} problems, {reason}")
    print(f"{failure_count} of {len(seeds)} problems differ from brute force ({seconds:.0f} CPU s)")
    return failure_count


def main():
    options = parse_arguments()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    if options.interpreted:
        os.environ["NUMBA_DISABLE_JIT"] = "1"
    seeds = range(options.first_seed, options.first_seed + options.count)
    if options.model:
        precompile_kernels(options.interpreted)
        return soak_other_model(options.model, seeds)
    seeds = [seed for seed in seeds if options.only in " ".join(describe_seed(seed))]
    if not seeds:
        sys.exit(f"no seed in that range has {options.only!r} in its kind or family")
    first = draw_problem(seeds[0])
    if len(seeds) == 1:
        print(
            first.build_formula(),
            first.family,
            first.constraints,
            "weights=w" * ("w" in first.frame),
        )
    if options.save:
        first.frame.to_csv(options.save, index=False)
    precompile_kernels(options.interpreted)
    if options.jobs == 1:
        return report_results(seeds, map(run_seed, seeds), options.tolerated)
    with ProcessPoolExecutor(
        options.jobs, None, precompile_kernels, (options.interpreted,)
    ) as pool:
        return report_results(seeds, pool.map(run_seed, seeds, chunksize=8), options.tolerated)


if __name__ == "__main__":
    sys.exit(main() > 0)
