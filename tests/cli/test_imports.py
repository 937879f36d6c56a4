import subprocess
import sys

from dkmeans.cli.imports import _put_off


def test_a_command_leaves_scipy_stats_for_whoever_needs_it():
    script = (
        "import sys; from dkmeans.cli.imports import import_libraries; import_libraries();"
        "import scipy; print(scipy.stats.rankdata([5, 2]));"
        "from sklearn.metrics import roc_auc_score; print(roc_auc_score([0, 1], [0, 1]))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split("\n")[:2] == [
        "[2. 1.]",
        "1.0",
    ]


def test_a_module_that_is_put_off_is_imported_by_its_first_use(tmp_path, monkeypatch, capsys):
    (tmp_path / "put_off_module.py").write_text("print('imported'); answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    with _put_off("put_off_module"):
        module = __import__("put_off_module")
    assert (capsys.readouterr().out, "put_off_module" in sys.modules) == ("", False)
    assert (module.answer, capsys.readouterr().out) == (42, "imported\n")
    del sys.modules["put_off_module"]
