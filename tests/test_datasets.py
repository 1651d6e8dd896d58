"""MNIST: the bundled subset, and the download from a server of our own."""

import hashlib
import http.server
import threading
from functools import partial

import numpy as np
import pytest

from ppl_models.io import datasets


def test_the_subset():
    images, labels = datasets.load_mnist()
    assert (images.shape, images.max(), np.bincount(labels).tolist()) == ((5000, 28, 28), 255, [500] * 10)


def test_the_download_is_checked_and_cached(tmp_path, monkeypatch):
    images, labels = datasets.load_mnist()
    np.savez(tmp_path / "served.npz", x_train=images[:6], y_train=labels[:6], x_test=images[6:8], y_test=labels[6:8])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(
        ("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, cache = f"http://127.0.0.1:{server.server_port}/served.npz", tmp_path / "cache"
        with pytest.raises(OSError, match="Cannot download"):
            datasets.fetch_mnist(cache=cache, url=url + ".gone")
        with pytest.raises(ValueError, match="checksum"):
            datasets.fetch_mnist(cache=cache, url=url)
        assert not cache.exists()
        monkeypatch.setattr(
            datasets, "_MNIST_SHA256", hashlib.sha256((tmp_path / "served.npz").read_bytes()).hexdigest()
        )
        np.testing.assert_equal(datasets.fetch_mnist(cache=cache, url=url), (images[:6], labels[:6]))
        (tmp_path / "served.npz").unlink()
        np.testing.assert_equal(datasets.fetch_mnist("test", cache, url), (images[6:8], labels[6:8]))
        (cache / "mnist.npz").write_bytes(b"cut short")
        with pytest.raises(ValueError, match="Delete it"):
            datasets.fetch_mnist(cache=cache, url=url)
        server.shutdown()
