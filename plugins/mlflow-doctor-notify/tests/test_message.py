import pytest
from mlflow_doctor_notify.message import Notice, compose, plain
from mlflow_doctor_notify.settings import Settings

from mlflow_doctor import Config, Diagnosis, DoctorError, RunContext


def test_a_message_says_what_where_and_what_to_try():
    found = Diagnosis("non-finite", "critical", "grad_norm is NaN", step=7, suggestions=["Use bf16.", "Or not."])
    assert compose([Notice("bold-owl", "http://127.0.0.1/#/runs/1", found)], 1) == {
        "title": "mlflow-doctor: non-finite in bold-owl",
        "body": "CRITICAL non-finite in bold-owl at step 7: grad_norm is NaN\nTry: Use bf16.\nhttp://127.0.0.1/#/runs/1",
        "notify_type": "failure",
    }


@pytest.mark.parametrize(
    "markup", ["@everyone", "<!channel>", "<@U1>", "](", "*a*", "_a_", "`", "~~", "||", "<b>", "://x", "\nB", "\u202e"]
)
def test_a_users_text_stays_text(markup):
    text = f"a {markup} z"
    message = compose([Notice(text, None, Diagnosis("crashed", "critical", text, suggestions=[text]))], 1)
    assert markup not in message["title"] + message["body"]
    assert plain(text, 80).startswith("a ") and plain(text, 80).endswith("z")


def test_a_flood_fits_in_one_message():
    notice = Notice(
        "r" * 999, "u" * 250, Diagnosis("c" * 99, "critical", "://" * 999, step=10**9, suggestions=["s" * 999])
    )
    message = compose([notice] * 10, 5000)
    assert len(message["title"] + message["body"]) < 1000
    assert message["body"].endswith(f"And {5000 - message['body'].count('CRITICAL'):,} more.")


def settings(**table):
    return Settings.of(RunContext("", Config(plugins={"notify": table})))


def test_the_environment_overrules_the_table(inbox):
    found = settings(urls=["json://127.0.0.1/other"], severity="critical")
    assert (found.urls, found.severity, found.interval) == ((inbox.url,), "critical", 60)
    assert "hunter2" not in repr(found)


@pytest.mark.parametrize("table", [{"severity": "hunter2"}, {"interval": "hunter2"}, {"interval": -1}, {"hunter2": 1}])
def test_a_mistake_is_named_without_its_value(inbox, table):
    with pytest.raises(DoctorError, match="notify setting") as error:
        settings(**table)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("between", [" ", ",", ", ", " ,", ";", ",\n"])
def test_urls_are_separated_as_apprise_separates_them(between):
    urls = ("mailto://127.0.0.1?to=a,b", "json://127.0.0.1/b")
    assert settings(urls=between.join(urls) + between).urls == urls
    assert settings(urls=[between.join(urls)]).urls == urls
