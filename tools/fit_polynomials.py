"""Prints the float32 coefficients in shohin/codegen/mathematics/exponential.py.

Each is a weighted minimax fit by Lawson's iteration. The coefficients are rounded to float32 one
at a time, lowest first, and the rest are fitted again to make up for the rounding.
"""

import math

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float64]


def fit(name: str, x: Samples, wanted: Samples, weight: Samples, terms: int) -> None:
    """Minimise the largest of weight * |polynomial(x) - wanted|."""
    columns = np.vander(x, terms, increasing=True) * weight[:, None]
    residual = wanted * weight
    coefficients = []
    for term in range(terms):
        free, emphasis = columns[:, term:], np.ones_like(x)
        for _ in range(500):
            root = np.sqrt(emphasis)
            solution = np.linalg.lstsq(free * root[:, None], residual * root, rcond=None)[0]
            emphasis *= np.abs(free @ solution - residual)
            emphasis /= emphasis.sum()
        coefficients.append(np.float32(solution[0]))
        residual = residual - columns[:, term] * float(coefficients[-1])
    listed = ", ".join(map(str, coefficients))
    print(f"{name} = ({listed})  # Relative error {np.abs(residual).max():.1e}.")


def main() -> None:
    r = np.linspace(-1, 1, 2000) * math.log(2) / 2 * 1.001
    fit("_EXP", r, np.expm1(r) / r, np.abs(r) / np.exp(r), 5)
    fit("_EXPM1", r, (np.expm1(r) - r) / r**2, r**2 / np.abs(np.expm1(r)), 5)

    x = np.linspace(1e-3, 4, 2000)
    erf, erfc = (np.array([function(each) for each in x]) for function in (math.erf, math.erfc))
    complement = erfc * (1 + erf)
    wanted = erf / np.sqrt(complement) / x
    fit("_ERF", x * x, wanted, complement / wanted, 9)


if __name__ == "__main__":
    main()
