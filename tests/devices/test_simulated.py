import os
import subprocess
import sys

from tests.helpers import ROOT


def test_the_device_path_on_a_simulated_device():
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "tests/devices/on_a_device.py"]
    environment = os.environ | {"BNREPRO_TEST_DEVICE": "simulated"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout
