import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bnrepro.errors import BadInput
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.models.mnist.settings import MnistSettings

some_settings = st.builds(
    MnistSettings,
    bn=st.booleans(),
    seed=st.integers(0, 2),
    lr=st.sampled_from([0.1, 0.10000001, 1e-7]),
    all_layers=st.booleans(),
    steps=st.integers(1, 2),
)


@given(some_settings, some_settings)
def test_folder_names_differ_just_when_a_setting_other_than_steps_does(first, second):
    assert (first.folder_name() == second.folder_name()) == (first.replace(steps=1) == second.replace(steps=1))


def test_long_names_stay_short_and_distinct():
    odd = dict.fromkeys(["lr", "dropout", "weight_decay", "distortion", "init_gain"], 1 / 3)
    names = {InceptionSettings(variant="bn-x5", width=width, **odd).folder_name() for width in (0.5, 0.75)}
    assert len(names) == 2 and all(len(name) < 140 for name in names)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"steps": 0}, "steps is 0"),
        ({"steps": True}, "steps is True"),
        ({"lr": float("nan")}, "lr is nan"),
        ({"bn": 1}, "bn is 1"),
        ({"bn": True, "batch-size": 1}, "at least 2"),
        ({"noise": 0.5}, "needs --bn"),
        ({"init-sdt": 1}, "Did you mean 'init-std'"),
    ],
)
def test_bad_values_are_named(values, message):
    with pytest.raises(BadInput, match=message):
        MnistSettings.parse(values)


def test_bn_x5_is_bn_baseline_with_exactly_the_seven_changes():
    baseline, x5 = (
        InceptionSettings(variant=name, steps=1, eval_every=1).model_dump() for name in ("bn-baseline", "bn-x5")
    )
    changed = {key for key in baseline if baseline[key] != x5[key]} - {"variant"}
    assert changed == {"lr", "dropout", "weight_decay", "fast_decay", "lrn", "thorough_shuffle", "distortion"}
    assert (x5["lr"] / baseline["lr"], baseline["weight_decay"] / x5["weight_decay"]) == pytest.approx((5, 5))


def test_the_rate_follows_examples_seen():
    slow, fast = InceptionSettings(variant="inception"), InceptionSettings(variant="bn-x5")
    assert slow.learning_rate(30_000, 1) == pytest.approx(0.0015)
    assert fast.learning_rate(5_000, 1) == pytest.approx(0.0075)
    assert fast.replace(processes=4).learning_rate(300, 1) == fast.learning_rate(1200, 1)
    assert fast.learning_rate(149, 1) == pytest.approx(fast.replace(warmup=0).learning_rate(149, 1) / 2)
    full = InceptionSettings(variant="inception", preset="paper")
    assert [full.learning_rate(step, 320) for step in (79, 80)] == pytest.approx([0.0015, 0.0015 * 0.96])


def test_command_line_spells_what_was_changed():
    command = InceptionSettings(variant="bn-x5", seed=2, bn=False, lr=0.01).command_line("my photos")
    flags = ["--no-bn", "--lr", "0.01", "--seed", "2", "--data", "my photos"]
    assert shlex.split(command) == ["bnrepro", "imagenet-variant", "bn-x5", *flags]
