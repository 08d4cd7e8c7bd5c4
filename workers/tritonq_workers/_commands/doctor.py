"""`tritonq doctor`."""

from __future__ import annotations

import json
from dataclasses import asdict
from itertools import groupby
from typing import Annotated

import typer

from tritonq._settings import Settings
from tritonq_workers._admin.terminal import printable
from tritonq_workers._doctor import presence
from tritonq_workers._doctor.checkup import checkup

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


def doctor(
    probe: Annotated[
        bool, typer.Option("--probe", help="Check only that this host's workers are consuming.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check the settings, Redis, the workers and Triton, and say how to fix what is wrong.

    The exit code is 1 if there is a problem. Warnings leave it 0.
    """
    if probe:
        if as_json:
            raise typer.BadParameter("the probe answers with its exit code: leave out --json")
        print(presence.probe(Settings.load()))
        return
    findings = []
    for subject, group in groupby(checkup(), key=lambda each: each[0]):
        if not as_json:
            typer.secho(subject, bold=True)
        for _, finding in group:
            findings.append({"subject": subject, **asdict(finding)})
            if not as_json:
                level = typer.style(f"{finding.level:<7}", fg=_COLOURS[finding.level])
                typer.echo(f"  {level}  {printable(finding.message)}")
                if finding.fix:
                    typer.echo(f"           fix: {printable(finding.fix)}")
    if as_json:
        print(json.dumps(findings, indent=2))
    raise typer.Exit(int(any(finding["level"] == "problem" for finding in findings)))
