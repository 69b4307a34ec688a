"""The benchmark command tells agreement from disagreement, and survives a contender that hangs."""

import subprocess
import sys
from pathlib import Path

import pytest

COMPARE = Path(__file__).parents[1] / "benchmarks" / "compare.py"
CASE = """\
import signal

SIZE = 2

def program(n):
    return (lambda x: x + n), (1.0,)

def by_hand(n):
    return (lambda x: {rewrite}), (1.0,)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks run only on Linux")


def compare(folder, rewrite, *options):
    case = folder / "case.py"
    case.write_text(CASE.format(rewrite=rewrite))
    return subprocess.run([sys.executable, COMPARE, case, *options], capture_output=True, text=True)


def test_a_different_result_fails(tmp_path):
    done = compare(tmp_path, "x - n", "--skip-jax")
    assert done.returncode == 1
    assert "results differ" in done.stdout


def test_a_contender_that_never_answers_is_stopped(tmp_path):
    done = compare(tmp_path, "signal.pause()", "--timeout", "5")
    assert done.returncode == 0, done.stderr
    assert "over 5 s" in done.stdout
    assert "case: agrees" in done.stderr
