"""Commands of the manual that need more than this suite has."""

# How the command starts; the file or folder that runs it; and the words there that do so.
ELSEWHERE = [
    ("cargo test --workspace", ".ci/run", "step cargo test --workspace"),
    ("cargo install --locked", "packaging/check", "cargo install --locked"),
    ("sudo dpkg --install", "packaging/check", "dpkg_there --install"),
    ("pip install ./collectives/python", ".ci/tools", "./collectives/python"),
    (
        "tightknit run --gpus 2 --topology examples/pairs.txt -- python script.py",
        "tests/python/test_examples.py",
        "docs/collectives.md",
    ),
    ("tightknit serve --listen 0.0.0.0:7450 --peer-url", "tests/faults", "--etcd-password-file"),
    ("mvn -f plugins/yarn/pom.xml package", "tests/yarn/run", "-f plugins/yarn/pom.xml"),
    ("tightknit yarn follow", "plugins/yarn/src/test", '"follow",'),
    ("yarn jar", "plugins/yarn/src/test", "examples/yarn/ranks.sh"),
    ("tightknit kube check", "tests/kubernetes", '"kube", "check"'),
    ("helm install tightknit", "tests/kubernetes", 'helm("install", "mode=audit")'),
    ("helm upgrade --install", "tests/kubernetes", '"upgrade --install"'),
    ("helm test tightknit", "tests/kubernetes", '"helm", "test", "tightknit"'),
    ("helm uninstall tightknit", "tests/kubernetes", '"helm", "uninstall", "tightknit"'),
    ("kubectl -n gpu exec daemonset/", "tests/kubernetes", "tightknit-audit -- tightknit audit"),
    ("kubectl -n gpu exec deployment/", "tests/kubernetes", "-controller -- tightknit nodes"),
    ("kubectl -n gpu get secret", "tests/kubernetes", 'secret("extender", "extender.yaml")'),
    ("kubectl -n gpu port-forward", "tests/kubernetes", "port-forward service/tightknit 8450:7450"),
    ("curl --cacert ca.crt", "tests/kubernetes", "https://127.0.0.1:8450/v1/nodes"),
    ("kubectl apply -f examples/gang.yaml", "tests/kubernetes", "examples/gang.yaml"),
    ("kubectl apply -f examples/claim.yaml", "tests/kubernetes", "examples/claim.yaml"),
    ("kubectl describe pods", "tests/kubernetes", "describe pod"),
    ("openapi-python-client generate", "tests/interface/run", "openapi-python-client generate"),
    ("tightknit selftest", "tests/gpu_libraries.rs", '"selftest"'),
]
