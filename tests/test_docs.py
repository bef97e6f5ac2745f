import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
# A Python block, and the optional text block after it with its expected output.
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\s*^```text\n(.*?)^```)?", re.M | re.S)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
plt.switch_backend("Agg")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.stem
)
def test_examples_run_and_print_the_documented_output(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for code, expected in EXAMPLE.findall(page.read_text()):
        exec(compile(code, page.name, "exec"), namespace)
        assert capsys.readouterr().out == expected


@pytest.mark.parametrize("path", sorted(ROOT.glob("ops/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = json.loads(path.read_text())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    assert code
    namespace = {"__name__": __name__}
    for cell in code:
        exec(compile(cell, path.name, "exec"), namespace)
        plt.close("all")  # As a notebook does after each cell.
