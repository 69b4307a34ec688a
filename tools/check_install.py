"""Install reroll as a user would, outside the checkout, and run its commands. Needs uv and git.

    python tools/check_install.py                             # a wheel and a git URL, on 3.11 to 3.13
    python tools/check_install.py --python 3.13 --source git

The wheel is built from the working tree, and the git URL gives the last commit.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ["wheel", "git"]

PROGRAM = """\
import jax
import jax.numpy as jnp

def relax(x):
    for _ in range(300):
        x = jnp.sin(x)
    return x

print("rolled:", "while" in jax.jit(relax).lower(1.0).as_text())
for gain in range(12):
    jax.jit(lambda x: x * gain)(1.0)
"""

# Each command, its exit status, and something that it must print.
CHECKS = [
    ("demo --steps 12", 0, "agree"),
    ("run program.py", 0, "rolled: True"),
    ("doctor --html report.html program.py", 0, "program.py:11"),
    ("lint program.py", 1, "program.py:11"),
]


def requirement_of(source, folder):
    if source == "git":
        return f"git+{ROOT.as_uri()}"
    subprocess.run(["uv", "build", "--quiet", "--wheel", "--out-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def failures_of(python, source, folder):
    environment = folder / "venv"
    subprocess.run(["uv", "venv", "--quiet", "--python", python, environment], check=True)
    install = ["uv", "pip", "install", "--quiet", "--python", environment]
    subprocess.run([*install, requirement_of(source, folder)], check=True)
    (folder / "program.py").write_text(PROGRAM)
    variables = os.environ | {"REROLL_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": ""}
    for arguments, status, expected in CHECKS:
        command = [environment / "bin" / "reroll", *arguments.split()]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        if done.returncode != status or expected not in done.stdout + done.stderr:
            yield f"`reroll {arguments}` ended with {done.returncode}:\n{done.stdout}{done.stderr}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", nargs="+", default=["3.11", "3.12", "3.13"], help="versions or paths")
    parser.add_argument("--source", nargs="+", default=SOURCES, choices=SOURCES)
    options = parser.parse_args()
    status = 0
    for python, source in itertools.product(options.python, options.source):
        with tempfile.TemporaryDirectory() as folder:
            failures = list(failures_of(python, source, Path(folder)))
        print(f"Python {python}, {source}:", "\n".join(failures) or "ok", flush=True)
        status |= bool(failures)
    return status


if __name__ == "__main__":
    sys.exit(main())
