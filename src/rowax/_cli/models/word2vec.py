"""`rowax train word2vec`: skip-gram vectors. Each step of the common loop makes many updates."""

import contextlib
import dataclasses
import itertools
import math
import shlex
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int32, Int64

import rowax as rx
from rowax._cli import output, runs, training
from rowax._cli.models import Word2vecSettings
from rowax._cli.runs import VECTORS
from rowax._src.data.corpus import LINE_END, Corpus, open_corpus
from rowax._src.data.vectors import load_vectors, save_vectors
from rowax._src.messages import format_excerpt

if TYPE_CHECKING:
    from rowax._src.program.flat import Batch, State

Ids = Int32[np.ndarray, " n"]
Rates = Float[np.ndarray, " V"]
_Carry = tuple[Any, Any, Any]
_INPUTS = "params/inputs"
_WORDS_PER_STEP, _WORDS_PER_CALL = 4096, 1 << 18
_MIN_STEPS = 2048
# With so large an epsilon, Adagrad is word2vec's SGD for rare words. It slows down only the
# frequent ones, whose many gradients in one step would make SGD diverge.
_EPS = 20
# The learning rate decays linearly to this fraction of its initial value.
_FINAL_RATE_FRACTION = 0.15
# Rows that are a multiple of a cache line are faster. The padding columns stay zero.
_ALIGNMENT = 16


class Steps(NamedTuple):
    """One chunk of text per update. The first and last `window` words of each are only context."""

    words: Int32[np.ndarray, "steps N"]
    offsets: Int32[np.ndarray, "steps N+1"]
    centres: int


def compute_keep_probabilities(counts: Int64[np.ndarray, " V"], sample: float) -> Rates:
    """Apply gensim's subsampling. `sample` is a fraction of the words if below 1, else a count."""
    if not sample:
        return np.ones(len(counts))
    threshold = sample * counts.sum() if sample < 1 else int(sample * (3 + math.sqrt(5)) / 2)
    return np.minimum(np.sqrt(threshold / counts) + threshold / counts, 1)


def split_steps(blocks: Iterable[Ids], size: int, window: int, steps: int) -> Iterator[Steps]:
    """Split a stream of ids into overlapping chunks, such that each word is a centre once."""
    stride = size - 2 * window
    starts = stride * np.arange(steps)[:, None]

    def make_steps(words: np.ndarray, boundaries: np.ndarray) -> Steps:
        boundaries = np.append(boundaries, len(words))
        lines = np.searchsorted(boundaries, starts, "right") - 1 + np.arange(size + 1)
        offsets = np.clip(boundaries.take(lines, mode="clip") - starts, 0, size).astype(np.int32)
        centres = min(len(words) - window, steps * stride)
        return Steps(words.take(starts + np.arange(size), mode="clip"), offsets, centres)

    # The first line is only context. `boundaries` has the offsets of the non-empty lines.
    words, boundaries = np.zeros(window, np.int32), np.array([0, window])
    for block in itertools.chain(blocks, [None]):
        if block is not None:
            is_end = block == LINE_END
            ends = np.flatnonzero(is_end)
            boundaries = np.union1d(boundaries, len(words) + ends - np.arange(len(ends)))
            words = np.append(words, block[~is_end])
        while len(words) > (window if block is None else steps * stride + 2 * window):
            yield make_steps(words, boundaries)
            words = words[steps * stride :]
            boundaries = np.unique(np.maximum(boundaries - steps * stride, 0))


def _stream_epoch(corpus: Corpus, keep_rates: Rates, seed: int, epoch: int) -> Iterator[Ids]:
    return corpus.stream(keep_rates, np.random.default_rng([seed, epoch]))


def _has_word_pair(corpus: Corpus, keep_rates: Rates, settings: Word2vecSettings) -> bool:
    """Return whether a line has two words left after subsampling, in any epoch."""
    return any(
        np.any((ids[:-1] != LINE_END) & (ids[1:] != LINE_END))
        for epoch in range(settings.epochs)
        for ids in _stream_epoch(corpus, keep_rates, settings.seed, epoch)
    )


@dataclasses.dataclass(kw_only=True)
class Word2vecTask(training.Task):
    """Trains on chunks of `chunk_size` words, subsampled with `keep_rates`."""

    settings: Word2vecSettings
    corpus: Corpus
    keep_rates: Rates
    chunk_size: int
    started: float

    def iterate_batches(self, epoch: int, start: int) -> Iterator[tuple[int, "Batch"]]:
        sampler = rx.samplers.Unigram(self.corpus.counts)
        blocks = _stream_epoch(self.corpus, self.keep_rates, self.seed, epoch)
        count = -(-_WORDS_PER_CALL // self.chunk_size)
        batches = split_steps(blocks, self.chunk_size, self.settings.window, count)
        for steps in itertools.islice(batches, start, None):
            yield steps.centres, steps._asdict() | {"sampler": sampler}

    def get_final_files(self, state: "State") -> runs.FileWriters:
        vectors = np.asarray(state[_INPUTS])[:, : self.settings.dim]
        return {VECTORS: lambda file: save_vectors(file, self.corpus.words, vectors)}

    def build_summary(self, result: training.TrainingResult) -> tuple[dict[str, Any], list[str]]:
        position, words = result.position, int(self.corpus.counts.sum())
        losses = [means.get("loss", 0.0) for means in position.history]
        untimed = [None] * (position.epoch - len(result.epoch_seconds))
        summary = {
            "vocab_size": len(self.corpus.words),
            "words": words,
            "epochs": position.epoch,
            "words_per_epoch": position.epoch_examples,
            "losses": losses,
            "epoch_seconds": [*untimed, *result.epoch_seconds],
            "seconds": time.perf_counter() - self.started,
        }
        rows = {"data": f"{words:,} words, {len(self.corpus.words):,} distinct"}
        if losses:
            rows["train"] = f"loss {losses[-1]:.4f} in epoch {position.epoch}"
        rows["saved"] = "nothing; pass --out DIR to keep the vectors"
        if result.out:
            directory = shlex.quote(str(result.out))
            rows["saved"] = f"{VECTORS} in {directory}; try: rowax predict {directory} WORD"
        return summary, output.format_table(list(rows.items()))


@contextlib.contextmanager
def prepare_task(settings: Word2vecSettings, resumed: runs.Run | None) -> Iterator[Word2vecTask]:
    if not settings.data:
        raise ValueError("pass the text to train on as --data.")
    start_time, window = time.perf_counter(), settings.window
    with contextlib.ExitStack() as stack:
        with output.show_progress() as update_progress:
            reader = open_corpus(
                settings.data,
                min_count=settings.min_count,
                encoding=settings.encoding,
                on_progress=lambda words: update_progress(None, f"read {words:,} words"),
            )
            corpus = stack.enter_context(reader)
        if not corpus.words:
            raise ValueError(
                f"no word occurs {max(settings.min_count, 1)} or more times. Lower --min-count, or "
                "pass more text."
            )
        from rowax._src.ops.sampled.skipgram import BLOCK

        keep_rates = compute_keep_probabilities(corpus.counts, settings.sample)
        if settings.epochs and not _has_word_pair(corpus, keep_rates, settings):
            raise ValueError(
                "no line has two words left to pair, so the vectors would stay untrained. Put a "
                "sentence on each line, or try --sample 0 --min-count 1."
            )
        expected = float(keep_rates @ corpus.counts)
        target_size = min(settings.epochs * expected / _MIN_STEPS + 2 * window, _WORDS_PER_STEP)
        size = BLOCK * math.ceil(max(target_size, 4 * window) / BLOCK)
        updates = settings.epochs * math.ceil(expected / (size - 2 * window))

        # NumPy samples these in less time than XLA takes to compile a generator.
        dim, rng = settings.dim, np.random.default_rng(settings.seed)
        inputs = np.zeros((len(corpus.words), dim + -dim % _ALIGNMENT), np.float32)
        inputs[:, :dim] = (2 * rng.random((len(inputs), dim), np.float32) - 1) / dim
        yield Word2vecTask(
            settings=dataclasses.replace(settings, checksums={"data": corpus.checksum}),
            model=_build_model(settings, inputs.shape, updates),
            seed=settings.seed,
            epochs=settings.epochs,
            epoch_size=expected,
            initial={_INPUTS: inputs},
            corpus=corpus,
            keep_rates=keep_rates,
            chunk_size=size,
            started=start_time,
        )


def _build_model(settings: Word2vecSettings, shape: Sequence[int], updates: int) -> training.Model:
    import jax
    import jax.numpy as jnp
    import optax

    from rowax._cli.compiled import CompiledModel

    window, initial_rate = settings.window, _EPS * settings.learning_rate
    rate = optax.linear_schedule(initial_rate, initial_rate * _FINAL_RATE_FRACTION, updates)
    tx = rx.optim.rowwise_adagrad(rate, tables=["inputs", "outputs"], eps=_EPS)

    def init(key: jax.Array) -> dict[str, Any]:
        tables = {name: jnp.zeros(shape, jnp.float32) for name in ("inputs", "outputs")}
        return {"params": tables, "optimizer": tx.init(tables), "key": key}

    def compute_loss(tables: dict[str, Any], sentences: rx.Ragged, **noise: Any) -> jax.Array:
        losses = rx.skipgram(
            sentences, **tables, **noise, window=window, num_sampled=settings.negatives
        )
        return losses.values[window:-window].sum()

    def step(state: dict[str, Any], batch: "Batch") -> tuple[dict[str, Any], dict[str, Any]]:
        words, offsets, centres = batch["words"], batch["offsets"], batch["centres"]
        keys = jax.random.split(state["key"], len(words) + 1)

        def update_tables(index: jax.Array, carry: _Carry) -> _Carry:
            tables, opt_state, total = carry
            sentences = rx.Ragged(words[index], offsets[index])
            noise = {"sampler": batch["sampler"], "key": keys[index]}
            loss, grads = rx.value_and_grad(compute_loss)(tables, sentences, **noise)
            table_updates, opt_state = tx.update(grads, opt_state, tables)
            return optax.apply_updates(tables, table_updates), opt_state, total + loss

        step_count = -(-centres // (words.shape[1] - 2 * window))
        carry = state["params"], state["optimizer"], jnp.float32(0)
        tables, opt_state, total = jax.lax.fori_loop(0, step_count, update_tables, carry)
        state = {"params": tables, "optimizer": opt_state, "key": keys[-1]}
        return state, {"loss": total / centres}

    return CompiledModel(init, step)


def generate_predictions(
    run: runs.Run, words: Iterable[str], top: int | None
) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Yield, for each of `words`, the `top` words with the largest cosine similarity."""
    if VECTORS not in run.files:
        raise ValueError(f"{run.path} is unfinished. Pass --resume to finish training.")
    vocabulary, vectors = load_vectors(run.verify_file(VECTORS), encoding="utf-8")
    rows, top = {word: row for row, word in enumerate(vocabulary)}, top or 10
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    for index, word in enumerate(words):
        if word not in rows:
            raise ValueError(
                f"{run.path} has no vector for {format_excerpt(word)}. Pass single words, with "
                "the letter case of the training text. Words rarer than --min-count are omitted."
            )
        cosines = vectors @ vectors[rows[word]]
        top_rows = [row for row in np.argsort(-cosines)[: top + 1] if row != rows[word]][:top]
        nearest = [{"word": vocabulary[row], "similarity": float(cosines[row])} for row in top_rows]
        lines = [f"{vocabulary[row]}\t{cosines[row]:.6f}" for row in top_rows]
        yield {"word": word, "nearest": nearest}, [""] * (index > 0) + lines
