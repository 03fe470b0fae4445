"""Seconds of the commands that have no peer, on every core."""

import re

from tests.benchmarks.measuring import cost, noted
from tests.helpers import COMMAND, ROOT

COMMANDS = ["plot fig1 --reference", "verify --reference", "report --reference", "check-layer mine:RmsNorm"]


def seconds(folder):
    manual = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    (folder / "mine.py").write_text(re.search(r"# mine.py\n(.*?)```", manual, re.DOTALL)[1])
    cost([*COMMAND, "train-mnist", "--bn", "--steps", 1], folder)  # which compiles the kernels
    for command in COMMANDS:
        yield noted(f"seconds of {command}", cost([*COMMAND, *command.split()], folder).seconds)
