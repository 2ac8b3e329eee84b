"""Commands of the manual that need more than this suite has."""

# How the command starts; the file or folder that runs it; and the words there that do so.
ELSEWHERE = [
    ("cargo test --workspace", ".ci/run", "step cargo test --workspace"),
    ("cargo install --locked", "packaging/check", "cargo install --locked"),
    ("sudo dpkg --install", "packaging/check", "dpkg_there --install"),
    ("pip install ./collectives/python", "tests/python/run", "./collectives/python"),
    (
        "tightknit run --gpus 2 --topology examples/pairs.txt -- python script.py",
        "tests/python/test_examples.py",
        "docs/collectives.md",
    ),
    ("tightknit serve --listen 0.0.0.0:7450 --peer-url", "tests/faults", "--etcd-password-file"),
    ("mvn -f plugins/yarn/pom.xml package", "tests/yarn/run", "-f plugins/yarn/pom.xml"),
    ("tightknit yarn follow", "plugins/yarn/src/test", '"yarn", "follow"'),
    ("yarn jar", "plugins/yarn/src/test", "examples/yarn/ranks.sh"),
    ("tightknit selftest", "tests/gpu_libraries.rs", '"selftest"'),
]
