"""Measure the caches, as ratios within one run.

    python benchmarks/caches.py eager           new closures, beside jax.lax and beside tracing them
    python benchmarks/caches.py cold            a first call with and without an empty disk cache
    python benchmarks/caches.py start CASE...   start-up of a cold and a second process, beside JAX's cache

With no arguments it does all three, on the tomography program and the loop cases.
"""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import reroll

CASES = Path(__file__).parent / "cases"
X = np.linspace(0.0, 1.0, 256, dtype=np.float32)


def count_compiles():
    """A function that gives the number of compiles so far. JAX reports a load from disk as one too."""
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: events.append(event))
    compile_event, hit_event = (
        "/jax/core/compile/backend_compile_duration",
        "/jax/compilation_cache/cache_hits",
    )
    return lambda: events.count(compile_event) - events.count(hit_event)


def forms(x, flag, weights, rate):
    """For each form, its call, and its closures with the arguments that they take."""

    def damp(y):
        return jax.nn.relu(y * weights) * rate

    def boost(y):
        return y / weights + rate

    def unfinished(y):
        return y.sum() < 1000 * rate

    def step(carry, item):
        return damp(carry) + item, carry.sum()

    def sweep(i, y):
        return damp(y) + i

    return {
        "cond": (lambda ns: ns.cond(flag, damp, boost, x), [(damp, x), (boost, x)]),
        "switch": (lambda ns: ns.switch(1, [damp, boost], x), [(damp, x), (boost, x)]),
        "scan": (lambda ns: ns.scan(step, x, x), [(step, x, X[0])]),
        "while_loop": (lambda ns: ns.while_loop(unfinished, boost, x), [(unfinished, x), (boost, x)]),
        "fori_loop": (lambda ns: ns.fori_loop(0, 8, sweep, x), [(sweep, 0, x)]),
        "jit": (lambda ns: (jax if ns is jax.lax else ns).jit(damp)(x), [(damp, x)]),
    }


def timed(call, *args):
    start = time.perf_counter()
    jax.block_until_ready(call(*args))
    return time.perf_counter() - start


def trace_all(closures):
    for closure, *args in closures:
        jax.make_jaxpr(closure)(*args)


def eager():
    os.environ["REROLL_CACHE"] = "0"
    compiles, x, flag = count_compiles(), jnp.asarray(X), jnp.asarray(True)
    print(f"{'form':12}{'compiles':>10}{'call ms':>10}{'/ tracing':>11}{'speed-up':>10}")
    for name in forms(x, flag, x, 1.0):

        def fresh(i, name=name):
            return forms(x, flag, jax.device_put(np.full_like(X, 1 - i / 1e4)), 0.5 + i / 1e4)[name]

        for i in range(3):
            fresh(i)[0](reroll)
        before = compiles()
        pairs = [(timed(fresh(i)[0], reroll), timed(trace_all, fresh(i)[1])) for i in range(3, 103)]
        compiled = compiles() - before
        ours, tracing = map(statistics.median, zip(*pairs))
        theirs = statistics.median(timed(fresh(i)[0], jax.lax) for i in range(5))
        print(f"{name:12}{compiled:10}{ours * 1e3:10.2f}{ours / tracing:11.2f}{theirs / ours:10.1f}")


def cold():
    def first_call(size, cache):
        def program(x):
            return jnp.sort(jnp.cumsum(jnp.tanh(jnp.outer(x, x)) @ x)) / jnp.var(x)

        return timed(reroll.jit(program, cache=cache), X[:size])

    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(REROLL_CACHE="1", REROLL_CACHE_DIR=folder)
        # No size is used twice, or the second call would find JAX's helpers traced already.
        pairs = [(first_call(size, True), first_call(size + 2, False)) for size in range(101, 221, 4)]
    without = statistics.median(without for _, without in pairs)
    ratio = statistics.median(filling / without for filling, without in pairs)
    print(f"a first call of {without:.2f} s takes {ratio:.2f}x as long when it fills the disk cache")


def contend(contender, path):
    """Print how long this process takes to make the case ready to run, and how often it compiles."""
    case = runpy.run_path(path)
    fn, args = case["program"](case["SIZE"])
    jax.block_until_ready(jax.jit(lambda x: x + 1)(1.0))  # start the backend off the clock
    jitted = jax.jit(fn) if contender == "jax" else reroll.jit(fn, cache=contender == "exact" or contender)
    compiles = count_compiles()
    print(json.dumps([timed(lambda: jitted.lower(*args).compile()), compiles()]))


def two_starts(contender, path):
    with tempfile.TemporaryDirectory() as folder:
        settings = {"REROLL_CACHE": "1", "REROLL_CACHE_DIR": folder}
        if contender == "jax":
            settings = {
                "JAX_COMPILATION_CACHE_DIR": folder,
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            }
        command = [sys.executable, __file__, "contend", contender, str(path)]
        return [json.loads(subprocess.check_output(command, env=os.environ | settings)) for _ in range(2)]


def start(paths):
    titles = ["cold s", "warm s", "source s", "jax warm s", "/ cold", "/ jax warm", "compiles"]
    print(f"{'case':30}" + "".join(f"{title:>11}" for title in titles))
    for path in map(Path, paths):
        (first, _), (warm, warm_compiles) = two_starts("exact", path)
        _, (source, source_compiles) = two_starts("source", path)
        # jax.jit would take many minutes to fill its cache with this one.
        theirs = np.nan if path.stem == "tomography" else two_starts("jax", path)[1][0]
        cells = "".join(
            f"{cell:11.2f}" for cell in (first, warm, source, theirs, source / first, source / theirs)
        )
        print(f"{path.stem:30}{cells}{warm_compiles + source_compiles:11}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["eager", "cold", "start", "contend"])
    parser.add_argument("cases", nargs="*")
    options = parser.parse_args()
    if options.part == "contend":
        contend(*options.cases)
    if options.part in (None, "eager"):
        eager()
    if options.part in (None, "cold"):
        cold()
    if options.part in (None, "start"):
        start(options.cases or [CASES / "core" / "tomography.py", *sorted(CASES.glob("loops/*.py"))])


if __name__ == "__main__":
    main()
