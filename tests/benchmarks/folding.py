"""How long folding takes beside torch.fx's, and what it gains. As a module, it prints its measurements."""

import json
import sys
import time
from functools import partial

from tests.benchmarks.measuring import cost, in_turns, noted

MODELS = ("resnet18", "efficientnet_b0", "mobilenet_v3_large", "densenet121")


def against_fx(folder):
    measured = json.loads(cost([sys.executable, "-m", __name__], folder, 1).output.splitlines()[-1])
    for name, took in measured.items():
        what = f"folding {name}, {1000 * took['ours']:.0f} ms, against torch.fx's {1000 * took['fx']:.0f}"
        yield noted(what, took["fx"] / took["ours"])
        yield noted("how many times as fast it then predicts two 224-pixel images", took["before"] / took["after"])


def seconds(function, argument):
    began = time.perf_counter()
    function(argument)
    return time.perf_counter() - began


def main():
    import torch
    import torchvision
    from torch.fx.experimental.optimization import fuse

    from bnrepro.batchnorm import fold_batch_norm

    images = torch.randn(2, 3, 224, 224)
    measured = {}
    for name in MODELS:
        model = torchvision.models.get_model(name).eval()
        folded = fold_batch_norm(model)
        folding = in_turns({"ours": partial(seconds, fold_batch_norm, model), "fx": partial(seconds, fuse, model)}, 5)
        with torch.no_grad():
            using = in_turns({"before": partial(seconds, model, images), "after": partial(seconds, folded, images)}, 21)
        measured[name] = folding | using
    print(json.dumps(measured))


if __name__ == "__main__":
    main()
