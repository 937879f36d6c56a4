"""The Python in the README and the docs runs, and their links lead somewhere."""

import re
from pathlib import Path

import naive
import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=name_of)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    Path("cluster_configs").symlink_to(ROOT / "cluster_configs")
    Path("events").mkdir()
    for part in range(2):
        rows = naive.blobs(1000, spread=1)[0][part::2]
        pd.DataFrame(rows, columns=list("abcd")).to_parquet(f"events/{part}.parquet")
    names = {}
    for code in code_of(page):
        exec(compile(code, str(page), "exec"), names)


def test_links_lead_somewhere():
    broken = [
        (name_of(page), target)
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
        if not (page.parent / target).exists()
    ]
    assert not broken
