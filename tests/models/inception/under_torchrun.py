"""The two halves of the torchrun test: `launch`, inside a network namespace of its own, and each process."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

TINY_FLAGS = ["--width", "0.0625", "--image-size", "32", "--batch-size", "4", "--device", "cpu", "--threads", "1"]


def launch(photos):
    set_interface_flags, up = 0x8914, 1
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_interface_flags, struct.pack("16sH22x", b"lo", up))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    subprocess.run([*torchrun, __file__, "process", photos], check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})


def process(photos):
    import torch

    from bnrepro.cli import app
    from bnrepro.models.inception.settings import InceptionSettings
    from bnrepro.models.inception.trainer import InceptionTrainer
    from bnrepro.runs.execution import Execution
    from bnrepro.runs.loop import train

    def save_weights(trainer):
        torch.save(trainer.network.state_dict(), f"weights-{os.environ['RANK']}.pt")

    # First as a script that has joined the processes itself, and then as the command, which has to.
    close, InceptionTrainer.close = InceptionTrainer.close, save_weights
    meeting = Path("meeting").resolve().as_uri()
    torch.distributed.init_process_group("gloo", meeting, world_size=2, rank=int(os.environ["RANK"]))
    settings = InceptionSettings(
        variant="bn-baseline", width=0.0625, image_size=32, batch_size=4, processes=2, staleness=2
    )
    for steps, out in ((6, "whole"), (2, "resumed"), (4, "resumed")):
        train(settings.replace(steps=steps), Path(photos), Path(out), Execution(device="cpu", threads=1))
    torch.distributed.destroy_process_group()
    InceptionTrainer.close = close
    app(
        [
            "imagenet-variant",
            "bn-baseline",
            *TINY_FLAGS,
            "--data",
            photos,
            "--steps",
            "6",
            "--staleness",
            "2",
            "--out",
            "resumed",
        ]
    )


if __name__ == "__main__":
    {"launch": launch, "process": process}[sys.argv[1]](sys.argv[2])
