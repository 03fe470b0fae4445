"""Against a server of our own, on loopback."""

import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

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


def test_an_archive_with_another_hash_is_never_unpacked(served):
    address, archive, _ = served
    cache_folder().mkdir()
    (cache_folder() / f"{NAME}.tgz").write_bytes(archive)
    with pytest.raises(BadInput, match="MD5"):
        fetch_imagenette(f"{address}/good")
    assert not any(map(Path.is_dir, cache_folder().iterdir()))
