import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from bnrepro.claims import verdicts
from bnrepro.claims.catalogue import CLAIMS, verify
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.mnist.settings import MnistSettings
from bnrepro.runs.discovery import find
from bnrepro.runs.evidence import Sample
from tests.helpers import REFERENCE, write_run

RUNS = Path("results/runs")
FIGURE_1 = ("mnist-faster", "mnist-higher", "mnist-stable")


def judge(values, scale, effect, **more):
    return verdicts.judge(verdicts.Test("", None, scale, effect), Sample(np.array(values, float), **more))


def reading(claim, where=()):
    return verify(find(where=where), [claim])[0].reading


def test_a_ratios_interval_is_scipys_on_the_logarithms():
    ratios = [1.5, 2.5, 3, 4]
    expected = stats.ttest_1samp(np.log(ratios), 0).confidence_interval(0.95)
    assert judge(ratios, "ratio", 1).interval == pytest.approx(np.exp(expected))


@pytest.mark.parametrize(
    ("values", "scale", "effect", "verdict"),
    [
        ([2.9, 3, 3.1], "ratio", 2, "holds"),
        ([1.4, 1.5, 1.6], "ratio", 2, "does-not-hold"),
        ([1.5, 2.5, 3], "ratio", 2, "inconclusive"),
        ([3, 3, 3], "ratio", 3, "does-not-hold"),
        ([9, 9], "ratio", 2, "inconclusive"),
        ([1, np.nan, 1], "points", 0, "inconclusive"),
        ([1e-12], "error", 1e-9, "holds"),
        ([1e-12, 1e-3], "error", 1e-9, "does-not-hold"),
        ([np.nan], "error", 1e-9, "does-not-hold"),
    ],
)
def test_the_rule(values, scale, effect, verdict):
    assert judge(values, scale, effect).verdict == verdict


def test_with_no_runs_every_claim_says_what_to_run():
    judgements = [judgement.as_json() for judgement in verify(find())]
    assert len(judgements) == len(CLAIMS)
    assert all(each["verdict"] == "not-run" and each["command"].startswith("bnrepro ") for each in judgements)


def test_every_control_has_a_dashed_id_that_is_unique_within_its_claim():
    for judgement in verify(find()):
        ids = [control.id for control in judgement.claim.controls]
        assert all(re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", control_id) for control_id in ids), judgement.claim.id
        assert len(set(ids)) == len(ids), judgement.claim.id
        assert [control["id"] for control in judgement.as_json()["controls"]] == ids
        assert [judgement.control(control_id).test.id for control_id in ids] == ids


def rising(arrives, top=0.95):
    return {step: top if step >= arrives else 0.5 for step in range(0, 1001, 100)}


def test_a_miss_is_counted_and_marked_but_cannot_win():
    for seed, arrives in enumerate((400, 500, 500, 2000)):
        write_run(RUNS / f"plain{seed}", MnistSettings(seed=seed, steps=1000), rising(arrives))
        write_run(RUNS / f"bn{seed}", MnistSettings(seed=seed, steps=1000, bn=True), rising(100))
    found = reading("mnist-faster")
    assert (found.verdict, found.sample.values.tolist()) == ("holds", [4, 5, 5, 10])
    assert "Without BN (steps=1000) misses 94.0% in 1 run" in found.notes[0]
    assert judge([6, 6.1, 6.2], "ratio", 5, counts_a_miss=True).verdict == "inconclusive"
    assert judge([6], "ratio", 5, counts_a_miss=True).measured == "6x, with a miss"


def test_runs_with_other_settings_are_not_paired_and_unfinished_ones_are_left_out():
    for seed in range(4):
        write_run(RUNS / f"plain{seed}", MnistSettings(seed=seed, steps=1000), rising(500))
        write_run(RUNS / f"other{seed}", MnistSettings(seed=seed, steps=1000, bn=True, lr=1), rising(100))
    assert reading("mnist-faster").verdict == "not-run"
    for seed in range(4):
        write_run(
            RUNS / f"bn{seed}",
            MnistSettings(seed=seed, steps=1000, bn=True),
            rising(100),
            "finished" if seed else "failed",
        )
    found = reading("mnist-faster")
    assert len(found.sample.values) == 3 and "bn0" in found.notes[0]


def test_inception_runs_never_stand_in_for_mnist():
    for seed in range(3):
        for bn, arrives in ((False, 500), (True, 100)):
            settings = InceptionSettings(variant="bn-x5", bn=bn, seed=seed, steps=1000)
            write_run(RUNS / f"{bn}{seed}", settings, rising(arrives), data="photos")
    write_run(RUNS / "x30", InceptionSettings(variant="bn-x30"), rising(100), data="photos")
    write_run(RUNS / "mnist", MnistSettings(bn=True), rising(100))
    assert {reading(claim).verdict for claim in (*FIGURE_1, "folding", "adaptation")} == {"not-run"}


def test_a_predicted_value_holds_inside_its_margin_and_fails_on_either_side():
    predicted = verdicts.Test("", None, "number", 1, ceiling=2)
    found = [
        verdicts.judge(predicted, Sample(np.array([-0.01, 0, 0.01]) + mean)).verdict for mean in (0.5, 1.5, 2, 2.5)
    ]
    assert found == ["does-not-hold", "holds", "inconclusive", "does-not-hold"]


@pytest.mark.parametrize(("seeds", "verdict", "high"), [(3, "inconclusive", 0.71), (6, "does-not-hold", 0.46)])
def test_runs_that_do_not_diverge_get_an_exact_interval(seeds, verdict, high):
    for seed in range(seeds):
        write_run(RUNS / str(seed), InceptionSettings(variant="inception-x5", seed=seed), rising(100), data="photos")
    found = reading("x5-diverges")
    assert (found.verdict, found.interval) == (verdict, pytest.approx((0, high), abs=0.005))


def test_the_gain_lost_to_noise_worked_out_on_paper():
    """Without BN the drift is 2, midway on a log scale between two noises whose steps are 200 and 800."""
    cases = [
        ({}, 800, 4),
        ({"bn": True}, 100, 1),
        ({"bn": True, "noise": 0.5, "noise_every": 1000}, 200, 2),
        ({"bn": True, "noise": 1, "noise_every": 1000}, 800, 8),
    ]
    for seed in range(3):
        for number, (values, arrives, drift) in enumerate(cases):
            write_run(
                RUNS / f"{number}-{seed}",
                MnistSettings(seed=seed, steps=1000, **values),
                rising(arrives),
                drift=[drift],
            )
    assert reading("shift-is-cause").estimate == pytest.approx(2 / 3)  # 400 steps: two of the three doublings


def test_gradient_growth_worked_out_on_paper():
    for seed in range(3):
        folder = write_run(RUNS / str(seed), MnistSettings(bn=True, depth=30, activation="relu", seed=seed), {0: 0.1})
        rows = "".join(f"0,{layer},{1.2**-layer if layer > 1 else 99},0\n" for layer in range(1, 31))
        (folder / "gradients.csv").write_text("step,layer,gradient_norm,saturated\n" + rows)
    assert reading("gradient-growth").estimate == pytest.approx(1.2)


def copy_reference(*sweeps):
    for sweep in sweeps:
        shutil.copytree(REFERENCE / "runs" / sweep, RUNS / sweep)


def swap_logs(first, second):
    for one, other in zip(sorted(RUNS.glob(first)), sorted(RUNS.glob(second)), strict=True):
        records = [(folder / "run.json").read_bytes() for folder in (one, other)]
        one.rename("aside"), other.rename(one), Path("aside").rename(other)
        for folder, record in zip((one, other), records, strict=True):
            (folder / "run.json").write_bytes(record)


@pytest.mark.parametrize(
    ("sweep", "first", "second", "claims"),
    [
        ("fig1", "mnist-bn_*", "mnist-no-bn_*", [*FIGURE_1]),
        ("initialisation", "mnist-bn_*", "mnist-no-bn_*", ["initialisation"]),
        ("batch-size", "mnist-bn_*", "mnist-no-bn_*", ["small-batch"]),
        ("depth", "mnist-bn_*", "mnist-no-bn_*", ["gradient-flow"]),
        ("batch-dependence", "mnist-bn_*", "mnist-no-bn_*", ["batch-dependence"]),
        ("inception", "bn-x5-sigmoid_*", "inception-sigmoid_*", ["sigmoid"]),
    ],
)
def test_swapping_two_networks_logs_turns_the_verdict(sweep, first, second, claims):
    copy_reference(sweep)
    assert {reading(claim).verdict for claim in claims} == {"holds"}
    swap_logs(f"{sweep}/{first}", f"{sweep}/{second}")
    assert {reading(claim).verdict for claim in claims} == {"does-not-hold"}


@pytest.mark.parametrize("network", ["bn", "no-bn"])
def test_one_network_against_itself_on_other_seeds_does_not_hold(network):
    for seed in range(5):
        for sweep, source, bn in (("fig1", seed, False), ("fig1", seed + 5, True)):
            folder = Path(
                shutil.copytree(REFERENCE / "runs" / sweep / f"mnist-{network}_seed-{source}", RUNS / f"{bn}{seed}")
            )
            record = json.loads((folder / "run.json").read_text())
            record["settings"] |= {"bn": bn, "seed": seed}
            (folder / "run.json").write_text(json.dumps(record))
    assert {reading(claim).verdict for claim in FIGURE_1} <= {"inconclusive", "does-not-hold"}


def test_a_missing_shard_is_named_and_leaves_the_claim_open():
    copy_reference("fig1")
    shutil.rmtree(RUNS / "fig1/mnist-bn_seed-3")
    found = reading("mnist-faster")
    assert found.verdict == "inconclusive" and "mnist-bn_seed-3 (missing)" in found.notes[0]
