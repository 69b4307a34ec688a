"""Tiling beside `jax.jit` and a hand-tiled version, and reroll's estimate beside the measured peak.

    python benchmarks/memory.py                  # every case, under a 128 MB limit
    python benchmarks/memory.py kernel_sum       # one of them
    python benchmarks/memory.py bellman_40gb     # a 40 GB grid, with reroll.jit alone

Each contender runs in a fresh process. "Measured" is how far its resident memory rose, after compiling,
while the program ran. Linux only.
"""

import argparse
import multiprocessing
import re
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

import reroll
from reroll.errors import RewriteWarning


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def by_rows(fn, batch_size):
    return lambda rows, *rest: jax.lax.map(lambda row: fn(row, *rest), rows, batch_size=batch_size)


def bellman(points):
    def best(work, grid, value):
        work, save, invest, wealth, skill = jnp.ix_(work, grid, grid, 0.1 + 2 * grid, 0.5 + grid)
        consumption = 1 + work * skill + wealth * (1 - save) - 0.5 * invest
        future = 0.9 * value * (0.5 + 0.3 * save + 0.2 * invest)
        return (jnp.log(consumption) - 0.3 * work**2 + future).max((0, 1, 2))

    def solve(grid, value):
        for _ in range(3):
            value = best(grid, grid, value)
        return value

    def by_hand(grid, value):
        def period(_, value):
            return jax.lax.map(lambda work: best(work[None], grid, value), grid).max(0)

        return jax.lax.fori_loop(0, 3, period, value)

    return solve, by_hand, (np.linspace(0, 1, points, dtype=np.float32), normal(points, points))


def kernel_sum():
    def total(queries, sources):
        squared = (queries**2).sum(-1)[..., None] + (sources**2).sum(-1) - 2 * queries @ sources.T
        return jnp.exp(-squared) @ sources

    return total, by_rows(total, 200), (normal(17_000, 8), normal(17_001, 8))


def attention():
    def attend(queries, keys):
        return jax.nn.softmax(queries @ keys.T / 4) @ keys

    return attend, by_rows(attend, 200), (normal(17_000, 16), normal(17_001, 16))


def pair_forces():
    def potential(points, positions):
        return jax.lax.rsqrt(((points[..., None, :] - positions) ** 2).sum(-1) + 0.05).sum(-1)

    def forces(potentials):
        return jax.grad(lambda positions: potentials(positions, positions).sum())

    return forces(potential), forces(by_rows(jax.checkpoint(potential), 100)), (normal(9000, 3),)


CASES = {
    "bellman": lambda: bellman(49),
    "kernel_sum": kernel_sum,
    "attention": attention,
    "pair_forces": pair_forces,
}
BY_NAME_ONLY = {"bellman_40gb": lambda: bellman(100)}


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def contend(case, contender, limit):
    warnings.simplefilter("error", RewriteWarning)  # never fall back to a program that does not fit
    fn, by_hand, args = (CASES | BY_NAME_ONLY)[case]()
    jitted = {
        "jax.jit": jax.jit(fn),
        "by hand": jax.jit(by_hand),
        "reroll.jit": reroll.jit(fn, memory_limit=limit, cache=False),
    }[contender]
    explanation = reroll.explain(jitted, *args)
    estimate = explanation.memory_after if contender == "reroll.jit" else explanation.memory_before
    compiled = jitted.lower(*args).compile()
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak that compiling reached
    before, runs = resident("VmRSS"), []
    for _ in range(3 if case in CASES else 1):
        start = time.perf_counter()
        result = np.asarray(compiled(*args))
        runs.append(time.perf_counter() - start)
    sizes = estimate.peak, compiled.memory_analysis().temp_size_in_bytes, resident("VmHWM") - before
    return result, min(runs), *(round(size / 1e6) for size in sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES | BY_NAME_ONLY))
    parser.add_argument("--memory-limit", default="128MB")
    options = parser.parse_args()
    if unknown := set(options.cases).difference(CASES, BY_NAME_ONLY):
        parser.error(f"no case is named {min(unknown)!r}; see --help")
    rows = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for case in options.cases:
            reference = None
            for contender in ("by hand", "reroll.jit", "jax.jit") if case in CASES else ("reroll.jit",):
                result, run, *sizes = pool.submit(contend, case, contender, options.memory_limit).result()
                reference = reference or (result, run)
                np.testing.assert_allclose(result, reference[0], 1e-3, 1e-4 * abs(result).max())
                rows.append((case, contender, run, run / reference[1] if case in CASES else None, *sizes))
    titles = "case", "contender", "run s", "run / by hand", "estimate MB", "XLA's figure MB", "measured MB"
    print(tabulate(rows, titles, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
