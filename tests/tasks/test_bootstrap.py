import numpy as np
import pytest
import scipy.stats

from bertjax.tasks import outcomes


def test_intervals_agree_with_scipys_percentile_bootstrap():
    generator = np.random.default_rng(0)
    gold = generator.normal(size=80)
    predicted = gold + generator.normal(size=80)

    def pearson(first, second, axis):
        return scipy.stats.pearsonr(first, second, axis=axis).statistic

    expected = scipy.stats.bootstrap((gold, predicted), pearson, paired=True, method="percentile", rng=generator)
    found = outcomes.bootstrap_intervals(outcomes.Numbers(gold, predicted))
    assert found["pearson"] == pytest.approx(tuple(expected.confidence_interval), abs=0.01)


def test_an_accuracys_interval_is_the_binomial_one():
    right = np.arange(1000) < 800
    expected = np.array(scipy.stats.binom.interval(0.95, 1000, 0.8)) / 1000
    assert outcomes.bootstrap_intervals(outcomes.Means({"accuracy": right}))["accuracy"] == pytest.approx(
        expected, abs=0.003
    )
