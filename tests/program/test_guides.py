import re
from pathlib import Path

import jax
import numpy as np


def test_the_checkpoint_example_restores_saved_values_and_not_the_template(tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text()
    example = re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]
    setup, save, restore = re.split(r"(?m)^(?=with ocp)", example)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(setup, names)
    template = {"params": names["params"], "state": names["state"]}
    expected = jax.tree.map(lambda leaf: leaf + 3, template)
    exec(save, names | expected)
    exec(restore, names)
    jax.tree.map(np.testing.assert_array_equal, names["restored"], expected)
