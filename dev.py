#!/usr/bin/env python3
"""Run reroll's demo, tests or checks from a checkout. Needs only Python 3.11 or later.

The first run makes a virtual environment beside this file, and installs what the task needs into it.
"""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / f".venv-{sys.version_info.major}.{sys.version_info.minor}"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

# What each task installs, and the modules that it runs. The last of them gets the further arguments.
TASKS = {
    "demo": (".", ["reroll demo"]),
    "test": (".[test]", ["pytest --numprocesses auto --maxprocesses 8 --dist loadfile"]),
    "lint": (".[lint]", ["ruff check", "ruff format --check", "mypy"]),
    "docs": (".[docs]", ["mkdocs build --strict"]),
}


def run(*command: str) -> None:
    if status := subprocess.call([PYTHON, "-m", *command], cwd=ROOT):
        sys.exit(status)


def set_up(task: str, requirement: str) -> None:
    """Install `requirement`, unless that was done since the project's dependencies last changed."""
    stamp, project = ENVIRONMENT / f"ready-for-{task}", (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == project:
        return
    print(f"Installing {requirement} into {ENVIRONMENT.name}; this is needed only once.", flush=True)
    venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    run("pip", "install", "--quiet", "--editable", requirement)
    stamp.write_bytes(project)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the task")
    options = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036
        parser.error(f"reroll needs Python 3.11 or later, but this is {sys.version.split()[0]}.")
    requirement, (*first, last) = TASKS[options.task]
    set_up(options.task, requirement)
    for command in first:
        run(*command.split())
    run(*last.split(), *options.arguments)


if __name__ == "__main__":
    main()
