"""Trains a text classifier, and predicts with one, for any of a model's nets."""

import contextlib
import dataclasses
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowax._cli import output, process, runs
from rowax._cli.checkpoints import Position
from rowax._cli.options import ClassifierSettings, ExampleSettings
from rowax._cli.texts import datasets, pretrained
from rowax._cli.texts.datasets import LABEL, WORDS, EncodedTexts, ExampleTask, Probabilities
from rowax._cli.texts.nets import Arrays, Net
from rowax._cli.texts.pretrained import read_vocabulary
from rowax._src.data.examples import Examples
from rowax._src.data.tokens import Texts, Tokens, get_utf8_bytes
from rowax._src.data.vocabulary import MAX_NGRAMS, Vocabulary

if TYPE_CHECKING:
    from rowax._cli.compiled import CompiledModel
    from rowax._src.program.flat import State

Prediction = tuple[dict[str, Any], list[str]]
Nets = Mapping[str, Net]
"""A model's nets by name. The first is the default, and `paddle` is the one for `--vocab`."""

_LINES_PER_CHUNK = 4096
_MAX_NGRAM_WEIGHTS = 2**26


@contextlib.contextmanager
def prepare_task(
    nets: Nets, settings: ClassifierSettings, resumed: runs.Run | None
) -> Iterator[ExampleTask]:
    """Read and validate every input, and build the model."""
    settings, base, weights = _load_initial_inputs(nets, settings, resumed)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_start_numba)  # Both processes will need it.
        train, test, notes = datasets.read_examples(settings)
    classes = _get_classes(settings, train)
    # The synthetic sample's classes map to the model's first two, whatever their names.
    data_classes = classes if settings.data else train.classes()
    labels = train.label_indices(data_classes)
    test_labels = test.label_indices(classes if settings.test else data_classes) if test else None
    # The ids omit unknown words, so their checksum alone would accept texts with other words.
    checksums = settings.checksums | {"texts": _compute_text_checksum(train.texts)}
    settings = dataclasses.replace(settings, labels=classes, checksums=checksums)

    work = _encode_splits(base, train.texts, test.texts if test else [], settings, bool(resumed))
    del train, test
    with process.prefetch_in_fork(work) as results, ThreadPoolExecutor(1) as pool:
        from rowax._cli.compiled import pad_batch
        from rowax._src.containers import round_up_capacity

        vocabulary, texts, warnings = next(results)
        test_texts = pool.submit(next, results)  # They are encoded while the model trains.
        supported = (x for x in nets if nets[x].supports_size(len(vocabulary), len(classes)))
        name = settings.net or next(supported)
        sizes = settings.sizes | {"vocab_size": len(vocabulary), "num_classes": len(classes)}
        net, settings = nets[name], dataclasses.replace(settings, net=name, sizes=sizes)
        model = _build_model(net, settings, vocabulary)

        shapes, initial = model.state_shapes, net.compute_statistics(texts, len(vocabulary))
        if weights:
            initial = pretrained.grow_pretrained(weights, initial, vocabulary, settings, shapes)
            checksums = checksums | {"init": _compute_weight_checksum(weights)}
            settings = dataclasses.replace(settings, checksums=checksums)
        if net.has_zero_init:
            initial = {key: np.zeros(x.shape, x.dtype) for key, x in shapes.items()} | initial

        def predict_test(state: "State") -> Probabilities:
            return _compute_probabilities(net, state, test_texts.result(), settings, lambda: model)

        size = min(settings.batch_size, len(texts))
        capacity = round_up_capacity(math.ceil(1.25 * size * len(texts.ids) / len(texts)))
        yield ExampleTask.from_columns(
            settings,
            {WORDS: texts.to_ragged(), LABEL: labels[:, None]},
            model=model,
            initial=initial,
            files={runs.VOCABULARY: vocabulary.save},
            notes=notes + warnings,
            vocab_size=len(vocabulary),
            test_labels=test_labels,
            predict_test=predict_test,
            transform_batch=functools.partial(pad_batch, size=size, capacity=capacity),
        )


def _compute_text_checksum(texts: pa.ChunkedArray) -> int:
    """Return the CRC of the texts' lengths and bytes, independent of how they are chunked."""
    crc = zlib.crc32(pc.binary_length(texts).to_numpy().astype("<i8").data)
    for chunk in filter(len, texts.chunks):
        crc = zlib.crc32(get_utf8_bytes(chunk).data, crc)
    return crc


def _compute_weight_checksum(arrays: Arrays) -> int:
    return functools.reduce(lambda crc, x: zlib.crc32(x.tobytes(), crc), arrays.values(), 0)


def _start_numba() -> None:
    from rowax._src.data import scanning

    scanning.start_numba()


def _get_classes(settings: ClassifierSettings, train: Examples) -> list[str]:
    if settings.init and not settings.labels:
        examples = train if settings.data else None
        return datasets.get_output_labels(settings.sizes["num_classes"], examples)
    return settings.labels or train.classes()


def _encode_splits(
    vocabulary: Vocabulary, train: Texts, test: Texts, settings: ClassifierSettings, resumed: bool
) -> Iterator[tuple[Vocabulary, EncodedTexts, list[str]] | EncodedTexts]:
    """Yield the run's vocabulary, the training texts' ids and any notes; then the test's ids."""
    notes: list[str] = []
    parts = vocabulary.tokenize_texts(train)
    del train
    if not resumed:
        vocabulary = _extend_vocabulary(vocabulary, parts, settings, notes)
    yield vocabulary, encode_texts(vocabulary, parts, settings, notes), notes
    del parts
    yield encode_texts(vocabulary, vocabulary.tokenize_texts(test), settings)


def encode_texts(
    vocabulary: Vocabulary,
    parts: list[Tokens],
    settings: ExampleSettings,
    notes: list[str] | None = None,
) -> EncodedTexts:
    """Return the ids of `parts`. Append a warning to `notes` if most words are unknown."""
    texts = EncodedTexts(*vocabulary.encode_tokens(parts, skip_unknown=settings.skip_unknown))
    is_training = notes is not None and settings.data and settings.epochs != 0
    if is_training and not np.any(texts.ids != vocabulary.unknown_id):
        raise ValueError(
            "no word of the training texts is in the vocabulary. Check the vocabulary, --tokens "
            "and --text-column."
        )
    if notes is not None and 2 * len(texts.ids) < sum(len(part.codes) for part in parts):
        notes.append(
            "Most words of the training texts are not in the vocabulary, and are ignored. "
            "Check the vocabulary, --tokens and --min-count."
        )
    return texts


def _load_initial_inputs(
    nets: Nets, settings: ClassifierSettings, resumed: runs.Run | None
) -> tuple[ClassifierSettings, Vocabulary, Arrays]:
    """Return the settings, vocabulary and weights that do not depend on the data."""
    base = Vocabulary.load(settings.vocab, tokens=settings.tokens) if settings.vocab else None
    weights: Arrays = {}
    if resumed:
        vocabulary = read_vocabulary(resumed)
        if base and resumed.id and base.words != vocabulary.words[: len(base.words)]:
            raise ValueError(f"{settings.vocab} is not what {resumed.path} was trained with.")
        if settings.init and resumed.id:
            init_weights = pretrained.read_pretrained(nets, settings, base)[2]
            if _compute_weight_checksum(init_weights) != settings.checksums.get("init"):
                raise ValueError(
                    f"{resumed.path} did not start from the weights in {settings.init}. Omit "
                    "--init to resume it, or omit --resume to start a new run."
                )
        return settings, vocabulary, weights
    if settings.net and settings.net not in nets:
        raise ValueError(f"--net must be {' or '.join(nets)} here, not {settings.net!r}.")
    if settings.init:
        settings, base, weights = pretrained.read_pretrained(nets, settings, base)
    elif base and base.ngrams == 1:
        settings = dataclasses.replace(settings, net=settings.net or "paddle")
    net = nets[settings.net or next(iter(nets))]
    if net.is_sequential and (settings.ngrams or 1) > 1:
        raise ValueError("this model reads word sequences, so it does not support --ngrams.")
    ngrams = settings.ngrams or (base.ngrams if base and not net.is_sequential else net.ngrams)
    tokens = base.tokens if base else settings.tokens or "unicode"
    vocabulary = Vocabulary(base.words if base else [], tokens=tokens, ngrams=ngrams)
    return dataclasses.replace(settings, tokens=tokens, ngrams=ngrams), vocabulary, weights


def _extend_vocabulary(
    base: Vocabulary, parts: list[Tokens], settings: ClassifierSettings, notes: list[str]
) -> Vocabulary:
    """Extend `base` from the training texts. With `--vocab` but no `--init`, add only n-grams."""
    if settings.init and (not settings.data or settings.epochs == 0):
        return base
    vocabulary = base.extend_entries(
        parts,
        min_count=settings.min_count,
        max_size=0 if settings.vocab and not settings.init else None,
        max_ngrams=min(MAX_NGRAMS, _MAX_NGRAM_WEIGHTS // len(settings.labels)),
    )
    if len(vocabulary) == 1:
        raise ValueError(
            f"no word occurs {settings.min_count} or more times in the training texts. "
            "Check --text-column and --min-count."
        )
    if settings.init and (added := len(vocabulary) - len(base)):
        notes.append(f"Added {added:,} entries to the vocabulary of {settings.init}.")
    return vocabulary


def generate_predictions(
    nets: Nets, run: runs.Run, texts: Iterator[str], top: int | None
) -> Iterator[Prediction]:
    settings, vocabulary = run.parse_settings(ClassifierSettings), read_vocabulary(run)
    if not (net := nets.get(settings.net or "")):
        raise ValueError(f"{run.path / runs.FILE} is corrupt: unknown net {settings.net!r}.")
    arrays, position = run.load_checkpoint(pretrained.is_weight)
    pretrained.check_rows(arrays, vocabulary, run.path)
    get_model = functools.cache(lambda: _build_model(net, settings, vocabulary))

    def classify_texts(encoded: EncodedTexts) -> Probabilities:
        return _compute_probabilities(net, arrays, encoded, settings, get_model)

    return predict_labels(run, position, settings, vocabulary, classify_texts, texts, top)


def predict_labels(
    run: runs.Run,
    position: Position,
    settings: ExampleSettings,
    vocabulary: Vocabulary,
    classify_texts: Callable[[EncodedTexts], Probabilities],
    texts: Iterator[str],
    top: int | None,
) -> Iterator[Prediction]:
    """Yield the `top` most probable labels of each text."""
    if position.epoch < position.epochs:
        output.print_note(f"{run.path} is unfinished: it stopped after step {position.step}.")
    unknown_count = 0
    while chunk := list(itertools.islice(texts, _LINES_PER_CHUNK)):
        encoded = encode_texts(vocabulary, vocabulary.tokenize_texts(chunk), settings)
        known_counts = np.append(0, np.cumsum(encoded.ids != vocabulary.unknown_id))
        unknown_count += int(np.sum(np.diff(known_counts[encoded.offsets]) == 0))
        probabilities = classify_texts(encoded)
        if not np.isfinite(probabilities).all():
            raise ValueError(f"{run.path} has diverged. Train it again, at a lower learning rate.")
        for row in probabilities.tolist():
            by_label = dict(zip(settings.labels, row, strict=True))
            top_labels = sorted(by_label, key=by_label.__getitem__, reverse=True)[: top or 1]
            summary = {"label": top_labels[0], "probability": max(row), "probabilities": by_label}
            pairs = ((label, f"{by_label[label]:.6f}") for label in top_labels)
            yield summary, [output.join_fields(itertools.chain.from_iterable(pairs))]
    if unknown_count:
        output.print_note(f"{unknown_count} of the texts had no known word; labels are unreliable.")


def _build_model(net: Net, settings: ClassifierSettings, vocabulary: Vocabulary) -> "CompiledModel":
    from rowax._cli.compiled import Classifier

    return Classifier(net, settings.sizes, settings.learning_rate, vocabulary.unknown_id).compile()


def _compute_probabilities(
    net: Net,
    state: Mapping[str, Any],
    texts: EncodedTexts,
    settings: ClassifierSettings,
    get_model: Callable[[], "CompiledModel"],
) -> Probabilities:
    arrays = {name: np.asarray(state[name]) for name in filter(pretrained.is_weight, state)}
    with np.errstate(all="ignore"):
        if (logits := net.compute_numpy_logits(arrays, texts)) is not None:
            exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
            return exponentials / exponentials.sum(axis=1, keepdims=True)
    import jax

    # Prediction does not read the optimizer's state, so its entries are None.
    model = get_model()
    variables = dict.fromkeys(model.state_shapes) | jax.device_put(arrays)
    return datasets.predict_in_batches(model, variables, texts.to_ragged(), settings.batch_size)
