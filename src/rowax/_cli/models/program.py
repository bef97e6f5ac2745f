"""`rowax export`, and `rowax run`, which trains a saved program without Flax or the model."""

import contextlib
import dataclasses
import functools
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from rowax import data, program
from rowax._cli import models, runs
from rowax._cli.models import PROGRAM, ProgramSettings
from rowax._cli.options import IMDB, ClassifierSettings
from rowax._cli.texts import classifier, datasets
from rowax._cli.texts.datasets import FEEDS, LABEL, WORDS, EncodedTexts, ExampleTask, Probabilities
from rowax._cli.texts.pretrained import read_vocabulary
from rowax._src.containers import Ragged
from rowax._src.data import files
from rowax._src.data.vocabulary import Vocabulary
from rowax._src.program import manifest as layout
from rowax._src.program.feeds import check_leaves, from_leaves
from rowax._src.program.flat import Batch, State
from rowax._src.program.manifest import FEED_DESC, VOCABULARY, Manifest

# Matches enough numbers for two slots, unless they are a label, one tab and a text.
_NUMBERS = re.compile(rb"(?!\d+\t[^\t]*$)\d+(\s+[-+.\deE]+){3,}\s*")


def export_classifier(
    model: str, settings: ClassifierSettings, classes: int, out: Path, overwrite: bool
) -> None:
    """Save Paddle's net of a text classifier, untrained, with its vocabulary."""
    from rowax._cli.compiled import Classifier

    vocabulary, size = Vocabulary.load(settings.vocab or ""), settings.batch_size
    layout.check_output_directory(out, overwrite)
    net = models.import_model(model).NETS["paddle"]
    if net.is_sequential:
        vocabulary = Vocabulary(vocabulary.words, tokens=vocabulary.tokens)
    sizes = {"vocab_size": len(vocabulary), "num_classes": classes}
    functions = Classifier(net, sizes, settings.learning_rate, vocabulary.unknown_id)
    program.export(
        out,
        functions.init,
        functions.step,
        functions.predict,
        feeds={WORDS: Ragged.from_lists([[0]] * size), LABEL: np.zeros((size, 1), np.int32)},
        assets={VOCABULARY: vocabulary},
        predict_feeds=[WORDS],
        bounds={WORDS: len(vocabulary), LABEL: classes},
        metadata={"model": model, "learning_rate": settings.learning_rate},
        overwrite=overwrite,
    )


@contextlib.contextmanager
def prepare_task(settings: ProgramSettings, resumed: runs.Run | None) -> Iterator[ExampleTask]:
    """Load the program, and read and check its data."""
    path = settings.program
    loaded = program.load(path)
    manifest, notes = loaded.manifest, []
    if not (path / FEED_DESC).exists():
        raise ValueError(
            f"{path} has no {FEED_DESC}, so its feeds cannot be read from files. "
            "Call it from Python, through rowax.program.load."
        )
    if resumed and program.read_manifest(resumed.path / PROGRAM) != manifest:
        raise ValueError(f"{resumed.path} is a run of another program than {path}.")
    if not settings.data:
        raise ValueError("pass the files to train on as --data.")
    desc, pipe = data.read_feed_desc(path / FEED_DESC), settings.pipe_command
    if desc.pipe_command not in (None, "", "cat") and not pipe:
        notes.append(f"Not running the pipe_command in {path / FEED_DESC}; pass --pipe-command.")
    vocabulary = _load_vocabulary(path, manifest)
    vocabulary = read_vocabulary(resumed) if vocabulary and resumed else vocabulary
    if settings.test and not vocabulary:
        raise ValueError("--test needs a classifier, as `rowax export` writes.")

    def read_slots(paths: Sequence[str]) -> Batch:
        columns = data.read_multislot(paths, desc, pipe_command=pipe)
        try:
            columns = from_leaves(check_leaves(columns, manifest.feeds, manifest.bounds))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{', '.join(paths)}: {error}") from error
        if vocabulary and settings.skip_unknown:
            columns[WORDS] = _remove_id(columns[WORDS], vocabulary.unknown_id)
        return columns

    def encode_examples(examples: data.Examples, notes: list[str] | None = None) -> Batch:
        assert vocabulary
        texts = classifier.encode_texts(
            vocabulary, vocabulary.tokenize_texts(examples.texts), settings, notes
        )
        return {WORDS: texts.to_ragged(), LABEL: examples.label_indices(labels)[:, None]}

    classes = manifest.bounds.get(LABEL, 0)
    detected = "multislot" if pipe or not vocabulary or _is_multislot(settings.data) else "text"
    if (settings.data_format or detected) == "multislot":
        labels = datasets.get_output_labels(classes, None)
        train, test = read_slots(settings.data), read_slots(settings.test) if settings.test else {}
    elif vocabulary and not pipe:
        train_texts, test_texts, read_notes = datasets.read_examples(settings)
        labels, notes = datasets.get_output_labels(classes, train_texts), notes + read_notes
        train = encode_examples(train_texts, notes)
        test = encode_examples(test_texts) if test_texts else {}
    else:
        raise ValueError("--format text needs a program with a vocabulary, and no --pipe-command.")
    size = settings.batch_size or desc.batch_size

    def predict_test(state: State) -> Probabilities:
        return datasets.predict_in_batches(loaded, state, test[WORDS], size)

    sources = layout.list_program_files(path)
    copies = {f"{PROGRAM}/{x.name}": functools.partial(shutil.copyfile, x) for x in sources}
    yield ExampleTask.from_columns(
        dataclasses.replace(settings, labels=labels, batch_size=size),
        train,
        model=loaded,
        files=copies | ({runs.VOCABULARY: vocabulary.save} if vocabulary else {}),
        notes=notes,
        vocab_size=len(vocabulary) if vocabulary else None,
        test_labels=test[LABEL][:, 0] if test else None,
        predict_test=predict_test,
    )


def generate_predictions(
    run: runs.Run, texts: Iterator[str], top: int | None
) -> Iterator[classifier.Prediction]:
    settings, vocabulary = run.parse_settings(ProgramSettings), read_vocabulary(run)
    loaded = program.load(run.verify_file(f"{PROGRAM}/manifest.json").parent)
    arrays, position = run.load_checkpoint(loaded.manifest.predict_variables.__contains__)
    state = jax.device_put(arrays)

    def classify_texts(encoded: EncodedTexts) -> Probabilities:
        batch_size = settings.batch_size or 1
        return datasets.predict_in_batches(loaded, state, encoded.to_ragged(), batch_size)

    return classifier.predict_labels(
        run, position, settings, vocabulary, classify_texts, texts, top
    )


def _load_vocabulary(path: Path, manifest: Manifest) -> Vocabulary | None:
    """Load a text classifier's vocabulary. `program.load` verifies it, except in format 1."""
    file, crc = path / VOCABULARY, manifest.metadata.get("vocabulary_checksum")
    if crc is not None and runs.compute_checksum(file) != runs.compute_lines_checksum(crc):
        raise ValueError(f"{file} is corrupt, or was edited: its checksum differs.")
    is_classifier = set(manifest.feeds) == set(FEEDS) and LABEL in manifest.bounds
    is_listed = file in layout.list_program_files(path)
    return Vocabulary.load(file) if is_classifier and is_listed else None


def _remove_id(words: Ragged, removed_id: int) -> Ragged:
    ids = words.values[: words.offsets[-1]]
    retained_counts = np.append(0, np.cumsum(ids != removed_id))
    return Ragged(ids[ids != removed_id], retained_counts[words.offsets])


def _is_multislot(paths: Sequence[str]) -> bool:
    """Detect MultiSlot data from the first line of the first file."""
    if paths == [IMDB]:
        return False
    documents = files.list_documents(files.expand_paths(paths)[0])[:1]
    first_lines = (files.read_bytes(path).lstrip().partition(b"\n")[0] for path in documents)
    return any(map(_NUMBERS.fullmatch, first_lines))
