FROM python:3.12-slim AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/fanout
# Before the source, so that a change to the code reuses this layer.
COPY requirements.lock /src/
RUN /opt/fanout/bin/pip install --no-deps --requirement /src/requirements.lock
COPY . /src
# The check fails the build when the lock file lacks something that pyproject.toml requires.
RUN /opt/fanout/bin/pip install --no-deps /src && /opt/fanout/bin/pip check

FROM python:3.12-slim
RUN apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp fanout \
    && mkdir /app /documents
COPY --from=build /opt/fanout /opt/fanout
ENV PATH=/opt/fanout/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    FANOUT_DOCUMENTS_ROOT=/documents
# The current folder is importable, so an image built on this one puts its jobs here.
WORKDIR /app
# A number, because Kubernetes cannot tell from a name that it is not root.
USER 10001:10001
# The kernel drops a signal that process 1 has no handler for, as Python has none while it imports. tini passes
# signals to the command alone, so the supervisor decides how its processes drain.
ENTRYPOINT ["tini", "--", "fanout"]
CMD ["worker", "--port", "8000"]
