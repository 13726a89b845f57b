# The image for rayjob.yaml. Never built: see docs/clusters.md.
# From the checkout's root:  docker build -f cluster/Dockerfile -t REGISTRY/rayresume .
FROM python:3.11-slim

# Triton compiles with gcc, and KubeRay's probes call wget. torch brings its own CUDA libraries.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /opt/rayresume/
COPY rayresume /opt/rayresume/rayresume
COPY cluster /opt/rayresume/cluster
RUN pip install --no-cache-dir --constraint /opt/rayresume/cluster/constraints.txt "/opt/rayresume[serve]"

RUN useradd --create-home --uid 1000 ray
USER 1000
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64
