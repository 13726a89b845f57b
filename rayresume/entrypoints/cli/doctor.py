"""`rayresume doctor`."""

import json
from typing import Annotated

import typer


def doctor(as_json: Annotated[bool, typer.Option("--json", help="For programs.")] = False) -> None:
    """Check this machine's kernels, graphs and batch invariance. Needs no Ray and no download."""
    from rayresume.worker.doctor import examine

    reports = examine()
    ok = all(check.ok for report in reports for check in report.checks)
    if as_json:
        devices = []
        for report in reports:
            checks = [check._asdict() for check in report.checks]
            devices.append(report._asdict() | {"checks": checks})
        print(json.dumps({"ok": ok, "devices": devices}, indent=2))
    else:
        for report in reports:
            print(report.name if report.device == "cpu" else f"{report.name} ({report.device})")
            for check in report.checks:
                print(f"  {'ok' if check.ok else 'FAILED':6}  {check.name}: {check.detail}")
    raise typer.Exit(0 if ok else 1)
