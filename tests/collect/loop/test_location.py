import os
import sys
import sysconfig

from mlflow_doctor.collect.loop.location import installed_path, shown_path


def test_what_pip_put_in_a_folder_of_its_own_is_a_library(tmp_path, monkeypatch):
    for name in ("vendor/six-1.0.dist-info", "project/six-1.0.dist-info", "sources"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", ["", *(str(tmp_path / each) for each in ("vendor", "project", "sources"))])
    assert shown_path(str(tmp_path / "vendor/six.py")) == ""
    assert installed_path(str(tmp_path / "vendor/six.py")) == "six.py"
    assert installed_path("/usr/lib/python3/dist-packages/timm/layers/mlp.py") == "timm/layers/mlp.py"
    assert shown_path(str(tmp_path / "project/train.py")) == "train.py"
    assert shown_path(str(tmp_path / "sources/model.py")) == str(tmp_path / "sources/model.py")


def test_the_entry_point_of_an_installed_program_is_no_code_of_the_users():
    assert shown_path(os.path.join(sysconfig.get_path("scripts"), "torchrun")) == ""
