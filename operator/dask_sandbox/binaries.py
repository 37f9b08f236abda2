"""Fetches Kubernetes, or the packages that its arguments name, from conda-forge, once, into the user's cache."""

import fcntl
import os
import sys
from pathlib import Path

import anyio

from dask_autoscaler.runtime.service import SetupError

KUBERNETES = "1.34"


def ensure_kubernetes() -> Path:
    """The directory that holds etcd, kube-apiserver, kube-controller-manager, kubectl and helm."""
    pinned = (f"{package} {KUBERNETES}.*" for package in ("kubernetes-server", "kubernetes-client"))
    return ensure_packages(f"kubernetes-{KUBERNETES}", [*pinned, "kubernetes-helm", "etcd"])


def ensure_packages(name: str, specs: list[str]) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dask-autoscaler"
    prefix = cache / name
    complete = prefix / ".complete"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                print(f"Downloading {name} from conda-forge into {prefix}, once", file=sys.stderr)
                anyio.run(_install, specs, prefix, cache / "packages")
                complete.touch()
                print("Downloaded", file=sys.stderr)
    except Exception as error:  # py-rattler's errors share no base class
        cause = " ".join(str(error).split())
        raise SetupError(f"could not fetch {name} into {cache} ({cause}): check the network and the disk") from error
    return prefix / "bin"


async def _install(specs: list[str], prefix: Path, downloads: Path) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    megabytes = sum(record.size or 0 for record in records) >> 20
    print(f"Fetching {len(records)} packages, {megabytes} MB", file=sys.stderr)
    await rattler.install(records, prefix, cache_dir=downloads, show_progress=True)


if __name__ == "__main__":
    wanted = sys.argv[1:]
    print(ensure_packages("-".join(wanted).replace("=", "-"), wanted) if wanted else ensure_kubernetes())
