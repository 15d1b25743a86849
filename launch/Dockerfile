# From the project's folder: docker build -f launch/Dockerfile -t ddp-trainer:0.1.0 .
FROM python:3.12-slim

# torch's wheels bring CUDA and NCCL along. Triton compiles a small launcher for each of its kernels.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=timm,transformers,datasets,remote
COPY pyproject.toml README.md /source/
COPY configs /source/configs
COPY trainer /source/trainer
RUN pip install --no-cache-dir "/source[$EXTRAS]" && rm -rf /source

# NVIDIA's container runtime reads the first, and mounts the node's driver. GKE mounts it at the second.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PYTHONUNBUFFERED=1
WORKDIR /work
# On one machine: docker run --init --gpus=all --shm-size=8g -v "$PWD:/work" ddp-trainer:0.1.0 experiment=mnist
ENTRYPOINT ["python", "-m", "trainer.runtime.torchrun", "--standalone", "--nproc_per_node=auto", "-m", "--", "trainer"]
