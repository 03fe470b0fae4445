"""Against a server of our own, on loopback."""

import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bnrepro.data.photos.image_folder import list_images
from bnrepro.data.photos.imagenette import NAME, fetch_imagenette
from bnrepro.errors import BadInput
from bnrepro.machine import cache_folder


@pytest.fixture
def served(photos, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    buffer, done = io.BytesIO(), threading.Event()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        tar.add(photos, NAME)
    archive = buffer.getvalue()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if self.path == "/missing" else 200)
            self.send_header("Content-Length", str(len(archive)))
            self.end_headers()
            self.wfile.write({"/good": archive, "/wrong": archive[::-1]}.get(self.path, archive[:100]))
            if self.path == "/stalls":
                done.wait(10)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", archive, hashlib.md5(archive).hexdigest()
        done.set()
        server.shutdown()


def test_a_download_is_unpacked_once(served):
    address, _, md5 = served
    folder = fetch_imagenette(f"{address}/good", md5)
    assert list_images(folder).classes == ["blue", "green", "red"]
    assert fetch_imagenette(f"{address}/missing", md5) == folder


@pytest.mark.parametrize("path", ["missing", "wrong", "stalls", "breaks-off"])
def test_a_failed_download_leaves_nothing_and_says_how_to_go_on(served, path):
    address, archive, md5 = served
    with pytest.raises(BadInput, match=f"{address}/{path}.*by hand.*{NAME}.tgz"):
        fetch_imagenette(f"{address}/{path}", md5, timeout=0.5)
    assert [each.name for each in cache_folder().iterdir() if each.suffix != ".lock"] == []
    (cache_folder() / f"{NAME}.tgz").write_bytes(archive)
    assert (fetch_imagenette(f"{address}/missing", md5) / "train").is_dir()


def test_unpacking_needs_no_filter_from_tarfile(served, monkeypatch):
    monkeypatch.delattr(tarfile.TarFile, "extractall")  # before Python 3.11.4 it has none
    address, _, md5 = served
    assert len(list_images(fetch_imagenette(f"{address}/good", md5)).train) == 36


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (f"{NAME}/../../escaped", tarfile.REGTYPE),
        ("{cache}/escaped", tarfile.REGTYPE),
        (f"{NAME}/link", tarfile.SYMTYPE),
        (f"{NAME}/link", tarfile.LNKTYPE),
    ],
)
def test_a_member_that_could_leave_the_folder_is_refused(served, name, kind):
    member = tarfile.TarInfo(name.format(cache=cache_folder()))
    member.type, member.linkname = kind, "../../escaped"
    archive = cache_folder() / f"{NAME}.tgz"
    archive.parent.mkdir()
    with tarfile.open(archive, "w:gz") as tar:
        tar.addfile(member)
    with pytest.raises(BadInput, match="not a plain file or folder inside"):
        fetch_imagenette(f"{served[0]}/missing", hashlib.md5(archive.read_bytes()).hexdigest())
    assert [each for each in cache_folder().iterdir() if each.suffix != ".lock"] == [archive]
