import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import rowax as rx
from rowax._src.ops.sampled.samplers import _build_alias_table, draw_bits, scale_to_bound

INT32_MAX = 2**31 - 1
Uniform, LogUniform, Unigram = rx.samplers.Uniform, rx.samplers.LogUniform, rx.samplers.Unigram


def draw_ids(sampler, seed=0):
    ids = np.asarray(sampler.sample(jax.random.key(seed), (500, 1000)))
    assert ids.dtype == np.int32
    assert 0 <= ids.min() <= ids.max() < sampler.num_classes
    return ids.ravel().astype(np.int64)


def assert_distribution(bins, probabilities):
    observed = np.bincount(bins, minlength=len(probabilities))
    expected = len(bins) * np.asarray(probabilities) / np.sum(probabilities)
    assert not observed[expected == 0].any()
    assert stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-4


@pytest.mark.parametrize("name", ["uniform", "log_uniform", "fixed_unigram"])
def test_probabilities_match_tensorflow(golden, name):
    case = golden(f"tf_sampler_{name}")
    if name == "fixed_unigram":
        sampler = Unigram(case["unigrams"], float(case["distortion"]))
    else:
        sampler = {"uniform": Uniform, "log_uniform": LogUniform}[name](case["range_max"])
    expected = case["num_sampled"] * np.exp(sampler.log_prob(case["true_classes"]))
    np.testing.assert_allclose(expected, case["true_expected_count"], rtol=2e-5)
    assert_distribution(draw_ids(sampler), case["derived_class_probs"].astype(float))


@pytest.mark.parametrize("size", [3 * 2**23, 3 * 2**29, INT32_MAX])
def test_uniform_draws_are_even_in_their_high_and_low_bits(size):
    ids = draw_ids(Uniform(size))
    assert_distribution(ids * 192 // size, np.ones(192))
    assert_distribution(ids % 512, np.ones(512))


@pytest.mark.parametrize("size", [3000, 5_000_000, INT32_MAX])
def test_log_uniform_draws_match_the_distribution(size):
    ids = draw_ids(LogUniform(size))
    edges = np.unique(np.geomspace(1, size + 1, 400).round().astype(np.int64))
    assert_distribution(np.searchsorted(edges, ids + 1, "right") - 1, np.diff(np.log(edges)))
    if size > 2**22:
        assert_distribution(ids[ids > 2**21] % 256, np.ones(256))


@pytest.mark.parametrize("size", [1, 2, 4095, 4096, 2**24 + 1, INT32_MAX])
def test_extreme_words_give_the_first_and_the_last_classes(size):
    words = [jnp.array([0, 2**32 - 1], jnp.uint32)] * 4
    for sampler in (Uniform(size), LogUniform(size)):
        assert sampler._draw_ids(words).tolist() == [0, size - 1]


def test_scale_to_bound_is_exact():
    high, low = draw_bits(jax.random.key(0), 2, (1000,))
    for bound in (3, 2**16 + 1, INT32_MAX):
        exact = [
            (h << 32 | x) * bound >> 64 for h, x in zip(high.tolist(), low.tolist(), strict=True)
        ]
        assert scale_to_bound(bound, high, low).tolist() == exact


def test_draws_do_not_depend_on_the_kernels_or_on_vmap():
    keys, sampler = jax.random.split(jax.random.key(0)), Uniform(INT32_MAX)
    with rx.implementation("xla"):
        expected = [sampler.sample(key, 200_003) for key in keys]
    np.testing.assert_array_equal([sampler.sample(key, 200_003) for key in keys], expected)
    np.testing.assert_array_equal(jax.vmap(lambda x: sampler.sample(x, 200_003))(keys), expected)


def test_draws_are_independent_of_their_neighbours_and_of_other_keys():
    first, second = draw_ids(Uniform(16), 0), draw_ids(Uniform(16), 1)
    assert_distribution(16 * first[::2] + first[1::2], np.ones(256))
    assert_distribution(16 * first + second, np.ones(256))
    np.testing.assert_array_equal(first, draw_ids(Uniform(16), 0))


def test_log_prob_is_accurate_at_large_ids():
    ids = np.array([0, 1, 2**12, 2**24 + 1, 2**30, INT32_MAX - 1])
    exact = np.log(np.log1p(1 / (ids + 1.0)) / math.log(2**31))
    np.testing.assert_allclose(LogUniform(INT32_MAX).log_prob(ids), exact, rtol=3e-7)
    np.testing.assert_allclose(Uniform(INT32_MAX).log_prob(ids), -math.log(INT32_MAX), rtol=1e-7)
    with jax.enable_x64():
        np.testing.assert_allclose(LogUniform(INT32_MAX).log_prob(ids), exact, rtol=1e-14)


@pytest.mark.parametrize("seed", range(20))
def test_the_alias_table_preserves_each_mass_exactly(seed, monkeypatch):
    monkeypatch.setattr("rowax._src.ops.sampled.samplers._CHUNK", 1 + seed)
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 60)
    counts = rng.multinomial(size * 4, rng.dirichlet(np.full(size, 10.0 ** rng.integers(-1, 2))))
    masses = counts * 2**30
    thresholds, aliases = _build_alias_table(masses.copy()).astype(np.int64).T
    np.testing.assert_array_equal(
        thresholds + np.bincount(aliases, 2**32 - thresholds, size), masses
    )


@pytest.mark.parametrize("power", [0.75, 0, -0.5])
def test_unigram_never_draws_a_class_without_counts(power):
    counts = np.random.default_rng(0).integers(0, 5, 300) ** 4
    weights = np.where(counts > 0, np.maximum(counts, 1.0) ** power, 0)
    sampler = Unigram(counts, power)
    assert_distribution(draw_ids(sampler), weights)
    probabilities = np.exp(sampler.log_prob(np.arange(300)))
    np.testing.assert_allclose(probabilities, weights / weights.sum(), rtol=1e-5)


def test_unigram_accepts_extreme_counts_without_modifying_them():
    counts = np.array([1e308, 1e308, 1e-300])
    logs = Unigram(counts, power=2).log_prob([0, 1, 2])
    np.testing.assert_allclose(logs, np.array([0, 0, -1216 * math.log(10)]) - math.log(2), 1e-6)
    assert counts.tolist() == [1e308, 1e308, 1e-300]
    assert not draw_ids(Unigram([7])).any()


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([1, -2], r"counts\[1\] is -2"),
        ([np.nan, 1], r"counts\[0\] is nan"),
        ([1, np.inf], r"counts\[1\] is inf"),
        ([0, 0], "all zero"),
        ([], r"shape \(0,\)"),
        ([[1, 2]], r"shape \(1, 2\)"),
    ],
)
def test_invalid_counts_raise(counts, message):
    with pytest.raises(ValueError, match=message):
        Unigram(counts)


def test_other_invalid_arguments_raise():
    for sampler_class in (Uniform, LogUniform):
        for size in (0, -1, 2**31):
            with pytest.raises(ValueError, match=str(size)):
                sampler_class(size)
        with pytest.raises(TypeError):
            sampler_class(2.5)
    with pytest.raises(ValueError, match="power"):
        Unigram([1], np.nan)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(Unigram)(jnp.ones(3))


@pytest.mark.parametrize("sampler", [Uniform(4), LogUniform(4), Unigram([1, 2, 3, 4])], ids=type)
def test_samplers_are_pytrees_that_follow_the_rule_for_ids(sampler):
    key = jax.random.key(0)
    jitted = jax.jit(lambda sampler: sampler.sample(key, (9,)))(sampler)
    np.testing.assert_array_equal(jitted, sampler.sample(key, 9))
    assert sampler.sample(jax.random.PRNGKey(0), ()).shape == ()
    assert sampler.sample(jax.random.key(0, impl="rbg"), (0, 2)).shape == (0, 2)
    assert np.isnan(sampler.log_prob(jnp.array([-1, 3, 4]))).tolist() == [True, False, True]
    with pytest.raises(ValueError, match="id 4"):
        sampler.log_prob([4])
