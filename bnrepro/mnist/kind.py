"""train-mnist, as a kind of run."""

from bnrepro.kinds import Kind
from bnrepro.settings import MnistSettings

KIND = Kind(
    MnistSettings,
    "Train the network of Figure 1, or one like it.",
    trains="bnrepro.mnist.train:train_mnist",
    checks="bnrepro.mnist.train:check_run",
    seconds_a_step=0.0002,
    data_help="In place of the bundled MNIST: IDX files, an .npz, a CSV or folders of images.",
)
