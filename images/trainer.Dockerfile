# prepare, the training loop and exporter. LOCK=torchtune adds torchtune, and -cpu leaves CUDA out.
# LOCK=jax, xgboost or deepspeed gives the image of that framework's runtime.
# Build it with `make images`, which first puts Shunter's wheel in build/wheels.
ARG BASE=python:3.11.13-slim-bookworm

FROM ${BASE} AS build
ARG LOCK=trainer
ARG PIP_NO_INDEX=0
ARG PIP_EXTRA_INDEX_URL=
COPY images/locks/${LOCK}.txt /lock.txt
COPY build/wheels /wheels
# With `==`, pip would prefer a CPU build of torch in /wheels to the CUDA build.
RUN sed --in-place 's/^torch==/torch===/' /lock.txt
# Without system site packages, a venv refuses the `pip install --user` that Kubeflow's SDK runs.
RUN python3 -m venv --system-site-packages /opt/shunter \
 && /opt/shunter/bin/pip install --no-cache-dir --no-deps --ignore-installed --find-links /wheels \
    --requirement /lock.txt /wheels/shunter-*.whl

FROM ${BASE}
ARG LOCK=trainer
# torch.compile builds its kernels' launchers with gcc, and any part that runs on the CPU with g++.
RUN case ${LOCK} in *-cpu | jax | xgboost) exit ;; deepspeed) mpi="openmpi-bin openssh-server" ;; esac \
 && apt-get update && apt-get install --yes --no-install-recommends g++ ${mpi:-} \
 && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*
COPY --from=build /opt/shunter /opt/shunter
# OpenShift runs it as any user of group 0, who has no entry in /etc/passwd.
RUN useradd --uid 1000 --user-group --create-home shunter \
 && install --directory --owner shunter --group 0 --mode 775 /workspace /home/shunter
ENV PATH=/opt/shunter/bin:/usr/local/bin:/usr/bin:/bin PYTHONUNBUFFERED=1
ENV HOME=/home/shunter USER=shunter
USER 1000:1000
WORKDIR /home/shunter
# GKE mounts the driver there. Other platforms put it on the default path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
