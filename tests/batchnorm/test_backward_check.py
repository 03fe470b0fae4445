from functools import partial

import numpy as np
import pytest

from bnrepro.batchnorm import check_backward


def forward(x, gamma, beta, eps=1e-5, ddof=0):
    mu, var = x.mean(0), x.var(0, ddof=ddof)
    x_hat = (x - mu) / np.sqrt(var + eps)
    return gamma * x_hat + beta, (x, x_hat, mu, var + eps, gamma)


def chain_rule(through_mean=1, through_variance=1, use_gamma=True, power=-1.5, extra_eps=0):
    """Section 3's six equations as printed, with room for errors."""

    def backward(dy, cache):
        x, x_hat, mu, var, gamma = cache
        m, var = len(x), var + extra_eps
        dx_hat = dy * gamma if use_gamma else dy
        dvar = (dx_hat * (x - mu) * -0.5 * var**power).sum(0)
        dmu = (-dx_hat / np.sqrt(var)).sum(0) + dvar * (-2 * (x - mu)).sum(0) / m
        dx = dx_hat / np.sqrt(var) + through_variance * dvar * 2 * (x - mu) / m + through_mean * dmu / m
        return dx, (dy * x_hat).sum(0), dy.sum(0)

    return backward


def test_the_papers_chain_rule_passes():
    result = check_backward(forward, chain_rule())
    assert result and result.ok and max(result.errors.values()) < 1e-8
    assert str(result).count("is right") == 3


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ({"through_mean": 0}, "the mean as a constant"),
        ({"through_variance": 0}, "the variance as a constant"),
        ({"through_mean": 0, "through_variance": 0}, "the mean and the variance as constants"),
        ({"through_mean": -1}, "mean has the wrong sign"),
        ({"through_variance": 0.5}, "lacks the 2"),
        ({"use_gamma": False}, "gamma is missing"),
        ({"power": -0.5}, "power -1/2"),
        ({"extra_eps": 1e-3}, "an eps that differs"),
        ({"through_mean": 0.37}, "none of the common errors"),
    ],
)
def test_errors_in_dx_are_recognised(error, words):
    result = check_backward(forward, chain_rule(**error))
    assert not result and list(result.wrong) == ["dx"] and words in str(result)


@pytest.mark.parametrize(
    ("spoil", "wrong", "words"),
    [
        (lambda dy, x, dx, dgamma, dbeta: (dx, dbeta, dgamma), ["dgamma", "dbeta"], "in that order"),
        (lambda dy, x, dx, dgamma, dbeta: (dx, (dy * x).sum(0), dbeta), ["dgamma"], "weighs dy by x,"),
        (lambda dy, x, dx, dgamma, dbeta: (dx, dgamma, dy.mean(0)), ["dbeta"], "do not average"),
        (lambda dy, x, dx, dgamma, dbeta: (dx, dgamma, dy.sum(1)), ["dbeta"], "shape is (7,)"),
        (lambda dy, x, dx, dgamma, dbeta: (None, dgamma[None], dbeta), ["dx"], "None"),
    ],
)
def test_other_errors_are_recognised(spoil, wrong, words):
    result = check_backward(forward, lambda dy, cache: spoil(dy, cache[0], *chain_rule()(dy, cache)))
    assert list(result.wrong) == wrong and words in str(result)


def test_a_forward_that_is_not_bn_is_named():
    assert "m - 1" in check_backward(lambda *args: forward(*args, ddof=1), chain_rule()).wrong["forward"]


def test_a_missing_or_misplaced_eps_is_named():
    def outside_the_root(x, gamma, beta):
        return gamma * (x - x.mean(0)) / (x.std(0) + 1e-8) + beta, forward(x, gamma, beta, 0)[1]

    assert "no eps" in check_backward(lambda *args: forward(*args, eps=0), chain_rule()).wrong["forward"]
    assert "square root" in check_backward(outside_the_root, chain_rule()).wrong["forward"]
    assert all(check_backward(partial(forward, eps=eps), chain_rule()) for eps in (1e-12, 1e-8, 1e-3))


def with_modes(keeps=0.9, spread=np.var, test_mode="test", root=lambda var: np.sqrt(var + 1e-5)):
    def layer(x, gamma, beta, bn_param):
        mean, var = bn_param.get("mean", 0), bn_param.get("var", 1)
        if bn_param["mode"] == test_mode:
            return gamma * (x - mean) / root(var) + beta, None
        bn_param.update(mean=keeps * mean + (1 - keeps) * x.mean(0), var=keeps * var + (1 - keeps) * spread(x, 0))
        return forward(x, gamma, beta)

    return layer


@pytest.mark.parametrize(
    "fault",
    [
        {"keeps": 1},
        {"spread": np.std},
        {"test_mode": None},
        {"root": np.sqrt},
        {"root": lambda var: np.sqrt(var) + 1e-5},
    ],
)
def test_a_wrong_test_mode_is_named(fault):
    assert list(check_backward(with_modes(**fault), chain_rule()).wrong) == ["test mode"]


@pytest.mark.parametrize("keeps", [0, 0.9, 0.997])
def test_a_right_test_mode_passes_at_any_momentum(keeps):
    assert check_backward(with_modes(keeps), chain_rule())


def test_the_output_says_whether_the_test_mode_was_checked():
    checked, unchecked = check_backward(with_modes(), chain_rule()), check_backward(forward, chain_rule())
    assert checked and "Not checked" not in str(checked)
    assert unchecked and "Not checked" in str(unchecked)


def test_a_fourth_argument_and_overwritten_inputs():
    def with_options(x, gamma, beta, bn_param):
        assert bn_param["mode"] == "train"
        x -= x.mean(0)
        return forward(x, gamma, beta)

    assert check_backward(with_options, chain_rule())
    assert check_backward(lambda x, gamma, beta, eps: forward(x, gamma, beta, eps), chain_rule())


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (lambda x, gamma, beta: x, chain_rule(), r"must return \(y, cache\)"),
        (lambda x: x, chain_rule(), "takes other arguments"),
        (forward, lambda dy, cache: dy, r"must return \(dx, dgamma, dbeta\)"),
        (lambda x, gamma, beta: (x.astype("f4"), None), chain_rule(), "float32"),
        (None, None, "function itself"),
    ],
)
def test_other_conventions_are_refused(first, second, words):
    with pytest.raises(ValueError, match=words):
        check_backward(first, second)
