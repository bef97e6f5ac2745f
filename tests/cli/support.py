"""Runs the command in this process, on small files."""

import contextlib
import dataclasses
import io
import json
from unittest import mock

import numpy as np

from rowax import _cli as cli
from rowax._cli.compiled import Classifier

WORDS = {"bad": "dull poor weak", "good": "fine great lovely", "odd": "weird strange eerie"}
_compile, _compiled = Classifier.compile, {}


@dataclasses.dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def assert_fails(self, *phrases):
        assert self.status != 0
        assert self.out == ""
        (line,) = (line for line in self.err.splitlines() if not line.startswith("Read "))
        assert all(str(phrase) in line for phrase in ("error: ", *phrases)), line


def _compile_once(classifier):
    if repr(classifier) not in _compiled:
        _compiled[repr(classifier)] = _compile(classifier)
    return _compiled[repr(classifier)]


def rowax(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.object(Classifier, "compile", _compile_once),
    ):
        status = cli.main([str(argument) for argument in arguments])
    return Result(status, out.getvalue(), err.getvalue())


def generate_reviews(count=48, seed=0):
    """Return pairs of a label and four words, so that all full batches have one shape."""
    rng = np.random.default_rng(seed)
    labels = [list(WORDS)[index % len(WORDS)] for index in range(count)]
    return [(label, " ".join(["film", *rng.choice(WORDS[label].split(), 3)])) for label in labels]


def write_reviews(path, count=48, seed=0):
    path.write_text("".join(f"{label}\t{text}\n" for label, text in generate_reviews(count, seed)))
    return path


def read_checkpoint_bytes(run):
    return {name: array.tobytes() for name, array in np.load(run / "checkpoint.npz").items()}


def predict_probabilities(run, *texts):
    result = rowax("predict", run, "--json", *texts)
    assert result.status == 0, result.err
    return [list(json.loads(line)["probabilities"].values()) for line in result.out.splitlines()]
