"""The `reroll doctor` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from reroll.calls.program import parse_program, run_program
from reroll.doctor.examination import Examination
from reroll.doctor.report import Report


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="reroll doctor",
        description="Run a program unmodified, then report where its time went and what to change, by line.",
        epilog="Options go before the program. The exit status is the program's.",
    )
    parser.add_argument("--json", metavar="FILE", type=_output, help="also write the findings as JSON")
    parser.add_argument("--html", metavar="FILE", type=_output, help="also write a page with a timeline")
    options, program = parse_program(parser, argv)
    examination = Examination(program.target, {})
    process = os.getpid()
    try:
        with examination:
            run_program(program)
    finally:
        if os.getpid() == process:  # and not a child that the program forked
            _publish(examination.report, options.json, options.html)
    return 0


def _output(text: str) -> Path:
    """Refuse now what could not be written after a long run."""
    path = Path(text).absolute()  # the program may change folder
    if path.suffix in (".py", ".ipynb"):
        raise argparse.ArgumentTypeError(
            f"{text} would be overwritten. Name the report first, then the program"
        )
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}. Name a file in a folder that exists")
    return path


def _publish(report: Report, json_file: Path | None, html_file: Path | None) -> None:
    for file, render in ((json_file, report.to_json), (html_file, report.to_html)):
        if file is not None:
            try:
                file.write_text(render(), encoding="utf-8")
            except OSError as error:
                print(f"reroll doctor: cannot write {file}: {error.strerror}", file=sys.__stderr__)
    # The program may have redirected `sys.stdout`, and the terminal may not have the source's characters.
    with open(1, "w", errors="backslashreplace", closefd=False) as stdout:
        if not sys.stdout.closed:
            sys.stdout.flush()
        print(f"\n{report}", file=stdout)
