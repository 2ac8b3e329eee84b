"""Prints the one version of the named packages, or says which files disagree with Cargo.toml."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

POM = "plugins/yarn/pom.xml"
CHART = "charts/tightknit/Chart.yaml"


def crates(manifest: str) -> dict[str, str | None]:
    command = ["cargo", "metadata", "--no-deps", "--format-version=1", "--manifest-path", manifest]
    packages = json.loads(subprocess.check_output(command))["packages"]
    return {package["name"]: package["version"] for package in packages}


def chart(key: str) -> str | None:
    found = re.search(rf"""^{key}: *["']?([^"'\s]+)""", Path(CHART).read_text(), re.MULTILINE)
    return found[1] if found else None


def main() -> None:
    # The wheel takes its crate's version.
    versions = crates("Cargo.toml") | crates("collectives/python/Cargo.toml")
    if "jar" in sys.argv:
        versions[POM] = ElementTree.parse(POM).findtext("{*}version")
    if "chart" in sys.argv:
        versions |= {f"{key} in {CHART}": chart(key) for key in ("version", "appVersion")}
    version = versions["tightknit"]
    if others := [f"{name} is {own}" for name, own in versions.items() if own != version]:
        sys.exit(f"tightknit is {version}, but {' and '.join(others)}")
    print(version)


if __name__ == "__main__":
    main()
