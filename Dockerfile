# Any image with Python 3.11 or later, and its venv module, will do.
ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE} AS source
WORKDIR /source
COPY pyproject.toml README.md ./
COPY autoscaler autoscaler
COPY operator operator
COPY examples examples
RUN python3 -m venv /opt/dask-autoscaler \
 && /opt/dask-autoscaler/bin/pip install --no-cache-dir .

FROM source AS build
RUN /opt/dask-autoscaler/bin/pip uninstall --yes pip

FROM source AS build-gateway
RUN /opt/dask-autoscaler/bin/pip install --no-cache-dir '.[gateway]'

# `--target gateway`: Dask Gateway's API server with our backend. It keeps pip, for a site's own authenticator.
FROM ${BASE_IMAGE} AS gateway
COPY --from=build-gateway /opt/dask-autoscaler /opt/dask-autoscaler
ENV PATH=/opt/dask-autoscaler/bin:$PATH
USER 1000:1000
EXPOSE 8000
CMD ["dask-gateway-server", "--config", "/etc/dask-gateway/dask_gateway_config.py"]

# The operator comes last, so that it is what a build with no target gives.
FROM ${BASE_IMAGE}
COPY --from=build /opt/dask-autoscaler /opt/dask-autoscaler
ENV PATH=/opt/dask-autoscaler/bin:$PATH
# A number, so that the kubelet can check runAsNonRoot. Any other user works too, such as one that OpenShift assigns.
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["dask-autoscaler"]
CMD ["operator"]
