"""Brute-force reference solvers for the search, and generators of hard test problems.

| Models | Problems and enumerators | Comparison with `cmc` |
|---|---|---|
| GLMs | `problems`, `subsets`, `losses`, `fitter`; `free` for larger ones | `checks` |
| Cox, clogit, ordinal, multinomial | `other_models`, `choices`, `categories` | `other_models` |
| Mixed | `mixed` | `mixed` |
| Under constraints | `constrained` | the tests |
| Robust errors | `wald` | the tests |
| Columns of a matrix | `enumeration` | the tests |

These share no code with the package, which only the comparisons import. The one exception is
`refits.refit_subsets`: it enumerates the models itself, but fits them with the package's
single-model fitter.
"""
