# Values for Dask Gateway's own chart, 2026.3.0. Pass them after your own.
controller:
  enabled: false
gateway:
  image:
    name: registry.example.com/dask-autoscaler-gateway  # docker build --target gateway
    tag: "0.1.0"
  extraConfig:
    # The chart runs these entries in the order of their names, so yours can override this one.
    00-dask-autoscaler: |
      c.DaskGateway.backend_class = "dask_operator.gateway.Backend"

      # The chart gives these three only to its controller. Leave out the last if Traefik has a TCP port of its own.
      c.KubeController.proxy_prefix = get_property("gateway.prefix")
      c.KubeController.proxy_web_middlewares = [{
          "name": f"clusters-prefix-{c.KubeBackend.gateway_instance}"[:63].removesuffix("-"),
          "namespace": c.KubeBackend.api_url.rpartition(".")[2].partition(":")[0],
      }]
      c.KubeController.proxy_tcp_entrypoint = "web"
