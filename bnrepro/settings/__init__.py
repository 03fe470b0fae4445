"""Every setting of every experiment, declared once. Flags, sweep keys and run.json all come from here."""

from bnrepro.settings.base import Settings
from bnrepro.settings.inception import Execution, InceptionSettings
from bnrepro.settings.mnist import MnistSettings

SETTINGS_BY_COMMAND: dict[str, type[Settings]] = {model.command: model for model in (MnistSettings, InceptionSettings)}

__all__ = ["SETTINGS_BY_COMMAND", "Execution", "InceptionSettings", "MnistSettings", "Settings"]
