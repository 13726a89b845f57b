"""A real Ray cluster on loopback: `ray start` nodes with token authentication, and an autoscaler."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
from ray.autoscaler.node_provider import NodeProvider

from tests.gate import until
from tests.minio import free_port

ROOT = Path(__file__).parents[2]
WORKER = {"CPU": 2, "GPU": 2, "accelerator_type:L4": 1}

# `ray start --address` needs the setting that also trades 127.0.0.1 for the machine's address, and with any other
# address Ray listens on all interfaces. So the command gets that setting, and 127.0.0.1 as the machine's address.
RAY_ON_LOOPBACK = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER, services.get_node_ip_address = True, lambda address=None: "127.0.0.1"
main()
"""


class Provider(NodeProvider):
    """A cloud that only notes which machines it is asked for. The test starts them, when it chooses."""

    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        self.nodes = {"head": {"ray-node-type": "head", "ray-user-node-type": "head", "ray-node-status": "up-to-date"}}

    def create_node(self, node_config, tags, count):
        self.nodes |= {secrets.token_hex(4): tags for _ in range(count)}
        Path(self.provider_config["orders"], tags["ray-user-node-type"]).touch()

    def non_terminated_nodes(self, tag_filters):
        return [node for node, tags in list(self.nodes.items()) if tag_filters.items() <= tags.items()]

    def node_tags(self, node_id):
        return self.nodes[node_id]

    def internal_ip(self, node_id):
        return "127.0.0.1" if node_id == "head" else "127.0.0.2"

    def terminate_node(self, node_id):
        del self.nodes[node_id]


class Cluster:
    """The head offers neither CPUs nor GPUs. Leaving the `with` block kills the processes that it started."""

    def __init__(self, env):
        self.folder = Path(tempfile.mkdtemp(prefix="ray-"))  # short, because it holds sockets
        self.address, self.dashboard_port, self.metrics_port = f"127.0.0.1:{free_port()}", free_port(), free_port()
        self._token, self._nodes = secrets.token_hex(32), []
        (self.folder / "token").write_text(self._token)
        (self.folder / "nvidia-smi").write_text("#!/bin/sh\necho 8192; echo 8192\n")  # MiB, of each fake GPU
        (self.folder / "nvidia-smi").chmod(0o755)
        nowhere = f"http://127.0.0.1:{free_port()}"
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        self.env = (
            inherited
            | env
            | {
                "HOME": str(self.folder),
                "PATH": os.pathsep.join([str(self.folder), str(Path(sys.executable).parent), os.environ["PATH"]]),
                "PYTHONPATH": str(ROOT),
                "RAY_TMPDIR": str(self.folder),
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN_PATH": str(self.folder / "token"),
                "RAY_metrics_report_interval_ms": "500",
                # A busy machine must not look like a dead node.
                "RAY_raylet_start_wait_time_s": "300",
                "RAY_worker_register_timeout_seconds": "300",
                "RAY_health_check_timeout_ms": "60000",
                "RAY_agent_register_timeout_ms": "300000",
                "AUTOSCALER_UPDATE_INTERVAL_S": "1",
                "AUTOSCALER_METRIC_PORT": str(free_port()),
                "DASHBOARD_METRIC_PORT": str(free_port()),
                # Listen on loopback, and send what the head asks of cloud metadata addresses to a closed port.
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                "RAY_USAGE_STATS_ENABLED": "0",
                "HF_HUB_OFFLINE": "1",
                "http_proxy": nowhere,
                "https_proxy": nowhere,
                "no_proxy": "127.0.0.1,localhost,::1",
            }
        )

    def __enter__(self):
        provider = {
            "type": "external",
            "module": f"tests.cluster.nodes.{Provider.__name__}",
            "orders": str(self.folder),
        }
        provider |= {"disable_node_updaters": True, "disable_launch_config_check": True, "worker_liveness_check": False}
        types = {
            "head": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "gpu": {"resources": WORKER, "node_config": {}, "min_workers": 0, "max_workers": 1},
        }
        config = {"cluster_name": "test", "provider": provider, "available_node_types": types, "head_node_type": "head"}
        config |= {"max_workers": 1, "idle_timeout_minutes": 60, "auth": {}, "file_mounts": {}}
        config |= {name: [] for name in ("cluster_synced_files", "worker_setup_commands", "worker_start_ray_commands")}
        (self.folder / "autoscaler.yaml").write_text(json.dumps(config))
        try:
            self._start(
                "head",
                *("--head", f"--port={self.address.partition(':')[2]}", "--num-cpus=0", "--num-gpus=0"),
                *("--dashboard-host=127.0.0.1", f"--dashboard-port={self.dashboard_port}"),
                *(f"--metrics-export-port={self.metrics_port}", f"--ray-client-server-port={free_port()}"),
                "--autoscaling-config=~/autoscaler.yaml",
            )
        except BaseException:
            self.__exit__()
            raise
        return self

    def add_worker(self):
        custom = json.dumps({name: count for name, count in WORKER.items() if name not in ("CPU", "GPU")})
        self._start("worker", f"--address={self.address}", "--num-cpus=2", "--num-gpus=2", f"--resources={custom}")

    def _start(self, name, *flags):
        command = [sys.executable, "-c", RAY_ON_LOOPBACK, "start", "--block", "--node-ip-address=127.0.0.1", *flags]
        command += ["--object-store-memory=100000000"]
        command += [f"--dashboard-agent-listen-port={free_port()}", "--min-worker-port=0", "--max-worker-port=0"]
        with (log := self.folder / f"{name}.log").open("w") as output:
            node = subprocess.Popen(command, env=self.env | {"PYTHONUNBUFFERED": "1"}, stdout=output, stderr=output)
        self._nodes.append(node)
        until(lambda: node.poll() is not None or "Ray runtime started" in log.read_text(), 300)
        assert node.poll() is None, [path.read_text() for path in (log, *self.folder.glob("ray/*/logs/raylet*.err"))]

    def _processes(self):
        roots = [psutil.Process(node.pid) for node in self._nodes if node.poll() is None]
        return [process for root in roots for process in (root, *root.children(recursive=True))]

    def addresses(self):
        """Every address that the cluster's processes listen on or talk to."""
        pids = {process.pid for process in self._processes()}
        ends = (end for link in psutil.net_connections() if link.pid in pids for end in (link.laddr, link.raddr) if end)
        return {end.ip.removeprefix("::ffff:") for end in ends}

    def __exit__(self, *_):
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for node in self._nodes:
            node.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def ray_job(self, command, *arguments):
        address = f"--address=http://127.0.0.1:{self.dashboard_port}"
        words = ["ray", "job", command, address, *map(str, arguments)]
        done = subprocess.run(words, env=self.env, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr

    def get(self, path, port=None, token=True):
        headers = {"Authorization": f"Bearer {self._token}"} if token else {}
        request = urllib.request.Request(f"http://127.0.0.1:{port or self.dashboard_port}{path}", headers=headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            return reply.read().decode()

    def job(self, name):
        return json.loads(self.get(f"/api/jobs/{name}"))

    def logs(self, name):
        return json.loads(self.get(f"/api/jobs/{name}/logs"))["logs"]
