import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()


def test_the_example_beats_the_causal_function():
    names = {}
    exec(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1], names)
    assert names["fit"].status == "invariant"
    assert names["risk"].worst < 3.5


def test_ci_runs_the_readmes_test_command():
    assert re.search(r"^.*pytest$", README, re.MULTILINE)[0] in (ROOT / ".ci/run").read_text()
