ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN python3 -m venv /opt/populator
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY manifests/crds manifests/crds
COPY manifests/steering-policy.yaml manifests/
COPY cache cache
COPY controller controller
# pip compiles the bytecode now, which a read-only root could not do later.
RUN /opt/populator/bin/pip install --no-cache-dir -c constraints.txt . \
    && /opt/populator/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
COPY --from=build /opt/populator /opt/populator
# GKE mounts the driver at /usr/local/nvidia and sets no variable. Preloaders need its nvidia-smi.
ENV PATH=/opt/populator/bin:/usr/local/bin:/usr/bin:/bin:/usr/local/nvidia/bin
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# No home holds a kubeconfig, so the service account is used.
ENV HOME=/nonexistent
USER 65532:65532
EXPOSE 8002
ENTRYPOINT ["launcher-populator"]
