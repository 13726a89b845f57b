"""The nodes that a cluster's autoscaler may start. Ray has no API for that, so this reads what the autoscaler does."""

import json
import logging
import os
import ssl
import urllib.request
from pathlib import Path
from typing import NamedTuple

import psutil
import yaml

from rayresume.core.request import Json

log = logging.getLogger("rayresume")

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
ACCELERATOR = "accelerator_type:"


class NodeType(NamedTuple):
    most: int  # nodes of this type
    gpus: int | None  # None: it finds out when it starts
    accelerator: str | None = None


class Limits(NamedTuple):
    head: NodeType
    workers: list[NodeType]
    max_workers: int | None = None

    @property
    def gpus(self) -> int | None:
        """The most that there can be, if every type says what it has."""
        if any(kind.gpus is None and kind.most for kind in self.workers):
            return None
        total, room = self.head.gpus or 0, self.max_workers
        for kind in sorted(self.workers, key=lambda kind: -(kind.gpus or 0)):
            count = kind.most if room is None else min(kind.most, room)
            total, room = total + count * (kind.gpus or 0), None if room is None else room - count
        return total


UNKNOWN = Limits(NodeType(1, None), [NodeType(1, None)])


def limits(gcs_address: str) -> Limits | None:
    """None if no autoscaler can be seen from this machine."""
    try:
        if "KUBERAY_GEN_RAY_START_CMD" in os.environ:
            return of_kuberay(_ray_cluster()["spec"])
        path = _config_path(gcs_address)
        return of_launcher(yaml.safe_load(path.read_text())) if path else None
    except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
        log.debug("Can't read the autoscaler's node types: %r", error)
        return UNKNOWN


def of_launcher(config: Json) -> Limits:
    """From a `ray up` YAML."""

    def node_type(kind: Json) -> NodeType:
        resources = kind.get("resources") or {}
        names = (name.removeprefix(ACCELERATOR) for name in resources if name.startswith(ACCELERATOR))
        count = int(kind.get("max_workers", config.get("max_workers")) or 0)
        return NodeType(count, resources.get("GPU", 0) if resources else None, next(names, None))

    types = {name: node_type(kind) for name, kind in config["available_node_types"].items()}
    return Limits(types[config["head_node_type"]], list(types.values()), config.get("max_workers"))


def of_kuberay(spec: Json) -> Limits:
    """From a RayCluster's spec."""

    def node_type(group: Json) -> NodeType:
        start, own = group.get("rayStartParams") or {}, group.get("resources") or {}
        container = group["template"]["spec"]["containers"][0].get("resources", {}).get("limits", {})
        devices = (count for name, count in container.items() if name.endswith("gpu") or "/mig-" in name)
        gpus = own.get("GPU") or start.get("num-gpus") or next(devices, 0)
        custom = json.loads(start.get("resources", '"{}"').strip("\"'").replace("\\", ""))
        names = (name.removeprefix(ACCELERATOR) for name in own | custom if name.startswith(ACCELERATOR))
        replicas = group.get("maxReplicas" if spec.get("enableInTreeAutoscaling") else "replicas", 0)
        return NodeType(replicas * group.get("numOfHosts", 1), int(gpus), next(names, None))

    return Limits(node_type(spec["headGroupSpec"]), [node_type(group) for group in spec.get("workerGroupSpecs", ())])


def _config_path(gcs_address: str) -> Path | None:
    port = gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        flags = dict(word.partition("=")[::2] for word in process.info["cmdline"] or ())
        if flags.get("--autoscaling-config") and flags.get("--gcs-address", "").endswith(f":{port}"):
            return Path(flags["--autoscaling-config"]).expanduser()
    return None


def _ray_cluster() -> Json:
    """This pod's RayCluster. Where autoscaling is on, KubeRay lets the head's service account read it."""
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    namespace, token = ((SERVICE_ACCOUNT / name).read_text().strip() for name in ("namespace", "token"))
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    url = f"{server}/apis/ray.io/v1/namespaces/{namespace}/rayclusters/{os.environ['RAY_CLUSTER_NAME']}"
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=SERVICE_ACCOUNT / "ca.crt"))
    opener = urllib.request.build_opener(tls, urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"}), timeout=10) as reply:
        return json.load(reply)
