"""Print a small BN-x5 step's precision and seconds, with its input pipeline. The first release can run this too."""

import sys
import time
from pathlib import Path

from bnrepro.inception.backend import choose_backend
from bnrepro.inception.dataset import open_images
from bnrepro.inception.trainer import InceptionTrainer
from bnrepro.runs.trainer import Team
from bnrepro.settings import Execution, InceptionSettings

WARM_UP, STEPS = 10, 150

if __name__ == "__main__":
    settings = InceptionSettings(variant="bn-x5")
    images, _ = open_images(Path(sys.argv[1]), settings, 1)
    backend = choose_backend(Execution(device="cpu", threads=1), settings)
    trainer = InceptionTrainer(settings, images, backend, Team())
    trainer.advance(0, WARM_UP)
    began = time.perf_counter()
    trainer.advance(WARM_UP, STEPS)
    print(backend.precision, (time.perf_counter() - began) / STEPS)
    trainer.close()
