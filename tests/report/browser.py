"""Opens a page in headless Chromium."""

import base64
import io
import os
import shutil
import subprocess
import tempfile
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
from PIL import Image

FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync"


class Page(HTMLParser):
    """The visible text, the tags, the addresses and the pictures of a page."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self._parts = [], [], []
        self.feed(html)
        self.text = " ".join("".join(self._parts).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.addresses += [value for name, value in attrs if name in ("src", "href")]
        self._parts.append(" " * (tag in ("dt", "dd", "td", "br")))

    def handle_data(self, data):
        if "body" in self.tags:
            self._parts.append(data)

    @property
    def pictures(self):
        uris = [address for address in self.addresses if address.startswith("data:image/png;base64,")]
        return [pixels(io.BytesIO(base64.b64decode(uri.partition(",")[2]))) for uri in uris]


def pixels(file):
    with Image.open(file) as image:
        return np.asarray(image.convert("RGB"))


def count(picture, colour):
    return int((picture == colour).all(axis=-1).sum())


def open_in_chromium(path, size="1100,3000"):
    """The page as the browser understood it, and its screenshot."""
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert chromium, "These tests need Chromium: apt-get install chromium"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        shot = Path(scratch, "shot.png")
        command = [chromium, *FLAGS.split(), *["--no-sandbox"] * (os.geteuid() == 0), f"--window-size={size}"]
        command += [
            f"--user-data-dir={scratch}/profile",
            f"--screenshot={shot}",
            "--dump-dom",
            path.absolute().as_uri(),
        ]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
        return Page(done.stdout), pixels(shot)
