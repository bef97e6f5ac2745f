import hashlib
import http.server
import io
import socket
import tarfile
import threading
from pathlib import Path

import pytest

from rowax import data

REVIEWS = {
    "train/pos/10_9.txt": "later",
    "train/pos/2_8.txt": '"good\x85film',
    "train/neg/0_1.txt": "bad",
    "train/unsup/0_0.txt": "unlabelled",
    "train/urls_pos.txt": "addresses",
    "test/neg/0_2.txt": "dull",
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a small archive on the loopback address, and counts the requests."""
    compressed = io.BytesIO()
    with tarfile.open(fileobj=compressed, mode="w:gz") as archive:
        for name, text in REVIEWS.items():
            member = tarfile.TarInfo(f"aclImdb/{name}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            http_server.requests += 1
            self.send_response(404 if "missing" in self.path else 200)
            self.end_headers()
            self.wfile.write(compressed.getvalue())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.requests, http_server.sha256 = (
            0,
            hashlib.sha256(compressed.getvalue()).hexdigest(),
        )
        http_server.archive = compressed.getvalue()
        http_server.url = f"http://127.0.0.1:{http_server.server_port}/imdb.tar.gz"
        monkeypatch.setenv("ROWAX_IMDB_URL", http_server.url)
        monkeypatch.setenv("ROWAX_DATA_DIR", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield http_server
        http_server.shutdown()


def test_imdb_is_downloaded_once(server):
    for _ in range(2):
        train, test = map(data.read_labelled, data.download_imdb(sha256=server.sha256))
        assert train.texts.to_pylist() == ["bad", '"good\x85film', "later"]
        assert train.labels.to_pylist() == ["0", "1", "1"] and test.texts.to_pylist() == ["dull"]
    assert server.requests == 1


@pytest.mark.parametrize("format_path", [str, Path.as_uri])
def test_a_copy_on_disk_replaces_the_download(server, tmp_path, monkeypatch, format_path):
    (tmp_path / "my copy.tgz").write_bytes(server.archive)
    monkeypatch.setenv("ROWAX_IMDB_URL", format_path(tmp_path / "my copy.tgz"))
    _, test = data.download_imdb(sha256=server.sha256)
    assert data.read_labelled(test).texts.to_pylist() == ["dull"] and not server.requests


def test_an_unresponsive_server_times_out(tmp_path, monkeypatch):
    monkeypatch.setenv("ROWAX_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("rowax._src.data.samples._TIMEOUT_S", 0.05)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(OSError, match=r"timeout=0\.05"),
    ):
        data.download_imdb(url=f"http://127.0.0.1:{silent.getsockname()[1]}/imdb.tar.gz")


def test_a_failed_download_leaves_nothing(server, tmp_path):
    with pytest.raises(OSError, match=r"could not download .*SHA256 hash .* does not match"):
        data.download_imdb()
    with pytest.raises(OSError, match=r"could not download .*404"):
        data.download_imdb(url=f"{server.url}.missing")
    assert not any(tmp_path.iterdir())


def test_synthetic_reviews_are_seeded_and_their_words_predict_the_class():
    sample = data.synthetic_reviews(400)
    assert (
        sample.texts
        == data.synthetic_reviews(400).texts
        != data.synthetic_reviews(400, seed=1).texts
    )
    labels = sample.label_indices(sample.classes())
    is_positive = ["wonderful" in text for text in sample.texts.to_pylist()]
    assert labels.mean() == 0.5 and labels[is_positive].mean() > 0.8
