"""Compares each interface with its snapshot in released/, or with `--renew` writes the snapshots.

tests/compatibility/run builds what this reads, and runs it in a network of its own.
"""

import argparse
import http.client
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from chart import chart_facts
from command_line import command_facts
from facts import breaks
from openapi import openapi_facts
from rust_items import crate_facts

SNAPSHOTS = Path(__file__).parent / "released"
CHART = Path("charts/tightknit")
PUBLIC_CRATES = ["topology", "scheduler", "client", "collectives"]
ADDRESS = "127.0.0.1:7450"
DEADLINE_SECONDS = 60


def current_interfaces(binary: Path, target: Path) -> dict[str, set[str]]:
    """The facts of each interface, by the name of its snapshot."""

    def help_of(words: list[str]) -> str:
        return output_of([str(binary), *words, "-h"], environment={})

    values = yaml.safe_load((CHART / "values.yaml").read_text())
    values_schema = json.loads((CHART / "values.schema.json").read_text())
    interfaces = {
        "openapi": set(openapi_facts(served_openapi(binary))),
        "commands": set(command_facts(help_of, [])),
        "chart": set(chart_facts(values, values_schema)),
    }
    metadata = json.loads(output_of(["cargo", "metadata", "--no-deps", "--format-version=1"]))
    for crate in PUBLIC_CRATES:
        document = json.loads((target / f"doc/tightknit_{crate}.json").read_text())
        features = feature_facts(metadata, f"tightknit-{crate}")
        interfaces[f"crate-{crate}"] = {*crate_facts(document), *features}
    return interfaces


def feature_facts(metadata: dict[str, Any], package_name: str) -> Iterator[str]:
    (package,) = [each for each in metadata["packages"] if each["name"] == package_name]
    for feature in package["features"]:
        yield f"{package_name}: has the feature {feature}"
    for feature in package["features"].get("default", []):
        yield f"{package_name}: has by default the feature {feature}"


def output_of(command: list[str], environment: dict[str, str] | None = None) -> str:
    return subprocess.check_output(command, env=environment, text=True, timeout=DEADLINE_SECONDS)


def served_openapi(binary: Path) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        command = [str(binary), "serve", "--listen", ADDRESS, "--data-dir", folder]
        with subprocess.Popen(command, env={"RUST_LOG": "error"}) as service:
            try:
                return json.loads(get_once_listening("/openapi.json"))
            finally:
                service.kill()


def get_once_listening(path: str) -> bytes:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while time.monotonic() < deadline:
        connection = http.client.HTTPConnection(ADDRESS, timeout=DEADLINE_SECONDS)
        try:
            connection.request("GET", path)
            return connection.getresponse().read()
        except ConnectionRefusedError:
            time.sleep(0.05)
    raise TimeoutError("the service never listened")


def renew(interfaces: dict[str, set[str]]) -> None:
    for name, facts in interfaces.items():
        (SNAPSHOTS / f"{name}.txt").write_text("".join(f"{fact}\n" for fact in sorted(facts)))


def compare(interfaces: dict[str, set[str]]) -> bool:
    """Prints what is broken, and returns whether all is well."""
    is_compatible = True
    for name, facts in interfaces.items():
        released = set((SNAPSHOTS / f"{name}.txt").read_text().splitlines())
        if messages := breaks(released, facts):
            is_compatible = False
            print(f"FAILED: {name} breaks the released interface:", *messages, sep="\n  ")
        else:
            print(f"ok: {name} keeps {len(released)} facts and adds {len(facts - released)}")
    return is_compatible


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True, help="the tightknit command")
    parser.add_argument("--target", type=Path, required=True, help="Cargo's target folder")
    parser.add_argument("--renew", action="store_true", help="make this tree the released one")
    arguments = parser.parse_args()

    interfaces = current_interfaces(arguments.binary, arguments.target)
    if arguments.renew:
        renew(interfaces)
    elif not compare(interfaces):
        sys.exit(1)


if __name__ == "__main__":
    main()
