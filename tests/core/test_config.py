import pytest

from mlflow_doctor import Config, Doctor, DoctorError


def test_arguments_overrule_the_environment_which_overrules_pyproject(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text(
        '\ufeff[tool.mlflow-doctor]\nignore = ["plateau"]\nstop-on = "critical"\nprobe = false\n'
        "[tool.mlflow-doctor.rules.loss-spike]\nwindow = 10\nsigmas = 5\nratio = 2\n"
    )
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    monkeypatch.setenv("MLFLOW_DOCTOR_IGNORE", "overfitting, slow-steps")
    monkeypatch.setenv("MLFLOW_DOCTOR_RULES", "loss-spike.window=20,loss-spike.sigmas=6")
    config = Config.load({"rules": {"loss-spike": {"window": 30}}})
    assert (config.ignore, config.stop_on, config.probe) == (("overfitting", "slow-steps"), ("critical",), False)
    (spike,) = (rule for rule in Doctor(config)._rules.detectors if rule.rule == "loss-spike")
    assert (spike.window, spike.sigmas, spike.ratio) == (30, 6.0, 2.0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ignor": "plateau"}, "Did you mean 'ignore'"),
        ({"ignore": "platau"}, "Did you mean 'plateau'"),
        ({"stop_on": "critcal"}, "Did you mean 'critical'"),
        ({"select": 3}, "takes a list of names"),
        ({"probe": "maybe"}, "true or false"),
        ({"roles": {"los": "x"}}, "Did you mean 'loss'"),
        ({"roles": "loss"}, "pairs such as loss=my_metric"),
        ({"rules": {"loss-spike": 3}}, "needs the name of an option"),
        ({"rules": {"loss-spike": {"windw": 3}}}, "Did you mean 'window'"),
        ({"rules": {"loss-spike": {"window": 2.5}}}, "takes a whole number"),
        ({"rules": {"loss-spike": {"window": -1}}}, "cannot be negative"),
        ({"rules": {"loss-spike": {"ratio": "big"}}}, "takes a number"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(DoctorError, match=message):
        Doctor(settings)


@pytest.mark.parametrize("plugins", [{"notify": "slack://hunter2"}, "slack://hunter2", [{"urls": "slack://hunter2"}]])
def test_a_mistake_in_a_plugins_settings_does_not_quote_the_secret(plugins):
    with pytest.raises(DoctorError) as raised:
        Config(plugins=plugins)
    assert "hunter2" not in str(raised.value)


def test_roles_may_be_written_either_way_round():
    assert Config(roles={"objective": "loss"}) == Config(roles="loss=objective")


def test_a_mistyped_variable_is_an_error_and_a_plugins_is_not(monkeypatch):
    monkeypatch.setenv("MLFLOW_DOCTOR_NOTIFY_URLS", "json://127.0.0.1")
    assert Config.load() == Config()
    monkeypatch.setenv("MLFLOW_DOCTOR_IGNOR", "plateau")
    with pytest.raises(DoctorError, match="Did you mean MLFLOW_DOCTOR_IGNORE"):
        Config.load()


def test_a_plugins_settings_stay_out_of_reports():
    doctor = Doctor({"ignore": "plateau", "plugins": {"notify": {"urls": "slack://secret"}}})
    assert doctor.report().to_dict()["settings"] == {"ignore": ["plateau"]}
