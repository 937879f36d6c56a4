import subprocess
import sys

from dkmeans.cli.imports import _put_off


def test_a_command_leaves_scipy_stats_for_whoever_needs_it(tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n0,0\n0,1\n9,9\n9,8\n")
    script = """
import sys
from dkmeans.cli import main

main("fit t.csv -k 2 --standardize --model m.dkm".split(), standalone_mode=False)
from sklearn.preprocessing import QuantileTransformer

normal = QuantileTransformer(n_quantiles=3, output_distribution="normal")
print("scipy.stats" in sys.modules, normal.fit_transform([[1], [2], [3]])[1, 0])
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.splitlines()[-1] == "False 0.0"


def test_a_module_that_is_put_off_is_imported_by_its_first_use(tmp_path, monkeypatch, capsys):
    (tmp_path / "put_off_module.py").write_text("print('imported'); answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    with _put_off("put_off_module"):
        module = __import__("put_off_module")
    assert (capsys.readouterr().out, "put_off_module" in sys.modules) == ("", False)
    assert (module.answer, capsys.readouterr().out) == (42, "imported\n")
    del sys.modules["put_off_module"]
