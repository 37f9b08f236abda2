"""Label selectors, as the API server takes them."""

from dask_autoscaler.model.objects import LabelSelector


def selector_text(selector: LabelSelector) -> str:
    """The API server has validated these keys and values, so none can hold selector syntax."""
    terms = [f"{key}={value}" for key, value in selector.match_labels.items()]
    for requirement in selector.match_expressions:
        key, values = requirement.key, ",".join(requirement.values)
        forms = {
            "In": f"{key} in ({values})",
            "NotIn": f"{key} notin ({values})",
            "Exists": key,
            "DoesNotExist": f"!{key}",
        }
        terms.append(forms[requirement.operator])
    return ",".join(terms)
