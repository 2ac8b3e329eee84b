"""Runs the checks one after another, and writes the report. `run` starts this."""

import argparse
import os
import sys
import tempfile
import time
import traceback
import zipfile
from pathlib import Path
from typing import NamedTuple

from checks import CHECKS, Check
from runner import CheckFailed, Runner


class Result(NamedTuple):
    has_passed: bool
    summary: str
    transcript: str


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/gpu/run", description="Checks on a real GPU.")
    parser.add_argument("--bundle", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument(
        "--report", type=Path, help="the file to write [default: gpu-report.txt beside the bundle]"
    )
    parser.add_argument(
        "--only", nargs="+", choices=[check.name for check in CHECKS], help="the checks to run"
    )
    parser.add_argument(
        "--time-factor", type=float, default=1, help="multiplies each check's time limit"
    )
    return parser.parse_args()


def environment(bundle: Path, folder: Path) -> dict[str, str]:
    """Unpacks the wheel, which needs no pip, and puts it before any installed copy."""
    packages = folder / "packages"
    for wheel in bundle.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(packages)
    env = dict(os.environ)
    # The checks must not reach a service of the site's.
    env.pop("TIGHTKNIT_URL", None)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(packages), env.get("PYTHONPATH")]))
    env["PYTHONUNBUFFERED"] = "1"
    env.setdefault("NCCL_DEBUG", "WARN")
    return env


def run_check(check: Check, runner: Runner) -> Result:
    started = time.monotonic()
    has_passed = False
    details = ""
    try:
        finding = check.run(runner)
        has_passed = True
    except CheckFailed as failure:
        finding = str(failure)
    except Exception as error:  # noqa: BLE001
        # Output that a check did not foresee must not cost the other checks their turn.
        finding = repr(error)
        details = "\n\n" + traceback.format_exc()
    transcript = runner.close() + details
    verdict = "ok" if has_passed else "FAILED"
    summary = f"{verdict:<8}{check.name} ({time.monotonic() - started:.0f} s): {finding}"
    return Result(has_passed, summary, transcript)


def write_report(path: Path, bundle: Path, results: list[Result]) -> None:
    commit = (bundle / "commit").read_text().strip()
    lines = [f"Tightknit {commit}, checked on {time.strftime('%Y-%m-%d')}", ""]
    lines += [result.summary for result in results]
    for result in results:
        lines += ["", f"==== {result.summary}", result.transcript]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def main() -> int:
    arguments = parse_arguments()
    bundle = arguments.bundle
    report = arguments.report or bundle.parent / "gpu-report.txt"
    checks = [check for check in CHECKS if not arguments.only or check.name in arguments.only]
    results: list[Result] = []
    try:
        write_report(report, bundle, results)
    except OSError as error:
        sys.exit(f"FAILED: cannot write the report: {error}; name another file with --report")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        env = environment(bundle, folder)
        for check in checks:
            runner = Runner(bundle, folder, env, check.seconds * arguments.time_factor)
            results.append(run_check(check, runner))
            print(results[-1].summary, flush=True)
            # The report is written after each check, so that a machine that hangs leaves one too.
            write_report(report, bundle, results)

    passed = sum(result.has_passed for result in results)
    print(f"The report is {report}\n{passed} passed, {len(results) - passed} failed")
    return 0 if passed == len(results) else 1


if __name__ == "__main__":
    sys.exit(main())
