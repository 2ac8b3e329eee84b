import sys

from conftest import BUILD, ROOT


def test_the_commanded_training_loop_converges(run):
    for transport in ("shm", "tcp"):
        shown = run(3, BUILD / "examples/train", TIGHTKNIT_TRANSPORT=transport).stdout
        assert f"over {transport}" in shown
        assert "[0] parameters [2.00, -3.00, 0.50, 1.00]" in shown


def test_an_unchanged_ddp_script_trains(run):
    script = ROOT / "examples/ddp.py"
    assert "tightknit" not in script.read_text().lower()
    shown = run(2, "env", "CUDA_VISIBLE_DEVICES=", sys.executable, script).stdout
    learned = [f"[{rank}] rank {rank} of 2 learned 2.00, -3.00, 0.50" for rank in range(2)]
    assert sorted(shown.splitlines()) == learned


def test_the_manuals_script_runs(run):
    script = (ROOT / "docs/collectives.md").read_text().split("```python\n")[1].split("```")[0]
    shown = run(2, sys.executable, "-c", script + "print(gradient[0], ranks, losses)").stdout
    assert shown.count("0.5 [0 1] [[0.25], [0.25]]") == 2, shown
