"""What a driver makes of a cluster that has yet to grow. tests/cluster/test_jobs.py has a real one."""

import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
import yaml

from rayresume.core.planning.shape import LayerShape, ModelShape
from rayresume.core.planning.sizing import GIB, Sizing
from rayresume.errors import ResumableError, UsageError
from rayresume.executor.ray import autoscaler, fitting, ray_private
from rayresume.executor.ray.autoscaler import Limits, NodeType
from rayresume.executor.ray.gpus import gpus_per_worker

HEAD = NodeType(1, 0)
SIXTY_GIB = ModelShape("fake", (LayerShape(GIB, GIB, 64),) * 30, 0, 0, False, 8, 8, 4096, "bfloat16", 2)


@pytest.fixture
def world(monkeypatch):
    """A cluster that is only a head, with the autoscaler that the test gives it."""
    head = {"NodeID": "h", "Alive": True, "NodeManagerAddress": "head", "Resources": {"node:__internal_head__": 1}}
    world = SimpleNamespace(nodes=[head], limits=None)
    monkeypatch.setattr(ray, "nodes", lambda: world.nodes)
    monkeypatch.setattr(ray, "cluster_resources", lambda: world.nodes[-1]["Resources"])
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(gcs_address="", get_node_id=lambda: "h"))
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "head")
    monkeypatch.setattr(ray_private, "declared_gpus", lambda: None)
    monkeypatch.setattr(autoscaler, "limits", lambda _: world.limits)
    monkeypatch.setattr(fitting, "_measure", lambda nodes: [40 * GIB for _ in nodes])
    world.add = lambda **resources: world.nodes.append(head | {"NodeManagerAddress": "w", "Resources": resources})
    return world


def test_the_most_gpus():
    workers = [NodeType(4, 1), NodeType(2, 8), NodeType(9, 0), NodeType(0, None)]
    assert [Limits(NodeType(1, 1), workers, most).gpus for most in (None, 3, 0)] == [21, 18, 1]
    assert Limits(HEAD, [*workers, NodeType(1, None)]).gpus is None


def test_gpus_that_may_come_count(world):
    world.limits = Limits(HEAD, [NodeType(4, 1)])
    assert gpus_per_worker(None, 4, 1) == 1
    with pytest.raises(UsageError, match="can't grow past 4"):
        gpus_per_worker(None, 5, 1)
    world.limits = Limits(HEAD, [NodeType(4, 0)])
    assert gpus_per_worker(None, 5, 1) == 0


def test_a_standing_cluster_may_get_its_workers_by_hand(world, monkeypatch, caplog):
    with pytest.raises(UsageError, match="Too few GPUs"):
        gpus_per_worker(1, 2, 1)
    monkeypatch.setenv("RAY_ADDRESS", "head:6379")
    assert gpus_per_worker(1, 2, 1) == 1
    assert gpus_per_worker(None, 2, 1) == 0 and "set gpus_per_stage" in caplog.text


def test_a_cluster_that_can_get_no_gpus_is_refused_with_the_cause(world, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "head:6379")
    world.add(CPU=8)
    with pytest.raises(UsageError, match="none of its nodes has one, and it has no autoscaler"):
        gpus_per_worker(1, 2, 1)
    assert gpus_per_worker(1, 2, 1, is_patient=True) == 1
    world.nodes.insert(1, world.nodes[1] | {"Alive": False, "Resources": {"GPU": 1}})  # it may come back
    assert gpus_per_worker(1, 2, 1) == 1
    world.limits = Limits(HEAD, [NodeType(4, 0)])
    with pytest.raises(UsageError, match="its autoscaler has no node type with GPUs"):
        gpus_per_worker(1, 2, 1)


def test_a_pipeline_may_resplit_down_to_what_fits(world):
    world.limits = Limits(HEAD, [NodeType(8, 1, "L4")])
    roomy = Sizing(SIXTY_GIB, 4096)

    def counts(sizing, stages, min_stages=None):
        return list(map(len, fitting.fit(sizing, stages, 0, min_stages).splits))

    assert [counts(roomy, 6), counts(roomy, 6, 4), counts(roomy, "auto", 5)] == [[6], [4, 5, 6], [5]]
    assert counts(Sizing(SIXTY_GIB, 1 << 23), "auto") == [4, 5]  # the longer a sequence, the more room it wants
    with pytest.raises(UsageError, match="does not fit: in 2 stages"):
        counts(roomy, 6, 2)


def test_auto_goes_by_the_declared_gpus(world):
    world.limits = Limits(HEAD, [NodeType(8, 1, "L4"), NodeType(2, 0)])
    assert len(fitting.fit(Sizing(SIXTY_GIB, 4096), "auto", 0).splits[-1]) == 4
    with pytest.raises(UsageError, match="does not fit"):
        fitting.fit(Sizing(SIXTY_GIB, 4096), 2, 0)


def test_batches_follow_the_cards_of_the_cluster(world):
    sizing = Sizing(SIXTY_GIB, 4096)
    world.limits = Limits(HEAD, [NodeType(8, 1)])
    assert fitting.fit(sizing, 3, 0).limits == (512, 256)
    world.limits = Limits(HEAD, [NodeType(8, 1, "H200")])
    assert fitting.fit(sizing, 3, 0).limits.max_live_requests == 1024


def test_auto_waits_to_see_a_gpu_of_unknown_size(world, monkeypatch):
    world.limits = Limits(HEAD, [NodeType(8, 1)])
    assert len(fitting.fit(Sizing(SIXTY_GIB, 4096), 3, 0).splits[-1]) == 3
    with pytest.raises(ResumableError, match="for a node with a GPU"):
        fitting.fit(Sizing(SIXTY_GIB, 4096), "auto", 0)
    monkeypatch.setattr(fitting, "time", SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: world.add(GPU=1)))
    assert len(fitting.fit(Sizing(SIXTY_GIB, 4096), "auto", 60).splits[-1]) == 2


def test_cpus_with_too_little_memory_are_refused_unless_more_may_come(world):
    world.add(CPU=8, memory=40 * GIB)
    with pytest.raises(UsageError, match=r"60\.0 GiB, for 40\.0 GiB"):
        fitting.fit(Sizing(SIXTY_GIB, 4096, share=0), 2, 0)
    world.limits = Limits(HEAD, [NodeType(8, 0)])
    assert len(fitting.fit(Sizing(SIXTY_GIB, 4096, share=0), 2, 0).splits[-1]) == 2


def test_kuberay_s_groups_come_from_the_api_server(tmp_path, monkeypatch):
    job = yaml.safe_load((Path(__file__).parents[2] / "cluster/rayjob.yaml").read_text())

    class ApiServer(BaseHTTPRequestHandler):
        def do_GET(self):
            right = (self.path, self.headers["Authorization"]) == (
                "/apis/ray.io/v1/namespaces/n/rayclusters/c",
                "Bearer t",
            )
            self.send_response(200 if right else 403)
            self.end_headers()
            self.wfile.write(json.dumps({"spec": job["spec"]["rayClusterSpec"]}).encode())

    certify = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out ca.crt -subj /CN=api"
    )
    subprocess.run([*certify.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    (tmp_path / "namespace").write_text("n")
    (tmp_path / "token").write_text("t\n")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ca.crt", tmp_path / "key")
    with HTTPServer(("127.0.0.1", 0), ApiServer) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setattr(autoscaler, "SERVICE_ACCOUNT", tmp_path)
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.server_port))
        monkeypatch.setenv("KUBERAY_GEN_RAY_START_CMD", "ray start")
        monkeypatch.setenv("RAY_CLUSTER_NAME", "c")
        allowed = autoscaler.limits("")
        (tmp_path / "token").write_text("another")
        forbidden = autoscaler.limits("")
        server.shutdown()
    assert allowed.workers == [(8, 1, "L40S")] and allowed.gpus == 8
    assert forbidden.gpus is None
