# Each name is imported when it is first used.
from . import batchnorm as batchnorm
from .api.checking import check_layer as check_layer
from .api.reading import plot as plot
from .api.reading import verify as verify
from .api.reading import write_report as write_report
from .api.runs import load_runs as load_runs
from .api.sweeps import reproduce as reproduce
from .api.sweeps import run_experiment as run_experiment
from .api.sweeps import run_race as run_race
from .api.sweeps import run_sweep as run_sweep
from .api.training import evaluate as evaluate
from .api.training import track_activations as track_activations
from .api.training import train_inception as train_inception
from .api.training import train_lstm as train_lstm
from .api.training import train_mnist as train_mnist
from .data.digits.loading import load_digits as load_digits
from .errors import BadInput as BadInput
from .errors import BnreproError as BnreproError
from .runs.compare import compare as compare
from .yours.diagnosing.diagnosis import diagnose as diagnose
from .yours.tracker import track as track

__version__: str
