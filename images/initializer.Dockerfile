# Fetches a model or a dataset.
# Build it with `make images`, which first puts Shunter's wheel in build/wheels.
ARG BASE=python:3.11.13-slim-bookworm

FROM ${BASE} AS build
ARG LOCK=initializer
ARG PIP_NO_INDEX=0
ARG PIP_EXTRA_INDEX_URL=
COPY images/locks/${LOCK}.txt /lock.txt
COPY build/wheels /wheels
RUN python3 -m venv /opt/shunter \
 && /opt/shunter/bin/pip install --no-cache-dir --no-deps --ignore-installed --find-links /wheels \
    --requirement /lock.txt /wheels/shunter-*.whl

FROM ${BASE}
COPY --from=build /opt/shunter /opt/shunter
# OpenShift runs it as any user of group 0, who has no entry in /etc/passwd.
RUN useradd --uid 1000 --user-group --create-home shunter \
 && install --directory --owner shunter --group 0 --mode 775 /workspace /home/shunter
ENV PATH=/opt/shunter/bin:/usr/local/bin:/usr/bin:/bin PYTHONUNBUFFERED=1
ENV HOME=/home/shunter USER=shunter
USER 1000:1000
WORKDIR /home/shunter
ENTRYPOINT ["python", "-m", "shunter_steps.initialize"]
