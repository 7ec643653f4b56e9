"""How one layer of settings is laid over the earlier ones."""

from fnmatch import fnmatchcase
from typing import Any

Settings = dict[str, Any]

# In each section, setting a key of one group clears what earlier layers set for the other groups.
ALTERNATIVES = {
    "train": [{"epochs"}, {"steps"}, {"minutes"}],
    "model": [{"pretrained", "revision", "lora"}, {"depth", "architecture", "config"}],
    "tokenizer": [{"source", "revision", "pattern"}, {"vocab_size", "sample_mb"}],
    "prompt.conditions.*": [{"percentiles"}, {"thresholds"}],
    "data": [{"document"}, {"separator"}],
}
# Keys that describe the old value of another key, and go when that changes.
DEPENDENTS = {
    "data": {"source": {"sha256", "revision", "config", "split"}},
    "model": {"pretrained": {"revision"}},
    "tokenizer": {
        "kind": {"source", "revision", "pattern", "vocab_size", "sample_mb"},
        "source": {"kind", "revision", "pattern"},
    },
}
# These mappings go to another library as they are, where null is a value.
FOREIGN = {"model.config"}


def merge(earlier: Settings, later: Settings, section: str = "") -> Settings:
    """Mappings merge by key, lists and scalars replace, and null restores the default."""
    outdated = _outdated_keys(earlier, later, section)
    merged = {key: value for key, value in earlier.items() if key not in outdated}
    if section == "data" and _holdout_is_of_the_old_source(earlier, later):
        merged["holdout"] = merge(earlier["holdout"], {"source": None, "split": None})
    for key, value in later.items():
        if isinstance(value, dict):
            below = merged.get(key)
            merged[key] = merge(below if isinstance(below, dict) else {}, value, f"{section}.{key}".lstrip("."))
        elif value is None and section not in FOREIGN:
            merged.pop(key, None)
        else:
            merged[key] = value
    return merged


def _outdated_keys(earlier: Settings, later: Settings, section: str) -> set[str]:
    given = {key for key, value in later.items() if value is not None}
    groups = next((groups for pattern, groups in ALTERNATIVES.items() if fnmatchcase(section, pattern)), [])
    rivals = [other for group in groups if group & given for other in groups if other is not group]
    dependents = [
        keys for key, keys in DEPENDENTS.get(section, {}).items() if key in later and later[key] != earlier.get(key)
    ]
    return set().union(*rivals, *dependents)


def _holdout_is_of_the_old_source(earlier: Settings, later: Settings) -> bool:
    """As another split of it, which says nothing of a model that is trained on other data."""
    holdout, old = earlier.get("holdout"), earlier.get("source")
    return isinstance(holdout, dict) and holdout.get("source") == old != later.get("source", old)
