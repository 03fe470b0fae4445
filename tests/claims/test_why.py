"""The measures behind the explanations of BN, and the answer that is drawn from the verdicts."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit
from torch import nn

from bnrepro.claims.answer import answer
from bnrepro.claims.catalogue import verify
from bnrepro.claims.why import experiments as why
from bnrepro.data.digits.loading import load_digits
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.mnist.draws import noise_at
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.discovery import find
from tests.helpers import write_run


def test_the_rank_counts_equally_strong_directions():
    assert why.soft_rank(torch.outer(torch.arange(1.0, 6), torch.ones(4))) == pytest.approx(1)
    assert why.soft_rank(torch.eye(5)[:, :3]) == pytest.approx(3)
    assert why.soft_rank(torch.diag(torch.tensor([2.0, 1]))) == pytest.approx(25 / 17)


def test_the_gradients_change_worked_out_on_paper():
    """One input of 1, and logits that are the two weights. The label is class 1, and the step has a rate of 0.5."""
    network = nn.Linear(1, 2, bias=False)
    network.weight.data.zero_()
    loss, change = why.gradient_change(network, torch.ones(1, 1), torch.tensor([1]), lr=0.5)
    assert (loss, change) == pytest.approx((np.log(2), (0.5 - expit(-0.5)) / (0.5 * 0.5)))
    assert not network.weight.any()


def test_a_pinned_network_keeps_its_effective_rate_and_a_free_one_lowers_it(idx):
    def effective_rates(network):
        return [each.value for each in why.self_tuning(load_digits(idx), network, 0, 30) if each.quantity != "accuracy"]

    pinned, free = effective_rates("pinned@10"), effective_rates("bn@10")
    assert pinned == pytest.approx([free[0]] * 3, rel=1e-4) and free[-1] < free[0] / 1.2


def test_slow_noise_glides_between_the_draws_of_quick_noise():
    quick, slow = (MnistSettings(bn=True, noise=1, noise_every=every) for every in (1, 10))
    assert np.array_equal(noise_at(slow, 20), noise_at(quick, 2))
    shifts = [noise_at(quick, step)[:, 1] for step in (2, 3)]
    np.testing.assert_allclose(noise_at(slow, 23)[:, 1], 0.7 * shifts[0] + 0.3 * shifts[1], atol=1e-6)


def write_pair(without_bn, with_bn, **values):
    for seed in range(3):
        for bn, curve in ((False, without_bn), (True, with_bn)):
            accuracy = {step: curve(step) + seed * (1 + bn) / 1000 for step in range(0, 1001, 100)}
            write_run(Path(f"results/runs/{bn}{seed}"), MnistSettings(bn=bn, seed=seed, steps=1000, **values), accuracy)


def test_a_miss_never_reads_as_a_lead():
    """BN's run is half as fast, and ends before it gets there. Counted at its last step, it would tie."""
    write_pair(lambda step: 0.1 + 0.0008 * step, lambda step: 0.1 + 0.0004 * step)
    (judgement,) = verify(find(), ["mnist-faster"])
    assert judgement.reading.estimate == pytest.approx(5 / 9, rel=0.05) and judgement.reading.verdict != "holds"


def the_answer():
    return dict(answer(verify(find())))


@pytest.mark.parametrize(
    ("lead", "opening", "text"),
    [
        (0.05, "BN can end more accurate.", "On MNIST (preset=plain steps=1000), it gains 5.10 points."),
        (-0.05, "BN does not end more accurate.", "On MNIST (preset=plain steps=1000), it loses 4.90 points."),
    ],
)
def test_the_answer_takes_its_words_its_figures_and_its_settings_from_the_logs(lead, opening, text):
    write_pair(lambda step: 0.8 if step else 0.1, lambda step: 0.8 + lead if step else 0.1, preset="plain")
    assert the_answer()[opening] == text


@pytest.mark.parametrize(
    ("arrives", "opening", "share"),
    [
        (100, "BN is faster because it rescales.", "150.0%"),
        (400, "Rescaling once does not explain BN's speed.", "50.0%"),
    ],
)
def test_the_share_that_fixed_keeps_is_of_the_gain_in_log_steps(arrives, opening, share):
    """800 steps without BN and 200 with are two halvings."""
    for seed in range(3):
        for norm, step in (("none", 800), ("batch", 200), ("fixed", arrives)):
            curve = {at: 0.9 + seed / 1000 if at >= step else 0.5 if at else 0.1 for at in (50, *range(0, 1201, 100))}
            settings = MnistSettings(norm=norm, eval_every=100, seed=seed, steps=1200)
            write_run(Path(f"results/runs/{norm}{seed}"), settings, dict(sorted(curve.items())))
    assert share in the_answer()[opening]


def test_without_runs_the_answer_claims_nothing():
    assert set(the_answer().values()) == {"There are no runs to tell.", "There are no runs for this."}
    assert all(opening.endswith("?") for opening in the_answer())


def test_against_a_baseline_that_only_guesses_the_answer_claims_nothing():
    write_pair(lambda step: 0.1, lambda step: 0.75 if step else 0.1)
    assert all(opening.endswith("?") for opening in the_answer())
    assert the_answer()["Does BN end more accurate?"].startswith("The runs cannot tell")
    assert "confirm 0, go against 0" in the_answer()["Was the paper right?"]


@pytest.mark.parametrize(
    ("arrives", "seeds", "opening", "words"),
    [
        (500, 3, "BN needs fewer steps.", "leads by 4 times. That falls short"),
        (4000, 3, "BN does not need fewer steps.", "has no lead"),
        (2000, 3, "BN does not need fewer steps.", "has no lead"),
        (9000, 3, "BN does not need fewer steps.", "has no lead"),
        (500, 1, "Does BN need fewer steps?", "cannot tell"),
    ],
)
def test_the_answer_gives_bn_x5_the_speed_up_of_figure_3(arrives, seeds, opening, words):
    for seed in range(seeds):
        for variant, step, level in (("inception", 2000, 0.8), ("bn-x5", arrives, 0.73)):
            curve = {at: level if at >= step else 0.5 if at else 0.1 for at in range(0, 5001, 500)}
            settings = InceptionSettings(variant=variant, eval_every=500, seed=seed, steps=5000)
            write_run(Path(f"results/runs/{variant}{seed}"), settings, curve, data="imagenette2")
    assert words in the_answer()[opening]
