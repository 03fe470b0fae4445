"""The settings, for editors. scripts/write_keywords.py writes this file."""

from typing import Literal, TypedDict


class MnistKeywords(TypedDict, total=False):
    steps: int
    seed: int
    eval_every: int
    preset: Literal["paper", "plain", "tuned"]
    bn: bool
    norm: str
    lr: float
    init_std: float
    batch_size: int
    engine: Literal["fused", "torch"]
    unit: int
    all_layers: bool
    dropout: float
    noise: float
    train_size: int
    holdout: int
    depth: int
    width: int
    activation: Literal["sigmoid", "tanh", "relu"]
    optimizer: Literal["sgd", "momentum", "adagrad", "adam"]
    placement: Literal["before", "after"]
    affine: bool
    classes_per_batch: int
    percentiles: Literal["test", "training"]
    gradients: bool


class LstmKeywords(TypedDict, total=False):
    steps: int
    seed: int
    eval_every: int
    bn: bool
    norm: str
    statistics: Literal["per-step", "shared"]
    lr: float
    batch_size: int
    width: int


class InceptionKeywords(TypedDict, total=False):
    steps: int
    seed: int
    eval_every: int
    preset: Literal["small", "paper"]
    batch_size: int
    bn: bool
    activation: Literal["relu", "sigmoid"]
    lr: float
    dropout: float
    weight_decay: float
    fast_decay: bool
    lrn: bool
    thorough_shuffle: bool
    distortion: float
    init: Literal["xavier", "he"]
    init_gain: float
    warmup: int
    initial_beta: float
    per_activation_bn: bool
    width: float
    image_size: int
    holdout: int
    decay_steps: int
    norm: str
    device: str
    engine: Literal["auto", "fused", "torch"]
    precision: Literal["auto", "fp32", "bf16"]
    workers: int | None
    threads: int | None
