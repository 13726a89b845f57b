"""A stand-in, on loopback, for the clouds' metadata services."""

import contextlib
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

WATCHER = [sys.executable, str(Path(__file__).parents[2] / "cluster/spot_notice.py")]


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        asked = self.path == "/latest/api/token" and self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
        self.answer(200 if asked else 400, "session")

    def do_GET(self):
        self.server.looks += 1
        notice = self.server.looks > self.server.quiet_looks
        if self.server.looks == 1:
            self.close_connection = True  # with no answer at all
        elif self.path == "/latest/meta-data/spot/instance-action":
            code = 401 if self.headers["X-aws-ec2-metadata-token"] != "session" else 200 if notice else 404
            self.answer(code, '{"action": "terminate", "time": "2030-01-01T00:00:00Z"}')
        elif self.path == "/computeMetadata/v1/instance/preempted":
            self.answer(200 if self.headers["Metadata-Flavor"] == "Google" else 403, "TRUE" if notice else "FALSE")

    def answer(self, code, text):
        self.send_response(code)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def spot_notice(cloud, address, quiet_looks=3):
    """The watcher's command, and a server that gives it notice after some looks."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.looks, server.quiet_looks = 0, quiet_looks
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        flags = [f"--address={address}", f"--metadata=http://127.0.0.1:{server.server_port}", "--interval=0.01"]
        try:
            yield [*WATCHER, cloud, *flags], server
        finally:
            server.shutdown()
