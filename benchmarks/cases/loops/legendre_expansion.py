"""Sum over normalised associated Legendre functions.

Triangular nest, two-step recurrence with Python coefficients of (ell, m).
"""

import jax
import jax.numpy as jnp
import numpy as np

SIZE = 30  # number of degrees; about SIZE**2 / 2 terms


def program(n: int):
    def fn(coeffs, x):
        sine = jnp.sqrt(1 - x**2)
        diagonal = jnp.ones_like(x)
        field = coeffs[0, 0] * diagonal
        for m in range(n):
            if m > 0:
                diagonal = -(((2 * m + 1) / (2 * m)) ** 0.5) * sine * diagonal
                field += coeffs[m, m] * diagonal
            older, old = jnp.zeros_like(x), diagonal
            for ell in range(m + 1, n):
                a = ((4 * ell**2 - 1) / (ell**2 - m**2)) ** 0.5
                b = (((ell - 1) ** 2 - m**2) / (4 * (ell - 1) ** 2 - 1)) ** 0.5
                older, old = old, a * (x * old - b * older)
                field += coeffs[ell, m] * old
        return field

    rng = np.random.default_rng(9)
    coeffs = np.tril(rng.normal(0, 0.3, (n, n))) / (1 + np.arange(n))[:, None]
    coeffs[0, 0] = 4.0
    return fn, (coeffs.astype(np.float32), rng.uniform(-0.9, 0.9, 64).astype(np.float32))


def by_hand(n: int):
    ell, m = np.indices((n, n))
    a = np.sqrt(np.where(ell > m, (4 * ell**2 - 1) / np.maximum(ell**2 - m**2, 1), 0))
    b = np.sqrt(np.where(ell > m, ((ell - 1) ** 2 - m**2) / (4 * (ell - 1) ** 2 - 1), 0))
    orders = np.arange(1, n)
    ratios = -np.sqrt((2 * orders + 1) / (2 * orders))

    def fn(coeffs, x):
        factors = ratios[:, None] * jnp.sqrt(1 - x**2)
        diagonal = jnp.cumprod(jnp.concatenate([jnp.ones_like(x)[None], factors]), axis=0)

        def degree(state, row):
            older, old = state
            a, b, on_diagonal, c = row
            new = a[:, None] * (x * old - b[:, None] * older)
            new = jnp.where(on_diagonal[:, None], diagonal, new)
            return (old, new), c @ new

        zero = jnp.zeros_like(diagonal)
        return jax.lax.scan(degree, (zero, zero), (a, b, ell == m, coeffs))[1].sum(axis=0)

    return fn, program(n)[1]
