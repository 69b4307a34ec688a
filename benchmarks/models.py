"""Deep models: the size and first call of a packed training step, and wide weights that must not be copied.

python benchmarks/models.py packed
python benchmarks/models.py wide
"""

import resource
import subprocess
import sys
import time

import jax
from cases.libraries import flax_linen_transformer_train as transformer

import reroll


def timed(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def packed_step(layers):
    train_step, (params, opt_state, *batch) = transformer.program(layers)

    def step(state, *batch):
        loss, *state = train_step(*state, *batch)
        return loss, tuple(state)

    return reroll.jit(step, optimize="compile", cache=False), (reroll.pack((params, opt_state)), *batch)


def packed():
    for layers in (24, 120):
        step, args = packed_step(layers)
        print(f"{layers} layers lower to {len(step.lower(*args).as_text().splitlines())} lines", flush=True)
    step, args = packed_step(48)
    ours = timed(lambda: step(*args))
    unrolled, args = transformer.program(48)
    tracing = timed(lambda: jax.make_jaxpr(unrolled)(*args) and None)
    scanned, args = transformer.by_hand(48)
    by_hand = timed(lambda: jax.jit(scanned)(*args))
    print(f"48 layers: first call {ours:.1f} s, tracing {tracing:.1f} s, nn.scan {by_hand:.1f} s")
    print(f"first call / (tracing + nn.scan) = {ours / (tracing + by_hand):.2f}")


def wide(contender=None):
    if contender is None:  # a process each, for their peaks
        for name in ("jax", "reroll"):
            subprocess.run([sys.executable, __file__, "wide", name], check=True)
        return
    transformer.WIDTH = 384
    fn, args = transformer.program(8)
    step = reroll.jit(fn, cache=False) if contender == "reroll" else jax.jit(fn)
    first, *steady = (timed(lambda: step(*args)) for _ in range(9))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"{contender:7} first call {first:.1f} s, steady {min(steady) * 1e3:.0f} ms, peak {peak:.0f} MB")


if __name__ == "__main__":
    {"packed": packed, "wide": wide}[sys.argv[1]](*sys.argv[2:])
