"""How many textbook formulas `find_formula` recovers from 2,000 rows, with and without noise.

A formula counts if its RMS error is within 1% of the standard deviation on a range that is 30%
longer, and it has at most 6 more operations than the true one.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import sympy
import torch

import formula_cases
import kan_kernels as kk
import measure
from kan_kernels.numerics.symbolic.rounding import evaluate_formula

SETS = {"development": formula_cases.DEVELOPMENT, "held_out": formula_cases.HELD_OUT}


def run_case(text: str, ranges: list, noise: float, seed: int) -> dict:
    """The rows are float32. `noise` is Gaussian, relative to the standard deviation of y."""
    expected, random = sympy.sympify(text), np.random.default_rng(seed)
    low, high = np.array(ranges, dtype=float).T[..., None]
    x = random.uniform(low, high, (len(ranges), 2000))
    y = evaluate_formula(expected, x)
    y = y + noise * y.std() * random.normal(size=len(y))
    start, is_found = time.process_time(), True
    try:
        actual = kk.find_formula(x.T.astype(np.float32), y.astype(np.float32), seed=seed)
    except kk.FormulaNotFoundError as error:
        actual, is_found = error.formula, False
    seconds = time.process_time() - start
    # Only the upper end moves, so that positive quantities stay positive.
    wider = random.uniform(low, high + 0.3 * (high - low), x.shape)
    values, predictions = evaluate_formula(expected, wider), evaluate_formula(actual, wider)
    is_defined = np.isfinite(values)
    relative_error = (
        np.sqrt(np.mean((predictions - values)[is_defined] ** 2)) / values[is_defined].std()
    )
    extra_operations = int(sympy.count_ops(actual) - sympy.count_ops(expected))
    outcome = "recovered" if relative_error <= 0.01 and extra_operations <= 6 else "different"
    return {
        "outcome": outcome if is_found else "not found",
        "cpu_seconds": round(seconds, 1),
        "error": f"{relative_error:.1e}",
        "extra_operations": extra_operations,
        "formula": str(actual),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--names", nargs="+", default=[""], help="parts of the formulas' names")
    parser.add_argument("--noise", nargs="+", type=float, default=[0, 0.01])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    environment = measure.get_environment(torch.device("cpu"))
    for noise in arguments.noise:
        for set_name in arguments.sets:
            outcomes = []
            for name, case in SETS[set_name].items():
                if any(part in name for part in arguments.names):
                    result = run_case(*case, noise, arguments.seed)
                    print(f"{name:25}", *result.values(), sep="  ", flush=True)
                    outcomes.append(result["outcome"])
                    rows.append(
                        {"set": set_name, "name": name, "noise": noise} | result | environment
                    )
                    if arguments.output:
                        measure.save_rows(arguments.output, rows)
            print(f"{set_name}, noise {noise}: {outcomes.count('recovered')} of {len(outcomes)}")


if __name__ == "__main__":
    main()
