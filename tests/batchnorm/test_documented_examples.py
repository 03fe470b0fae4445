import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "batchnorm.md"


@pytest.mark.filterwarnings("error::bnrepro.batchnorm.BatchNormWarning")
def test_the_examples_run_and_their_own_assertions_hold(capsys):
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), {})
    printed = capsys.readouterr().out
    assert "dx is wrong" in printed
