"""Where and how the loop has a run computed. None of it changes what the run is."""

from typing import Literal

from pydantic import Field

from bnrepro.settings import Checked


class Execution(Checked):
    """The device, engine, precision and threads of a run.

    They are recorded, but may change when a run resumes. A kind of run says which of them it takes.
    """

    device: str = Field(
        default="auto",
        pattern=r"^(auto|cpu|mps|cuda(:[0-9]+)?)$",
        description="cpu, cuda, cuda:N or mps. auto takes a GPU that works, but the fused engine before mps.",
    )
    engine: Literal["auto", "fused", "torch"] = Field(
        default="auto", description="auto takes the fused CPU kernels where they apply: the small preset at batch 32."
    )
    precision: Literal["auto", "fp32", "bf16"] = Field(
        default="auto", description="auto takes bf16 where the hardware has it."
    )
    workers: int | None = Field(
        default=None, ge=0, le=256, description="Threads that decode images. Default: one a core."
    )
    threads: int | None = Field(
        default=None, gt=0, le=1024, description="Threads for torch. Default: this run's share of the cores."
    )


AUTOMATIC = Execution()
