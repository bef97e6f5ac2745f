import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rowax as rx
from rowax._src.jaxprs import iterate_equations

V, D, B = 12, 4, 6
KEY = jax.random.key(0)
WORDS = rx.Ragged(np.ones((B, D)), [0, 1, 2])
LOSSES = {
    "logit": rx.nce,
    "sigmoid": functools.partial(rx.nce, score="sigmoid"),
    "softmax": rx.sampled_softmax,
}
each_loss = pytest.mark.parametrize("name", LOSSES)
# Objectives are independent of the kernels, so each runs on only one kernel set.
each_path = pytest.mark.parametrize(
    ("kernel_set", "name", "shared"),
    [
        ("auto", "softmax", False),
        ("auto", "logit", True),
        ("xla", "sigmoid", False),
        ("xla", "softmax", True),
    ],
    indirect=["kernel_set"],
)
each_layout = pytest.mark.parametrize("shared", [False, True], ids=["per_example", "shared"])


class CustomSampler(NamedTuple):
    """A user's sampler, which stores its size as a leaf."""

    num_classes: int
    probabilities: jax.Array

    def sample(self, key, shape):
        return jax.random.choice(key, len(self.probabilities), shape, p=self.probabilities)

    def log_prob(self, ids):
        return jnp.log(jnp.asarray(self.probabilities))[ids]


def make_arrays(dtype=np.float32, batch=B):
    rng = np.random.default_rng(0)
    return tuple(jnp.asarray(rng.normal(size=s), dtype) for s in [(batch, D), (V, D), (V,)])


def make_labels(*shape):
    return jnp.asarray(np.random.default_rng(1).integers(0, V, shape), jnp.int32)


def make_loss(name, shared=False, **options):
    options = {"sampler": rx.samplers.LogUniform(V), "key": KEY, "num_sampled": 5} | options
    return lambda arrays, labels: LOSSES[name](
        arrays[0], labels, *arrays[1:], shared=shared, **options
    )


def sum_loss(loss):
    return lambda *arguments: loss(*arguments).loss.sum()


def compute_reference(name, arrays, samples, num_true, sampler, remove_hits):
    x, weight, bias = arrays
    logits = jnp.take_along_axis(x @ weight.T + bias, samples, axis=1)
    scores = jax.nn.log_sigmoid(logits) if name == "sigmoid" else logits
    scores -= math.log(samples.shape[1] - num_true) + sampler.log_prob(samples)
    true, negative = scores[:, :num_true], scores[:, num_true:]
    hits = (samples[:, num_true:, None] == samples[:, None, :num_true]).any(axis=2) & remove_hits
    negative = jnp.where(hits, -jnp.inf, negative)
    if name == "softmax":
        return jax.nn.logsumexp(jnp.hstack([true, negative]), axis=1) - true.mean(axis=1), logits
    return jax.nn.softplus(-true).sum(axis=1) + jax.nn.softplus(negative).sum(axis=1), logits


def assert_close(actual, expected, tolerance=2e-5):
    def check_leaf(left, right):
        left, right = (x.to_dense() if isinstance(x, rx.SparseRows) else x for x in (left, right))
        assert left.shape == right.shape
        np.testing.assert_allclose(np.float64(left), np.float64(right), tolerance, tolerance)

    jax.tree.map(check_leaf, actual, expected, is_leaf=lambda x: isinstance(x, rx.SparseRows))


def check_golden(case, loss, expected):
    def compute_total(arrays):
        result = loss(arrays["x"], weight=arrays["weight"], bias=arrays.get("bias"))
        return result.loss @ case["cotangent"].ravel(), result

    arrays = {name: case[name] for name in ("x", "weight", "bias") if name in case}
    gradients, result = jax.jit(rx.grad(compute_total, has_aux=True))(arrays)
    assert_close(result.loss, expected.ravel())
    assert_close(gradients, {name: case[f"grad_{name}"] for name in arrays})
    return result


@pytest.mark.parametrize(
    "name",
    [
        "uniform",
        "log_uniform",
        "custom_dist",
        "multi_label",
        "sample_weight",
        "no_bias",
        "custom_neg",
        "sparse",
        "large_logits",
        "combined",
    ],
)
def test_paddle_goldens(golden, name):
    case = golden(f"nce_{name}")
    loss = functools.partial(
        LOSSES["sigmoid"],
        labels=case["label"],
        sampler=CustomSampler(int(case["num_total_classes"]), case["derived_class_probs"]),
        negatives=case.get(
            "custom_neg_classes", case["sample_labels"][:, case["label"].shape[1] :]
        ),
        sample_weight=case.get("sample_weight"),
    )
    result = check_golden(case, loss, case["cost"])
    assert_close(jax.nn.sigmoid(result.logits), case["sample_logits"])
    np.testing.assert_array_equal(result.samples, case["sample_labels"])


@pytest.mark.parametrize("hits", ["keep_hits", "remove_hits"])
@pytest.mark.parametrize("name", ["nce", "sampled_softmax", "sampled_softmax_multi_label"])
def test_tensorflow_goldens(golden, name, hits):
    case = golden(f"tf_{name}_{hits}")
    counts = np.ones(len(case["weight"]), np.float32)
    counts[case["labels"]] = case["true_expected_count"]
    counts[case["sampled"]] = case["sampled_expected_count"]
    loss = functools.partial(
        rx.nce if name == "nce" else rx.sampled_softmax,
        labels=case["labels"],
        sampler=CustomSampler(len(counts), counts / len(case["sampled"])),
        negatives=case["sampled"],
        remove_hits=hits == "remove_hits",
    )
    check_golden(case, loss, case["loss"])


@each_path
def test_values_and_gradients_match_the_reference(kernel_set, name, shared):
    arrays, labels, weights = make_arrays(), make_labels(B, 2), jnp.linspace(0, 2, B)
    sampler = rx.samplers.Unigram(np.arange(1, V + 1))

    def compute_actual(arrays, weights):
        loss = make_loss(name, shared, sampler=sampler, remove_hits=True, sample_weight=weights)
        result = loss(arrays, labels)
        return result.loss.sum() + jnp.sin(result.logits).sum(), result

    def compute_expected(arrays, weights):
        loss, logits = compute_reference(name, arrays, result.samples, 2, sampler, True)
        return loss @ weights + jnp.sin(logits).sum(), (loss * weights, logits)

    gradients, result = jax.jit(rx.grad(compute_actual, (0, 1), True, sparse=None))(arrays, weights)
    expected, values = jax.jit(jax.grad(compute_expected, (0, 1), True))(arrays, weights)
    assert [isinstance(x, rx.SparseRows) for x in gradients[0]] == [False, True, True]
    assert_close((gradients, tuple(result[:2])), (expected, values))
    assert_close(jax.jit(jax.grad(compute_actual, (0, 1), True))(arrays, weights)[0], expected)
    np.testing.assert_array_equal(result.samples[:, :2], labels)
    assert (result.samples[:, 2:] == result.samples[0, 2:]).all() == shared


def test_every_copy_of_a_hit_is_removed_and_only_for_its_example():
    zeros, sampler = jnp.zeros((4, D)), rx.samplers.Uniform(4)
    loss = functools.partial(rx.sampled_softmax, zeros[:2], [2, 1], zeros, sampler=sampler)
    assert_close(loss(negatives=[2, 0, 2]).loss, np.log([2, 4]))
    assert_close(loss(negatives=[2, 0, 2], remove_hits=False).loss, np.log([4, 4]))
    assert_close(loss(negatives=[2, 2, 2]).loss, np.log([1, 4]))


def test_negatives_may_outnumber_the_classes():
    zeros, sampler = jnp.zeros((4, D)), rx.samplers.Uniform(4)
    result = rx.nce(zeros[:2], [0, 3], zeros, sampler=sampler, key=KEY, num_sampled=8)
    assert result.samples.shape == (2, 9)
    assert_close(result.loss, np.full(2, math.log(3) + 8 * math.log(1.5)))


@each_loss
def test_finite_for_extreme_logits_and_classes_that_are_never_drawn(name):
    sampler = rx.samplers.Unigram([0, 1] * (V // 2))
    loss = make_loss(name, sampler=sampler, key=None, negatives=np.arange(V), remove_hits=True)
    run_step = jax.jit(jax.value_and_grad(lambda *xs: loss(*xs).loss.max()))
    for size in (0, 200, 1e4, 3e38):
        bias = size * jnp.array([1.0, 1, -1, -1] * 3)
        assert all(
            np.isfinite(x).all()
            for x in jax.tree.leaves(run_step((*make_arrays()[:2], bias), make_labels(B, 2)))
        )


@each_path
def test_an_invalid_traced_label_affects_only_its_example(kernel_set, name, shared):
    arrays, valid = make_arrays(), make_labels(B)
    invalid = valid.at[1].set(V).at[4].set(-1)

    @jax.jit
    @functools.partial(rx.grad, has_aux=True)
    def compute_gradient(arrays, labels, weights):
        result = make_loss(name, shared, sample_weight=weights)(arrays, labels)
        return result.loss.sum(), result

    gradients, result = compute_gradient(arrays, invalid, jnp.ones(B))
    assert np.argwhere(np.isnan(result.loss)).tolist() == [[1], [4]]
    assert np.argwhere(np.isnan(result.logits)).tolist() == [[1, 0], [4, 0]]
    assert_close(gradients, compute_gradient(arrays, valid, (valid == invalid).astype(float))[0])


@each_loss
def test_second_derivatives_are_correct_at_zero(name):
    x, sampler, samples = jnp.zeros((1, D)), rx.samplers.Uniform(V), jnp.arange(V + 1)[None] % V
    loss = sum_loss(
        make_loss(name, sampler=sampler, key=None, negatives=samples[0, 1:], remove_hits=True)
    )
    compute_actual = jax.hessian(lambda bias: loss((x, make_arrays()[1], bias), samples[:, 0]))
    compute_expected = jax.hessian(
        lambda bias: compute_reference(
            name, (x, make_arrays()[1], bias), samples, 1, sampler, True
        )[0][0]
    )
    assert_close(
        *jax.jit(lambda bias: (compute_actual(bias), compute_expected(bias)))(jnp.zeros(V))
    )


def test_an_invalid_traced_negative_gives_nan():
    loss = make_loss("softmax", key=None, negatives=make_labels(B, 3).at[2, 1].set(V + 5))
    assert np.flatnonzero(np.isnan(loss(make_arrays(), make_labels(B)).loss)).tolist() == [2]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": [0] * 5}, ValueError, "size 6, but labels has batch size 5"),
        ({"sample_weight": np.ones(7)}, ValueError, "size 6, but sample_weight has batch size 7"),
        ({"sample_weight": np.ones((B, 2))}, ValueError, "sample_weight must be"),
        ({"x": np.ones((B, 3))}, ValueError, "width 3, but weight has width 4"),
        ({"x": np.ones(D)}, ValueError, "x must be"),
        ({"bias": np.ones(11)}, ValueError, "11 rows, but weight has 12"),
        ({"bias": np.ones((V, 2))}, ValueError, "bias must be"),
        ({"sampler": rx.samplers.Uniform(13)}, ValueError, "is 13, but weight has 12"),
        ({"sampler": "uniform"}, TypeError, "sampler must have"),
        ({"labels": [0, 1, 2, 3, 4, V]}, ValueError, "id 12"),
        ({"labels": np.full(B, 2**32)}, ValueError, "4294967296"),
        ({"labels": np.zeros(B)}, TypeError, "labels must be integers"),
        ({"labels": np.zeros((B, 0), int)}, ValueError, "T >= 1"),
        ({"key": None}, ValueError, "exactly one"),
        ({"negatives": [1]}, ValueError, "exactly one"),
        ({"key": None, "negatives": [1, -1]}, ValueError, "id -1"),
        ({"key": None, "negatives": []}, ValueError, "k >= 1"),
        ({"key": None, "negatives": [[1]] * 2}, ValueError, "negatives has batch size 2"),
        ({"key": None, "negatives": [[1]] * B, "shared": True}, ValueError, "shared=True"),
        ({"num_sampled": 0}, ValueError, "at least 1"),
        ({"temperature": 0}, ValueError, "must be positive"),
        ({"temperature": np.ones(B)}, ValueError, "must be a scalar"),
        ({"labels": rx.Ragged([1], [0, 1])}, TypeError, "only where x is one"),
        (
            {"x": WORDS, "labels": rx.Ragged([1], [0, 1])},
            ValueError,
            "2 sequences, but labels has 1",
        ),
        (
            {"x": WORDS, "labels": rx.Ragged([1] * 3, [0, 1, 3])},
            ValueError,
            "1 has 1 rows in x, but 2",
        ),
        ({"score": "tanh"}, ValueError, "tanh"),
    ],
)
def test_invalid_arguments_raise(change, error, message):
    arguments = dict(zip(("x", "weight", "bias"), make_arrays(), strict=True))
    arguments |= {"labels": make_labels(B), "sampler": rx.samplers.Uniform(V), "key": KEY}
    with pytest.raises(error, match=message):
        rx.nce(**arguments | change)


@each_layout
def test_vmap_scan_and_remat_stay_sparse(shared):
    (x, weight, bias), keys = make_arrays(batch=2 * B), jax.random.split(KEY)
    steps = (x.reshape(2, B, D), make_labels(2, B), keys)

    def compute_one_loss(tables, run_step):
        return make_loss("softmax", shared, key=run_step[2])(
            (run_step[0], *tables), run_step[1]
        ).loss.sum()

    def compute_loop_loss(tables):
        return sum(compute_one_loss(tables, [part[n] for part in steps]) for n in range(2))

    expected = jax.jit(jax.value_and_grad(compute_loop_loss))((weight, bias))
    for total in (
        lambda tables: jax.vmap(compute_one_loss, (None, 0))(tables, steps).sum(),
        lambda tables: jax.lax.map(
            lambda run_step: jax.remat(compute_one_loss)(tables, run_step), steps
        ).sum(),
    ):
        assert_close(
            jax.jit(rx.value_and_grad(total, sparse=(True, True)))((weight, bias)), expected
        )


@pytest.mark.parametrize(
    ("shared", "dtype", "tolerance"), [(True, "bfloat16", 2e-2), (False, "float64", 1e-12)]
)
def test_other_dtypes(kernel_set, shared, dtype, tolerance):
    with jax.enable_x64():
        arrays, labels, loss = (
            make_arrays(jnp.dtype(dtype)),
            make_labels(B),
            make_loss("logit", shared),
        )
        result, gradients = jax.jit(lambda *xs: (loss(*xs), rx.grad(sum_loss(loss))(*xs)))(
            arrays, labels
        )
        options = (result.samples, 1, rx.samplers.LogUniform(V), False)
        exact = jax.jit(
            jax.value_and_grad(lambda xs: compute_reference("logit", xs, *options)[0].sum())
        )
        assert_close(
            (result.loss.sum(), gradients), exact(tuple(map(np.float64, arrays))), tolerance
        )
    assert result.loss.dtype == jnp.promote_types(dtype, jnp.float32)
    assert {x.dtype.name for x in gradients} == {dtype}


@each_layout
def test_empty_batches(kernel_set, shared):
    arrays, loss = make_arrays(batch=0), make_loss("softmax", shared)
    assert [x.shape for x in loss(arrays, [])] == [(0,), (0, 6), (0, 6)]
    assert_close(rx.grad(sum_loss(loss))(arrays, []), tuple(map(jnp.zeros_like, arrays)))


@pytest.mark.parametrize(
    ("shared", "make_sampler"),
    [(True, rx.samplers.LogUniform), (False, lambda size: rx.samplers.Unigram([1] * size))],
)
def test_a_step_exports_for_every_platform_with_a_symbolic_batch(shared, make_sampler):
    loss, tx = sum_loss(make_loss("softmax", shared, sampler=make_sampler(V))), rx.optim.sgd(0.1)

    @jax.jit
    def run_step(tables, x, labels):
        gradients = rx.grad(lambda tables: loss((x, *tables), labels))(tables)
        return optax.apply_updates(tables, tx.update(gradients, tx.init(tables))[0])

    x, *tables = make_arrays()
    specs = jax.export.symbolic_args_specs((tables, x, make_labels(B)), (None, "b, _", "b"))
    exported = jax.export.export(run_step, platforms=["cpu", "cuda", "tpu"])(*specs)
    restored = jax.export.deserialize(exported.serialize())
    assert_close(restored.call(tables, x, make_labels(B)), run_step(tables, x, make_labels(B)))


@each_layout
def test_no_array_has_a_row_for_each_sample(shared):
    arrays = (jnp.ones((64, 32)), jnp.ones((V, 32)), jnp.ones(V))
    traced = jax.make_jaxpr(rx.grad(sum_loss(make_loss("logit", shared))))(arrays, make_labels(64))
    sizes = [x.aval.size for equation in iterate_equations(traced) for x in equation.outvars]
    assert max(sizes) < 2 * 64 * 32


def test_a_users_sampler_passes_through_jit():
    sampler = CustomSampler(V, jnp.eye(V)[3])
    result = jax.jit(
        lambda custom: make_loss("logit", sampler=custom)(make_arrays(), make_labels(B))
    )(sampler)
    assert (result.samples[:, 1:] == 3).all()


def list_row_ids(gradient):
    return sorted({int(x) for x in gradient.coalesce().ids} - {V})


@pytest.mark.default_flags
@pytest.mark.parametrize(
    ("name", "shared", "padding"),
    [("softmax", False, 0), ("softmax", True, -1), ("sigmoid", False, -1), ("logit", True, 0)],
)
def test_padding_is_excluded_with_cosines_and_a_temperature(name, shared, padding):
    (x, weight, bias), sampler = make_arrays(batch=3), rx.samplers.LogUniform(V)
    labels = np.int32([[1, 2], [padding, padding], [padding, 3]])
    negatives = np.int32([[4, padding, 5], [6, 7, 8], [3, 9, 9]])
    negative_ids = negatives[0] if shared else negatives
    params = x.at[1].set(np.nan), weight, bias, jnp.float32(0.3)

    def compute_actual(params):
        options = {"padding_idx": padding, "temperature": params[3], "normalize": True}
        options |= {"sample_weight": np.float32([1, np.nan, 1]), "remove_hits": True}
        result = make_loss(name, key=None, negatives=negative_ids, **options)(params[:3], labels)
        return result.loss.sum(), result

    def compute_one_loss(params, example):
        x, weight = (
            a / jnp.linalg.norm(a, axis=1, keepdims=True)
            for a in (params[0][example][None], params[1])
        )
        true, noise = (
            ids[ids != padding] for ids in (labels[example], negatives[0 if shared else example])
        )
        # The correction still counts all three draws.
        scaled = CustomSampler(V, jnp.exp(sampler.log_prob(np.arange(V))) * 3 / len(noise))
        arrays = x / params[3], weight, params[2] / params[3]
        return compute_reference(name, arrays, np.r_[true, noise][None], len(true), scaled, True)[
            0
        ][0]

    (total, result), gradients = jax.jit(rx.value_and_grad(compute_actual, has_aux=True))(params)
    assert_close(
        (total, gradients),
        jax.jit(jax.value_and_grad(lambda p: compute_one_loss(p, 0) + compute_one_loss(p, 2)))(
            params
        ),
    )
    assert result.loss[1] == 0 and not result.logits[1].any()
    cosine = x[0] @ weight[1] / np.linalg.norm(x[0]) / np.linalg.norm(weight[1])
    assert_close(result.logits[0, 0], cosine + bias[1])
    assert (
        list_row_ids(gradients[1])
        == list_row_ids(gradients[2])
        == [1, 2, 3, 4, 5] + [9] * (not shared)
    )


@each_layout
def test_a_batch_of_padding_lists_no_row_and_zeros_have_cosines(shared):
    loss = sum_loss(make_loss("softmax", shared, padding_idx=0, normalize=True))
    run_step = jax.jit(rx.value_and_grad(loss))
    value, gradients = run_step(make_arrays(), np.zeros(B, np.int32))
    assert value == 0 and list_row_ids(gradients[1]) == list_row_ids(gradients[2]) == []
    value, gradients = run_step(tuple(map(jnp.zeros_like, make_arrays())), np.ones(B, np.int32))
    assert np.isfinite([value, gradients[0].sum(), gradients[1].to_dense().sum()]).all()


@each_layout
def test_each_row_of_a_ragged_is_an_example(shared):
    (x, *tables), labels, offsets = make_arrays(), make_labels(B), np.int32([0, 3, 3, 4])
    negatives = np.int32([7, 8]) if shared else np.arange(2 * B, dtype=np.int32).reshape(B, 2)
    weights = np.float32([1, 2, 3, 4])

    @jax.jit
    @functools.partial(rx.grad, has_aux=True)
    def compute_packed(arrays, label_offsets):
        options = {"negatives": negatives, "sample_weight": rx.Ragged(weights, offsets)}
        targets = rx.Ragged(jnp.append(labels[:4], jnp.full(4, 99)), label_offsets)
        result = make_loss("softmax", key=None, **options)(
            (rx.Ragged(arrays[0], offsets), *arrays[1:]), targets
        )
        return result.loss.values.sum(), result

    def compute_dense(arrays):
        options = {"negatives": negatives[:4], "sample_weight": weights}
        result = make_loss("softmax", key=None, **options)((arrays[0][:4], *arrays[1:]), labels[:4])
        return result.loss.sum(), result

    arrays = (x.at[4:].set(np.nan), *tables)
    gradients, result = compute_packed(arrays, offsets)
    expected, values = jax.jit(rx.grad(compute_dense, has_aux=True))(arrays)
    assert_close((gradients, [part.values[:4] for part in result]), (expected, list(values)))
    assert list_row_ids(gradients[1]) == list_row_ids(expected[1])
    assert not any(part.values[4:].any() for part in result)
    assert np.isnan(compute_packed(arrays, np.int32([0, 2, 3, 4]))[1].loss.values).all()
