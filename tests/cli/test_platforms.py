"""What differs on Windows, as far as any system can show it."""

import pandas as pd
from click.testing import CliRunner

from dkmeans.cli import main


def test_a_name_that_the_code_page_lacks_is_spelt_out(tmp_path):
    pd.DataFrame({"温度": [0, 1, 9, 8], "é": [0, 1, 9, 9]}).to_parquet(
        path := tmp_path / "t.parquet"
    )
    result = CliRunner(charset="cp1252").invoke(main, ["fit", str(path), "-k", "2"])
    assert result.exit_code == 0, result.exception
    assert r"\u6e29\u5ea6" in result.stdout
    assert "é" in result.stdout
