"""Prints the licence texts of the crates in the binary, which most of them ask to travel with it."""

import json
import re
import subprocess
from collections import defaultdict
from pathlib import Path

NOTICE = re.compile("licen[cs]e|copying|copyright|notice", re.IGNORECASE)


def cargo(arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments.split(), "--locked"], text=True)


def main() -> None:
    tree = cargo("tree --edges normal,no-proc-macro --prefix none").splitlines()
    linked = {tuple(line.split()[:2]) for line in tree}
    metadata = json.loads(cargo("metadata --format-version 1 --filter-platform host-tuple"))
    users = defaultdict(list)
    for package in metadata["packages"]:
        if package["source"] and (package["name"], f"v{package['version']}") in linked:
            files = sorted(Path(package["manifest_path"]).parent.iterdir())
            texts = [f.read_text() for f in files if f.is_file() and NOTICE.match(f.name)]
            for text in texts or [f"{package['license']}; see {package['repository']}\n"]:
                users[text].append(f"{package['name']} {package['version']}")
    for text, names in users.items():
        print(f"==== {', '.join(names)}\n\n{text}")


if __name__ == "__main__":
    main()
