"""Prints the one version of the named packages, or says which files disagree with Cargo.toml."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

POM = "plugins/yarn/pom.xml"
CHART = "charts/tightknit/Chart.yaml"


def crate_versions(manifest: str) -> dict[str, str | None]:
    command = ["cargo", "metadata", "--no-deps", "--format-version=1", "--manifest-path", manifest]
    packages = json.loads(subprocess.check_output(command))["packages"]
    return {package["name"]: package["version"] for package in packages}


def chart_value(key: str) -> str | None:
    found = re.search(rf"""^{key}: *["']?([^"'\s]+)""", Path(CHART).read_text(), re.MULTILINE)
    return found[1] if found else None


def main() -> None:
    # The wheel takes its crate's version.
    versions = crate_versions("Cargo.toml") | crate_versions("collectives/python/Cargo.toml")
    if "jar" in sys.argv:
        versions[POM] = ElementTree.parse(POM).findtext("{*}version")
    if "chart" in sys.argv:
        for key in ("version", "appVersion"):
            versions[f"{key} in {CHART}"] = chart_value(key)
    version = versions["tightknit"]
    mismatches = [f"{name} is {other}" for name, other in versions.items() if other != version]
    if mismatches:
        sys.exit(f"tightknit is {version}, but {' and '.join(mismatches)}")
    print(version)


if __name__ == "__main__":
    main()
