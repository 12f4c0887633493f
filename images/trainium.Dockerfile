# The trainer of the trainium runtimes. optimum-neuron 0.4.5 is pinned to this release of Neuron.
# Build it with `make image-trainium`, which first puts Shunter's wheel in build/wheels.
ARG NEURON_IMAGE=public.ecr.aws/neuron/pytorch-training-neuronx:2.8.0-neuronx-py311-sdk2.26.1-ubuntu22.04

FROM ${NEURON_IMAGE}
COPY images/locks/trainium.txt /tmp/shunter/lock.txt
COPY build/wheels /tmp/shunter/wheels
# Not in a venv: torchrun and neuron_parallel_compile start the image's own Python.
RUN python -m pip install --no-cache-dir --no-deps --find-links /tmp/shunter/wheels \
    --requirement /tmp/shunter/lock.txt /tmp/shunter/wheels/shunter-*.whl \
 && rm -r /tmp/shunter \
 && useradd --uid 1000 --user-group --create-home shunter \
 && install --directory --owner shunter --group 0 --mode 775 /workspace /home/shunter
# OpenShift runs it as any user of group 0, who has no entry in /etc/passwd.
ENV HOME=/home/shunter USER=shunter
USER 1000:1000
WORKDIR /home/shunter
# The base's are for SageMaker.
ENTRYPOINT []
HEALTHCHECK NONE
