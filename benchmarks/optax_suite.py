"""Run Optax's own tests without and with `reroll.install()`, and compare them test by test.

    python benchmarks/optax_suite.py [pytest arguments]

The default is the whole suite. Name modules, such as `optax.schedules`, to run a part.
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from xml.etree import ElementTree


def outcomes(launcher, arguments):
    with tempfile.TemporaryDirectory() as folder:
        report = os.path.join(folder, "report.xml")
        options = ["-q", "--no-summary", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
        command = [sys.executable, *launcher, "-m", "pytest", *options, f"--junitxml={report}", "--pyargs"]
        subprocess.run([*command, *arguments], cwd=folder, env=os.environ | {"REROLL_CACHE_DIR": folder})
        cases = ElementTree.parse(report).iter("testcase")
        # Counted, because names repeat across modules.
        return Counter((f"{case.get('classname')}::{case.get('name')}", outcome_of(case)) for case in cases)


def outcome_of(case):
    return next((tag for tag in ("error", "failure", "skipped") if case.find(tag) is not None), "passed")


def main(arguments):
    plain, installed = outcomes([], arguments), outcomes(["-m", "reroll", "run"], arguments)
    for side, only in (("without", plain - installed), ("with", installed - plain)):
        for name, outcome in only:
            print(f"{name}: {outcome} only {side} reroll")
    totals = Counter(outcome for _, outcome in plain.elements())
    print(f"{plain.total()} tests {dict(totals)}, {(plain - installed).total()} different")
    return 0 if plain == installed and totals["passed"] else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["optax"]))
