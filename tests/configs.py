"""The shipped cluster configurations."""

from pathlib import Path

import yaml

CONFIGS = Path(__file__).parents[1] / "cluster_configs"


def edited(name, folder, args=None, **kwargs):
    """A copy of a config with this machine's details."""
    spec = yaml.safe_load((CONFIGS / name).read_text())
    spec["args"] = args or spec.get("args")
    for key, value in kwargs.items():
        both = isinstance(value, dict) and key in spec["kwargs"]
        spec["kwargs"][key] = spec["kwargs"][key] | value if both else value
    (folder / name).write_text(yaml.safe_dump(spec))
    return folder / name
