"""Solve a life-cycle model by backward induction, on a grid too big to hold.

    python examples/bellman_policy.py --points 24 --periods 50 --memory-limit 16MB

A household with some wealth and skill chooses how much to work, save and invest in skill. Each period takes
the best of points^3 choices in each of points^2 states, and interpolates next period's value.
"""

import argparse
import time

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates

import reroll

WEALTH, SKILL = (0.1, 4.0), (0.5, 1.5)
DISCOUNT, INTEREST = 0.95, 1.03


def interpolate(value, wealth, skill):
    positions = [
        (x - low) / (high - low) * (points - 1)
        for x, (low, high), points in zip((wealth, skill), (WEALTH, SKILL), value.shape)
    ]
    return map_coordinates(value, positions, order=1, mode="nearest")


def action_value(work, save, invest, wealth, skill, next_value):
    resources = wealth + work * skill
    consumption = (1 - save) * resources - 0.2 * invest
    utility = jnp.where(consumption > 0, jnp.log(consumption), -jnp.inf) - 0.5 * work**2
    return utility + DISCOUNT * interpolate(
        next_value, INTEREST * save * resources, 0.95 * skill + 0.1 * invest
    )


def on_grid(grids, next_value):
    """The value of every choice in every state: an array with one axis for each grid."""
    f = action_value
    for axis in reversed(range(len(grids))):
        f = jax.vmap(f, [0 if position == axis else None for position in range(len(grids) + 1)])
    return f(*grids, next_value)


def make_grids(points):
    unit = jnp.linspace(0, 1, points)
    return unit, 0.95 * unit, unit, jnp.linspace(*WEALTH, points), jnp.linspace(*SKILL, points)


def solve(grids, periods):
    """The first period's value, and for each period the best choice in each state, as a flat index."""
    *_, wealth, skill = grids
    value = jnp.log(wealth)[:, None] + jnp.zeros_like(skill)
    policies = []
    for _ in range(periods):
        values = on_grid(grids, value).reshape(-1, *value.shape)
        value = values.max(axis=0)
        policies.append(values.argmax(axis=0))
    return value, jnp.stack(policies[::-1])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--points", type=int, default=24, help="points on each of the five axes")
    parser.add_argument("--periods", type=int, default=50)
    parser.add_argument("--memory-limit", default="16MB")
    options = parser.parse_args(argv)

    grids = make_grids(options.points)
    solver = reroll.jit(solve, static_argnames="periods", memory_limit=options.memory_limit)
    print(reroll.explain(solver, grids, periods=options.periods), end="\n\n", flush=True)
    start = time.perf_counter()
    value, policies = jax.block_until_ready(solver(grids, periods=options.periods))
    print(f"Solved {options.periods} periods in {time.perf_counter() - start:.1f} s.")
    middle = options.points // 2
    best = jnp.unravel_index(policies[0, middle, middle], (options.points,) * 3)
    work, save, invest = (grid[index] for grid, index in zip(grids, best))
    print(f"The middle state is worth {value[middle, middle]:.2f}: {work=:.2f}, {save=:.2f}, {invest=:.2f}.")


if __name__ == "__main__":
    main()
