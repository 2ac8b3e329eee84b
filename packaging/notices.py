"""Prints the licence texts of the crates in the binary. Most licences require that they ship."""

import json
import re
import subprocess
from collections import defaultdict
from pathlib import Path

NOTICE = re.compile("licen[cs]e|copying|copyright|notice", re.IGNORECASE)


def cargo(arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments.split(), "--locked"], text=True)


def linked_crates() -> set[str]:
    """The crates that end up in the binary, each as in `serde v1.0.0`."""
    tree = cargo("tree --edges normal,no-proc-macro --prefix none")
    return {" ".join(line.split()[:2]) for line in tree.splitlines()}


def licence_texts(package: dict[str, str]) -> list[str]:
    """The texts that a crate ships, or else a line that says where to find them."""
    texts = []
    for path in sorted(Path(package["manifest_path"]).parent.iterdir()):
        if path.is_file() and NOTICE.match(path.name):
            texts.append(path.read_text())
    return texts or [f"{package['license']}; see {package['repository']}\n"]


def main() -> None:
    linked = linked_crates()
    metadata = json.loads(cargo("metadata --format-version 1 --filter-platform host-tuple"))
    crates_by_text = defaultdict(list)
    for package in metadata["packages"]:
        is_ours = not package["source"]
        if is_ours or f"{package['name']} v{package['version']}" not in linked:
            continue
        for text in licence_texts(package):
            crates_by_text[text].append(f"{package['name']} {package['version']}")
    for text, crates in crates_by_text.items():
        print(f"==== {', '.join(crates)}\n\n{text}")


if __name__ == "__main__":
    main()
