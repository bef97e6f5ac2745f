"""Programs for training and serving, saved as StableHLO, which run without the model's code."""

from rowax._src.formats import Variable
from rowax._src.program.exporting import export
from rowax._src.program.loading import Program, load
from rowax._src.program.manifest import Manifest, read_manifest, read_state

__all__ = ["Manifest", "Program", "Variable", "export", "load", "read_manifest", "read_state"]
