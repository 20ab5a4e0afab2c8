"""The README and the manual. A ``python`` block runs, and a ``text`` block right after it is what it prints.

A ``py`` block is a fragment.
"""

import io
import re
from contextlib import redirect_stdout
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import pyro_invariance as inv

ROOT = Path(__file__).parents[1]
PAGES = sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def run(page):
    names = {}
    for block in re.finditer(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", read(page), re.DOTALL | re.MULTILINE):
        lines_before = block.string[: block.start(1)].count("\n")
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile("\n" * lines_before + block[1], ROOT / page, "exec"), names)
        plt.close("all")
        if block[2] is not None:
            (words, numbers), (shown_words, shown_numbers) = map(words_and_numbers, (printed.getvalue(), block[2]))
            assert words == shown_words
            # Rounding differs between machines, and a network's optimum with it.
            assert numbers == pytest.approx(shown_numbers, rel=0.12, abs=0.02)
    return names


def words_and_numbers(text):
    number = r"-?\d+\.?\d*(?:e[-+]\d+)?"
    return re.findall(r"[A-Za-z]+", re.sub(number, " ", text)), list(map(float, re.findall(number, text)))


def links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", read(page))
    return {((ROOT / page).parent / target).resolve() for target in targets}


def test_the_example_beats_the_causal_function():
    names = run("README.md")
    assert names["fit"].status == "invariant"
    assert names["risk"].worst < 3.5


@pytest.mark.parametrize("page", [page for page in PAGES if "```python\n" in read(page)])
def test_the_code_of_a_page_runs(page):
    run(page)


def test_ci_runs_the_readmes_test_command():
    assert re.search(r"^.*pytest$", read("README.md"), re.MULTILINE)[0] in read(".ci/run")


def test_the_readmes_links_lead_somewhere():
    assert [path for path in links("README.md") if not path.exists()] == []


def test_the_api_reference_has_every_public_name():
    documented = re.findall(r"^\.\. auto\w+:: (?:pyro_invariance\.)?(\w+)", read("docs/api.rst"), re.MULTILINE)
    assert sorted(documented) == sorted(inv.__all__)
