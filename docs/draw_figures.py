"""Redraws the images of figures.md from its own code: python docs/draw_figures.py."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent

names = {}
page = (DOCS / "figures.md").read_text(encoding="utf-8")
for code, image in re.findall(r"```python\n(.*?)```\n\n!\[.*?\]\((.*?)\)", page, re.DOTALL):
    exec(code, names)
    plt.savefig(DOCS / image, dpi=100)
    plt.close()
