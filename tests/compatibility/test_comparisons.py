"""Shows that each comparison passes an addition, and fails a removal or a change by its name.

A case edits the text of a small interface. It expects one message, or none if that is None.
"""

import json
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import check
import pytest
import yaml
from chart import chart_facts
from command_line import command_facts
from facts import breaks
from openapi import openapi_facts
from rust_items import crate_facts


def assert_verdict(
    facts_of: Callable[[str], Iterator[str]], text: str, old: str, new: str, expected: str | None
) -> None:
    assert old in text
    released = set(facts_of(text))
    current = set(facts_of(text.replace(old, new)))
    if expected is None:
        assert breaks(released, current) == []
    else:
        assert any(expected in message for message in breaks(released, current))


CRATE = """
mod inner { pub struct Node { pub name: String, id: u32, } }
pub use inner::Node;
pub struct Pair { pub left: u8, }
#[derive(Clone, Copy)] pub enum Side { Left, }
#[non_exhaustive] pub enum State { Open, Closed, }
pub trait Rank { fn rank(&self) -> usize; }
impl Node { pub fn gpus(&self, least: usize) -> Vec<Node> { todo!() } }
pub fn place<T: Clone>(_: T) {}
pub const URL: &str = "A";
#[doc(hidden)] pub fn secret() {}
"""


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("inner", "moved", None),
        ("least", "minimum", None),
        ("id: u32,", "id: u32, pub size: u8,", None),
        ("Closed,", "Closed, Draining,", None),
        ("pub fn secret", "fn secret", None),
        ("-> usize;", "-> usize; fn size(&self) {}", None),
        ("place<T: Clone>(_: T)", "place<T>(_: T) where T: Clone", None),
        ("pub fn gpus", "fn gpus", "removed or changed: lib::Node::gpus"),
        ("pub use", "#[doc(hidden)] pub use", "removed or changed: lib::Node: is struct"),
        ("least: usize", "least: u32", "lib::Node::gpus: is fn(self: &Self, usize) -> Vec<Node>"),
        ("name: String", "name: u8", "lib::Node.name: is String"),
        ("id: u32", "id: *const u8", "impl Send for Node"),
        ("Clone, Copy", "Clone", "impl Copy for Side"),
        ("Closed,", "", "lib::State::Closed"),
        ("Left,", "Left, Right,", "newly demanded: lib::Side: requires an arm for Right"),
        ("left: u8,", "left: u8, pub right: u8,", "lib::Pair: requires the field right"),
        ("left: u8,", "left: u8, right: u8,", "lib::Pair: can be built"),
        ("-> usize;", "-> usize; fn size(&self);", "requires an implementation of size"),
        ("T: Clone", "T: Copy", "lib::place"),
        ('"A"', '"B"', 'lib::URL: equals "A"'),
    ],
)
def test_a_crate(old: str, new: str, expected: str | None, tmp_path: Path) -> None:
    def facts_of(source: str) -> Iterator[str]:
        (tmp_path / "lib.rs").write_text(source)
        rustdoc = Path(__file__).with_name("unstable-rustdoc")
        options = ["--edition=2024", "-Zunstable-options", "--output-format=json"]
        subprocess.run([str(rustdoc), *options, "lib.rs"], cwd=tmp_path, check=True, timeout=120)
        return crate_facts(json.loads((tmp_path / "doc/lib.json").read_text()))

    assert_verdict(facts_of, CRATE, old, new, expected)


OPENAPI = """
paths:
  /v1/jobs:
    post:
      operationId: post_jobs
      parameters: [{in: query, name: dry_run, required: false, schema: {type: boolean}}]
      requestBody: {content: {json: {schema: {$ref: "#/Request"}}}}
      responses: {"201": {content: {json: {schema: {$ref: "#/Job"}}}}}
components:
  schemas:
    Request: {properties: {gpus: {maximum: 8}, limits: {$ref: "#/Limits"}}, required: [gpus]}
    Limits: {properties: {time: {default: 60}}, required: []}
    Job: {properties: {id: {type: string}, state: {enum: [queued, running]}}, required: [id]}
"""


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("paths:", "paths:\n  /v1/new: {get: {operationId: new, responses: {}}}", None),
        ("running", "running, failed", None),
        ("{gpus:", "{cpus: {}, gpus:", None),
        ("required: [id]", "required: [id, state]", None),
        ("required: [gpus]", "required: []", None),
        ("/v1/jobs", "/v1/work", "removed or changed: POST /v1/jobs"),
        ("dry_run", "trial", "POST /v1/jobs query parameter dry_run"),
        ("required: false", "required: true", "requires the query parameter dry_run"),
        ('"201"', '"200"', "may reply 201"),
        ("state:", "phase:", "Job.state: exists"),
        ("queued", "pending", 'Job.state: may be "queued"'),
        ("type: string", "type: [string, 'null']", "Job.id: has the type string"),
        ("required: [id]", "required: []", "Job: always has the field id"),
        ("required: []", "required: [time]", "newly demanded: Limits: requires the field time"),
        ("maximum: 8", "maximum: 4", "Request.gpus: requires the maximum 4"),
        ("default: 60", "default: 30", "Limits.time: defaults to 60"),
    ],
)
def test_the_openapi_document(old: str, new: str, expected: str | None) -> None:
    assert_verdict(lambda text: openapi_facts(yaml.safe_load(text)), OPENAPI, old, new, expected)


HELP = """Usage: tightknit <COMMAND>

Commands:
  serve  Run the service
  help   Print this message
====
Usage: tightknit serve [OPTIONS] [FILE]

Arguments:
  [FILE]  A file

Options:
      --listen <ADDRESS>  The port [env: TIGHTKNIT_LISTEN] [default: [::]:7450]
      --node <NAME>       The node [default: its host name]
  -f, --format <FORMAT>
          How to print [default: table] [possible values: table, json]
"""


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("Options:", "Options:\n      --quiet  Say less", None),
        ("table, json", "table, json, yaml", None),
        (" [possible values: table, json]", "", None),
        ("its host name", "the name of the host", None),
        ("  serve  Run the service\n", "", "removed or changed: tightknit serve: exists"),
        ("--node", "--host", "tightknit serve --node"),
        (" <NAME>", "", "tightknit serve --node: takes a value"),
        ("  -f,", "     ", "--format: is also -f"),
        ("_LISTEN", "_PORT", "--listen: reads TIGHTKNIT_LISTEN"),
        ("7450", "7451", "--listen: defaults to [::]:7450"),
        ("table, json", "table", "--format: may be json"),
        ("[OPTIONS]", "[OPTIONS] --node <NAME>", "tightknit serve: requires --node"),
        ("[FILE]", "<FILE>", "newly demanded: tightknit serve: requires argument 1"),
        ("  [FILE]  A file\n", "", "tightknit serve argument 1: exists"),
    ],
)
def test_the_commands(old: str, new: str, expected: str | None) -> None:
    def facts_of(text: str) -> Iterator[str]:
        return command_facts(lambda words: text.split("====")[len(words)], [])

    assert_verdict(facts_of, HELP, old, new, expected)


CHART = """
values: {service: {replicas: 1}, mode: schedule}
schema: {properties: {mode: {enum: [schedule, audit]}}}
"""


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("replicas: 1", "replicas: 1, port: 80", None),
        ("replicas:", "count:", "removed or changed: values.service.replicas"),
        ("replicas: 1", "replicas: 3", "values.service.replicas: defaults to 1"),
        (", audit", "", 'values.mode: may be "audit"'),
        ("schema: {", "schema: {required: [key], ", "values: requires the field key"),
    ],
)
def test_the_chart(old: str, new: str, expected: str | None) -> None:
    assert_verdict(lambda text: chart_facts(**yaml.safe_load(text)), CHART, old, new, expected)


def test_a_break_fails_the_check_and_is_printed(capsys: pytest.CaptureFixture[str]) -> None:
    facts = set((check.SNAPSHOTS / "commands.txt").read_text().splitlines())
    assert check.compare({"commands": facts})
    assert not check.compare({"commands": facts - {"tightknit serve: exists"}})
    assert "removed or changed: tightknit serve: exists" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "is_break"),
    [
        ("minimum 1", "minimum 0", False),
        ("minimum 1", "minimum 2", True),
        ("maximum 8", "maximum 128", False),
        ("maximum 8", "maximum 4", True),
        ("maximum 8", "minimum 0", True),
    ],
)
def test_a_bound_may_only_be_loosened(old: str, new: str, is_break: bool) -> None:
    assert bool(breaks({f"gpus: requires the {old}"}, {f"gpus: requires the {new}"})) == is_break
