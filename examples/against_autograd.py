"""Is JAX slower than Autograd? Two derivatives of Python loops, with Autograd, jax.jit and reroll.

Autograd runs the loop on every call and compiles nothing. JAX pays once, on the first call, and is then
far quicker. So the honest answer is a number of calls, which the last column gives.
"""

import argparse

import autograd
import autograd.numpy as anp
import jax
import jax.numpy as jnp
import numpy as np

import reroll


def sum_of_cubes(x):
    total = 0
    for element in x:
        total += (3.5 * element) ** 3
    return total


def compare_sum_of_cubes(size, budget):
    functions = {
        "autograd": autograd.grad(sum_of_cubes),
        "jax.jit": jax.jit(jax.grad(sum_of_cubes)),
        # Without the disk cache, or a second run of this script would time a file being read.
        "reroll": reroll.jit(reroll.grad(sum_of_cubes), cache=False),
    }
    return reroll.bench(functions, np.random.default_rng(0).uniform(size=size), budget=budget)


def compare_fill_by_index(size, budget):
    def fill(x):
        out = jnp.zeros(size)
        for i in range(size):
            out = out.at[i].set((x * i) ** 3)
        return out

    def collect(x):  # Autograd cannot assign to an array
        return anp.array([(x * i) ** 3 for i in range(size)])

    # One input and many outputs, so all three use forward mode.
    functions = {
        "autograd": autograd.deriv(collect),
        "jax.jit": jax.jit(jax.jacfwd(fill)),
        "reroll": reroll.jit(jax.jacfwd(reroll.roll(fill)), cache=False),
    }
    return reroll.bench(functions, 0.01, budget=budget)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=200, help="iterations of each loop")
    parser.add_argument("--budget", type=float, default=0.5, help="seconds of steady calls for each function")
    options = parser.parse_args()

    jax.config.update("jax_enable_x64", True)  # Autograd works in double precision
    jax.jit(jnp.sin)(1.0)  # starting XLA is not to be charged to whichever function comes first
    for name, compare in (("sum of cubes", compare_sum_of_cubes), ("fill by index", compare_fill_by_index)):
        comparison = compare(options.size, options.budget)
        print(f"{name}, {options.size} iterations\n{comparison}\n")
        if not comparison.agree:
            raise SystemExit("The results disagree.")


if __name__ == "__main__":
    main()
