"""The nodes that a cluster's autoscaler may start. Ray has no API for that, so this reads the autoscaler's config."""

import json
import logging
import os
import ssl
import urllib.request
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil
import yaml

from rayresume.core.request import Json

log = logging.getLogger("rayresume")

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
ACCELERATOR = "accelerator_type:"


class NodeType(NamedTuple):
    most: int  # the most nodes of this type
    gpus: int | None  # in each node. None if that is known only once a node has started.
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
        total = self.head.gpus or 0
        nodes_left = self.max_workers
        for kind in sorted(self.workers, key=lambda kind: kind.gpus or 0, reverse=True):
            count = kind.most
            if nodes_left is not None:
                count = min(count, nodes_left)
                nodes_left -= count
            total += count * (kind.gpus or 0)
        return total


UNKNOWN = Limits(head=NodeType(most=1, gpus=None), workers=[NodeType(most=1, gpus=None)])


def limits(gcs_address: str) -> Limits | None:
    """The limits of the cluster's autoscaler, or None if no autoscaler can be seen from this machine."""
    try:
        if "KUBERAY_GEN_RAY_START_CMD" in os.environ:
            return of_kuberay(_ray_cluster()["spec"])
        path = _config_path(gcs_address)
        return of_launcher(yaml.safe_load(path.read_text())) if path else None
    except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
        log.debug("Can't read the autoscaler's node types: %r", error)
        return UNKNOWN


def of_launcher(config: Json) -> Limits:
    """The limits in a `ray up` YAML."""

    def node_type(kind: Json) -> NodeType:
        resources = kind.get("resources") or {}
        most = kind.get("max_workers", config.get("max_workers"))
        return NodeType(
            most=int(most or 0),
            gpus=resources.get("GPU", 0) if resources else None,
            accelerator=_accelerator(resources),
        )

    types = {name: node_type(kind) for name, kind in config["available_node_types"].items()}
    head = types[config["head_node_type"]]
    return Limits(head, workers=list(types.values()), max_workers=config.get("max_workers"))


def of_kuberay(spec: Json) -> Limits:
    """The limits in a RayCluster's spec."""
    count_field = "maxReplicas" if spec.get("enableInTreeAutoscaling") else "replicas"
    head = _pod_type(spec["headGroupSpec"], count_field)
    workers = [_pod_type(group, count_field) for group in spec.get("workerGroupSpecs", ())]
    return Limits(head, workers)


def _pod_type(group: Json, count_field: str) -> NodeType:
    """KubeRay takes a pod's GPUs from its group's resources, or else from its flags, or else from its container."""
    resources = group.get("resources") or {}
    flags = group.get("rayStartParams") or {}
    container = group["template"]["spec"]["containers"][0]
    container_limits = container.get("resources", {}).get("limits", {})
    devices = (count for name, count in container_limits.items() if name.endswith("gpu") or "/mig-" in name)
    gpus = resources.get("GPU") or flags.get("num-gpus") or next(devices, 0)
    # This flag is JSON, quoted for a shell.
    quoted = flags.get("resources", '"{}"')
    custom_resources = json.loads(quoted.strip("\"'").replace("\\", ""))
    return NodeType(
        most=group.get(count_field, 0) * group.get("numOfHosts", 1),
        gpus=int(gpus),
        accelerator=_accelerator(resources | custom_resources),
    )


def _accelerator(resources: Iterable[str]) -> str | None:
    for name in resources:
        if name.startswith(ACCELERATOR):
            return name.removeprefix(ACCELERATOR)
    return None


def _config_path(gcs_address: str) -> Path | None:
    """The config that this cluster's autoscaler was started with, if that runs on this machine."""
    port = gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        flags = _flags(process.info["cmdline"] or [])
        if flags.get("--autoscaling-config") and flags.get("--gcs-address", "").endswith(f":{port}"):
            return Path(flags["--autoscaling-config"]).expanduser()
    return None


def _flags(command: list[str]) -> dict[str, str]:
    flags = {}
    for word in command:
        name, _, value = word.partition("=")
        flags[name] = value
    return flags


def _ray_cluster() -> Json:
    """This pod's RayCluster. Where autoscaling is on, KubeRay lets the head's service account read it."""
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    port = os.environ["KUBERNETES_SERVICE_PORT"]
    namespace = (SERVICE_ACCOUNT / "namespace").read_text().strip()
    token = (SERVICE_ACCOUNT / "token").read_text().strip()
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    url = f"{server}/apis/ray.io/v1/namespaces/{namespace}/rayclusters/{os.environ['RAY_CLUSTER_NAME']}"
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=SERVICE_ACCOUNT / "ca.crt"))
    opener = urllib.request.build_opener(tls, urllib.request.ProxyHandler({}))
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    with opener.open(request, timeout=10) as reply:
        return json.load(reply)
