"""The `rowax` command.

`app.py` builds a command for each entry of the registry in `models/`, with the fields of its
settings as options. The model's module turns the settings into a `Task`, which `training.py` runs
and `runs.py` saves. `texts/` contains the text classifiers' shared code. Importing JAX takes over a
second, so it is imported lazily, and `predict` usually avoids it.
"""

from rowax._cli.app import main

__all__ = ["main"]
