"""What `reroll doctor` adds to the wall time of a script, start-up and report included."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PRELUDE = "import time, jax, jax.numpy as jnp, numpy as np\nx = jnp.ones(8)\n"
# Each is a worst case for one kind of probe, and is sized to take over ten seconds.
SCRIPTS = {
    "tiny-calls": """
step = jax.jit(lambda v: v * 0.99)
for _ in range(1_500_000):
    x = step(x)
""",
    "fetches": """
for _ in range(70_000):
    start = time.perf_counter()
    x = x * 0.5 + 1
    np.asarray(x), float(x.sum()), time.perf_counter() - start
""",
    "unrolled": """
def simulate(v):
    for _ in range(20_000):
        v = v - 0.01 * jnp.sin(v)
    return v
jax.jit(simulate).lower(x)
""",
    "recompiles": """
for i in range(400):
    jax.lax.cond(i > 1, lambda v: v + i, lambda v: v, x)
""",
}


def wall_time(*arguments):
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(SCRIPTS), default=list(SCRIPTS))
    parser.add_argument("--rounds", type=int, default=2, help="runs each way, of which the quickest counts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        for name in options.only:
            script.write_text(PRELUDE + SCRIPTS[name])
            doctor = ("-m", "reroll", "doctor", script)
            rounds = [(wall_time(script), wall_time(*doctor)) for _ in range(options.rounds)]
            plain, watched = map(min, zip(*rounds))
            print(
                f"{name:<12} python {plain:5.1f} s   doctor {watched:5.1f} s   ratio {watched / plain:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
