"""The doctor's report, in each of its forms."""

import dataclasses
import json
import textwrap

from tabulate import tabulate

from reroll.doctor.finding import Finding
from reroll.doctor.profile import HEADERS, Profile
from reroll.durations import format_seconds


class Report(Profile):
    """Where a program's time went, and what to do about it. Print it, or leave it as a cell's value.

    Attributes:
        findings: The faults found, worst first.
        seconds: How long the program ran.
        phases: Those seconds, split into `trace`, `lower`, `compile` and the `rest`.
        ending: The name of the exception that ended the program, if one did.
    """

    def to_json(self) -> str:
        """What `reroll doctor --json` writes."""
        data = {
            "version": 1,
            "findings": list(map(dataclasses.asdict, self.findings)),
            "program": self.title,
            "ending": self.ending,
            "seconds": {"total": self.seconds, **self.phases},
            "functions": list(map(dataclasses.asdict, self.functions)),
        }
        return json.dumps(data, indent=2) + "\n"

    def to_html(self) -> str:
        """What `reroll doctor --html` writes: one self-contained page."""
        return self._page(standalone=True)

    def _repr_html_(self) -> str:
        return self._page(standalone=False)

    def _page(self, standalone: bool) -> str:
        from reroll.doctor.page import render_html  # here, since start-up counts as the doctor's overhead

        return render_html(self, standalone)

    def __repr__(self) -> str:
        phases = ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in self.phases.items())
        ending = f", and ended with {self.ending}" if self.ending else ""
        parts = [f"reroll doctor: {self.title} ran for {format_seconds(self.seconds)}{ending}\n{phases}"]
        if self.functions:
            alignment = ("left", "left", "right", "right", "right", "right")
            parts.append(tabulate(self.rows(), HEADERS, colalign=alignment, disable_numparse=True))
        parts += [_describe(rank, item) for rank, item in enumerate(self.findings, 1)] or ["No findings."]
        return "\n\n".join(parts)


def _describe(rank: int, item: Finding) -> str:
    cost = f" ({format_seconds(item.seconds)})" if item.seconds else ""
    paragraphs = (item.cause, f"Remedy: {item.remedy}")
    body = [
        f"{item.line} | {item.source}",
        *(textwrap.fill(text, 96, break_on_hyphens=False) for text in paragraphs),
    ]
    return f"{rank}. {item.file}:{item.line}: {item.kind}{cost}\n" + textwrap.indent("\n".join(body), "   ")
