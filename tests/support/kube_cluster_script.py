"""What users of dask-kubernetes write. It runs with that package on its path, on the sandbox's pod network."""

import sys
import time

from dask_kubernetes.operator import KubeCluster
from distributed import Client


def wait_for_workers(client, count):
    while len(client.nthreads()) != count:
        time.sleep(0.1)


def main(namespace):
    with KubeCluster(name="c", namespace=namespace) as cluster, Client(cluster) as client:
        cluster.adapt()
        result = client.submit(abs, -1)
        assert result.result() == 1
        cluster.scale(2)
        wait_for_workers(client, 2)
        cluster.add_worker_group("extra", n_workers=1)
        wait_for_workers(client, 3)
        cluster.delete_worker_group("extra")
        wait_for_workers(client, 2)
        with KubeCluster.from_name("c", namespace=namespace) as again:
            again.scale(1)
        wait_for_workers(client, 1)
        assert client.who_has([result])[result.key]


if __name__ == "__main__":
    main(sys.argv[1])
