"""A real S3 server on loopback, for tests and benchmarks.

with Minio() as minio:
    store = open_store(minio.url("run"), minio.storage_options)
"""

import http.client
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

BUCKET = "rayresume"


def find_minio():
    """The server's binary, or None."""
    return shutil.which(Path(__file__).parents[1] / ".tools/bin/minio") or shutil.which("minio")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Minio:
    """Serves from the start of a `with` block to its end, which also removes the data."""

    def __init__(self):
        self.port = free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.key, self.secret = "id" + secrets.token_hex(8), secrets.token_hex(16)
        self.storage_options = {"endpoint_url": self.endpoint, "key": self.key, "secret": self.secret}
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._process = None

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="minio-"))
        (self._folder / "data" / BUCKET).mkdir(parents=True)
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    @property
    def pid(self):
        return self._process.pid

    def url(self, name="run"):
        """A new, empty folder in the bucket, at each call."""
        return f"s3://{BUCKET}/{secrets.token_hex(4)}/{name}"

    def start(self):
        """Serve, on the same port and data as before. Does nothing if the server is up."""
        if self._process is not None:
            return
        binary = find_minio()
        if binary is None:
            raise FileNotFoundError("No minio in .tools/bin or on PATH: `make test` installs it.")
        command = [binary, "server", self._folder / "data", "--quiet", "--certs-dir", self._folder / "certs"]
        command += ["--address", f"127.0.0.1:{self.port}", "--console-address", f"127.0.0.1:{free_port()}"]
        env = {
            "HOME": str(self._folder),
            "PATH": os.defpath,
            "MINIO_ROOT_USER": self.key,
            "MINIO_ROOT_PASSWORD": self.secret,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CI_CD": "on",  # Accept a folder on the root disk.
        }
        log = self._folder / "log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        deadline = time.monotonic() + 120
        while not self._ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"MinIO did not start:\n{log.read_text()}")
            time.sleep(0.05)

    def stop(self):
        """Kill the server, as a power cut would."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def freeze(self):
        """Accept connections and answer nothing."""
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def _ready(self):
        with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)) as connection:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        return False
