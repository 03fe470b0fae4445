"""Make the bundled MNIST from the four official IDX files, unpacked: python scripts/pack_mnist.py FOLDER"""

import hashlib
import sys
from pathlib import Path

import numpy as np

from bnrepro.data.digits.loading import BUNDLED, load_digits

OFFICIAL_MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}


def pack(folder: Path) -> None:
    """Write the bundled file from the IDX files in the folder. Exit unless they are the official ones."""
    for name, md5 in OFFICIAL_MD5.items():
        path = folder / name
        if not path.is_file() or hashlib.md5(path.read_bytes()).hexdigest() != md5:
            sys.exit(f"{path} must be the official file, unpacked, with the MD5 {md5}.")
    digits = load_digits(folder)
    np.savez_compressed(
        BUNDLED,
        train_bits=digits.train.bits,
        train_labels=digits.train.labels,
        test_bits=digits.test.bits,
        test_labels=digits.test.labels,
    )
    print(f"Wrote {BUNDLED}, with the fingerprint {digits.fingerprint}.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    pack(Path(sys.argv[1]))
