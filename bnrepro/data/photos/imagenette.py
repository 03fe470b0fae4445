"""Fetch Imagenette, fast.ai's ten-class subset of ImageNet, into the user's cache."""

import logging
import shutil
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

from bnrepro.errors import BadInput
from bnrepro.machine import cache_folder
from bnrepro.signals import cleaned_up_at_a_stop

log = logging.getLogger(__name__)

URL = "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-160.tgz"
MD5 = "e793b78cc4c9e9a4ccc0c1155377a412"
NAME = "imagenette2-160"
IMAGENETTE_CLASSES = {
    "n01440764",
    "n02102040",
    "n02979186",
    "n03000684",
    "n03028079",
    "n03394916",
    "n03417042",
    "n03425413",
    "n03445777",
    "n03888257",
}


def fetch_imagenette(url: str = URL, md5: str = MD5, timeout: float = 30) -> Path:
    """Return Imagenette's folder in the cache, after fetching it if it is not there. Raises BadInput on failure."""
    folder = cache_folder() / NAME
    archive = folder.with_suffix(".tgz")
    if folder.is_dir():
        return folder
    try:
        lock = FileLock(folder.with_suffix(".lock"))
        with lock, cleaned_up_at_a_stop(lock.release):
            if not folder.is_dir():  # another run may have fetched it while this one waited
                log.info("Fetching Imagenette (99 MB) into %s. This happens once.", folder)
                _download_and_unpack(url, md5, timeout, archive, folder)
    except (OSError, ValueError, tarfile.TarError) as error:  # pooch's ValueError is a wrong hash
        cause = f"its MD5 is not {md5}" if "hash of downloaded file" in str(error) else error
        raise BadInput(
            f"Cannot fetch Imagenette from {url}: {cause}. Download that file by hand and save it as "
            f"{archive}, or unpack it anywhere and pass the folder as --data."
        ) from None
    return folder


def _download_and_unpack(url: str, md5: str, timeout: float, archive: Path, folder: Path) -> None:
    """Make `folder` appear whole or not at all. If the user has saved the `archive`, that is unpacked instead."""
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    downloader = pooch.HTTPDownloader(timeout=timeout)
    with (
        tempfile.TemporaryDirectory(dir=folder.parent.absolute()) as staging,
        cleaned_up_at_a_stop(lambda: shutil.rmtree(staging)),
    ):
        into = archive.parent if archive.exists() else staging  # a part of a download must not stay
        unpack = pooch.Untar(extract_dir=f"{staging}/unpacked")  # only after the MD5 is checked
        pooch.retrieve(url, f"md5:{md5}", archive.name, into, unpack, downloader)
        Path(staging, "unpacked", NAME).rename(folder)
