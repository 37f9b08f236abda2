"""The prices that `report` uses: the site's, which the chart stores, and those of `--price`."""

import re

from dask_autoscaler.kube.api import Api, ApiError
from dask_autoscaler.kube.objects import Key
from dask_autoscaler.kube.resources import CONFIG_MAPS
from dask_operator.cli.common import OneLineError, parse_pairs

# `report` does not know the operator's namespace, and every cluster has this one.
SITE_PRICES = Key("kube-public", "dask-autoscaler-prices")


def parse_prices(source: str, text: str) -> dict[str, float]:
    """`source` says where the text is from, for the error message."""
    prices = {}
    for name, value in parse_pairs(source, text, "cpu=0.04,memory=0.005"):
        if name not in ("cpu", "memory", "ephemeral-storage") and "/" not in name and not name.startswith("hugepages-"):
            raise OneLineError(f"{source}: {name!r} is not a resource: give cpu, memory, or one like nvidia.com/gpu")
        if not re.fullmatch(r"[0-9]{0,12}\.?[0-9]{1,12}", value):
            raise OneLineError(f"{source}: {value!r} for {name} is not an amount: write it like 0.04")
        prices[name] = float(value)
    return prices


async def read_site_prices(api: Api) -> tuple[dict[str, float], list[str]]:
    """Also returns why the prices were left out, if they cannot be read."""
    try:
        stored = await api.get(CONFIG_MAPS, SITE_PRICES)
    except ApiError as error:
        if error.status == 403:  # the right to read the prices is installed only along with them
            return {}, []
        raise
    try:
        return parse_prices(f"ConfigMap {SITE_PRICES}", stored.data.get("prices", "") if stored else ""), []
    except OneLineError as error:
        return {}, [f"The site's prices are left out: {error.message}."]
