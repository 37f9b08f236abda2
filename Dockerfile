# Any image with Python 3.11 or later, and its venv module, will do.
ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE} AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY autoscaler autoscaler
COPY operator operator
COPY examples examples
RUN python3 -m venv /opt/dask-autoscaler \
 && /opt/dask-autoscaler/bin/pip install --no-cache-dir . \
 && /opt/dask-autoscaler/bin/pip uninstall --yes pip

FROM ${BASE_IMAGE}
COPY --from=build /opt/dask-autoscaler /opt/dask-autoscaler
ENV PATH=/opt/dask-autoscaler/bin:$PATH
# A number, so that the kubelet can check runAsNonRoot. Any other user works too, such as one that OpenShift assigns.
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["dask-autoscaler"]
CMD ["operator"]
