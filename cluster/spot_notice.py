"""Waits for the cloud's notice that this machine is being taken back, then drains its Ray node.

A drain has rayresume flush the node's stages and move them. Other flags, such as --address, go to `ray drain-node`.
"""

import argparse
import http.client
import json
import os
import subprocess
import sys
import time
import urllib.request

METADATA = "http://169.254.169.254"
DRAIN_ATTEMPTS = 3


def fetch(url: str, headers: dict[str, str], method: str = "GET") -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, headers=headers, method=method), timeout=2) as reply:
        return reply.read().decode()


def aws(metadata: str) -> int | None:
    """The seconds left, once there is a notice. Until then, the address answers 404."""
    token = fetch(f"{metadata}/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"}, "PUT")
    notice = fetch(f"{metadata}/latest/meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token})
    return 120 if "action" in json.loads(notice) else None


def gcp(metadata: str) -> int | None:
    """The seconds are those that gcp.yaml asks for in preemptionNoticeDuration."""
    preempted = fetch(f"{metadata}/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"})
    return 120 if preempted.strip() == "TRUE" else None


CLOUDS = {"aws": aws, "gcp": gcp}


def wait_for_notice(cloud: str, metadata: str, interval: float) -> int:
    while True:
        try:
            if seconds := CLOUDS[cloud](metadata):
                return seconds
        except (OSError, ValueError, http.client.HTTPException):
            pass  # no notice, or no answer
        time.sleep(interval)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("cloud", choices=CLOUDS)
    parser.add_argument("--address", required=True, help="the head's, as for `ray start`")
    parser.add_argument("--metadata", default=METADATA, help="the metadata service's URL")
    parser.add_argument("--interval", type=float, default=2, help="seconds between looks")
    arguments, others = parser.parse_known_args()

    seconds = wait_for_notice(arguments.cloud, arguments.metadata, arguments.interval)
    print(f"This machine goes in {seconds} s: draining it.", flush=True)
    command = ["ray", "drain-node", f"--address={arguments.address}", "--reason=DRAIN_NODE_REASON_PREEMPTION"]
    command += ["--reason-message=spot notice", f"--deadline-remaining-seconds={seconds}", *others]
    environment = os.environ | {"RAY_ADDRESS": arguments.address}  # where it asks which node this is
    return 0 if any(subprocess.call(command, env=environment) == 0 for _ in range(DRAIN_ATTEMPTS)) else 1


if __name__ == "__main__":
    sys.exit(main())
