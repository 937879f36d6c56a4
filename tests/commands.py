"""Run the `dkmeans` command in this process."""

import json
import shlex

from click.testing import CliRunner

from dkmeans.cli import main


def run(line, code=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False, color=True)
    assert result.exit_code == code, result.output
    return result


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def fields(line):
    """What the command prints with --json."""
    return json.loads(run(f"{line} --json").stdout, parse_constant=_refuse)
