"""Write bnrepro/api/keywords.py from the settings models: python scripts/write_keywords.py

Editors read types without running anything, so they cannot see the models' fields through the API's **settings.
"""

import inspect
from pathlib import Path

from bnrepro.lstm.settings import LstmSettings
from bnrepro.settings import Execution, InceptionSettings, MnistSettings
from bnrepro.settings.base import Checked

KEYWORDS = Path(__file__).parents[1] / "bnrepro" / "api" / "keywords.py"
_MODELS: dict[str, list[type[Checked]]] = {
    "MnistKeywords": [MnistSettings],
    "LstmKeywords": [LstmSettings],
    "InceptionKeywords": [InceptionSettings, Execution],
}


def source() -> str:
    lines = ['"""The settings, for editors. scripts/write_keywords.py writes this file."""', ""]
    lines.append("from typing import Literal, TypedDict")
    for name, models in _MODELS.items():
        lines += ["", "", f"class {name}(TypedDict, total=False):"]
        for key, field in (item for model in models for item in model.model_fields.items()):
            hint = inspect.formatannotation(field.annotation).replace("'", '"').replace("typing.", "")
            hint = f"{hint[len('Optional[') : -1]} | None" if hint.startswith("Optional[") else hint
            lines += [] if key in ("variant", "processes", "layer_digest") else [f"    {key}: {hint}"]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    KEYWORDS.write_text(source(), encoding="utf-8", newline="\n")
