"""All secrets here are made up."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_doctor import Diagnosis, Evidence, Report
from mlflow_doctor.core import storage
from mlflow_doctor.core.errors import describe
from mlflow_doctor.core.secrets import data_without_secrets, error_text, params_without_secrets, without_secrets
from mlflow_doctor.render.html import notebook_frame

LONG = "SEKRET0123456789abcdefghij"
FORMS = [
    "could not clone https://ghp_SEKRET@git.invalid/a.git",
    "git+https://SEKRET:x-oauth-basic@git.invalid/a.git",
    "postgresql://user:SEKRET/x@db.invalid/db",
    "mysql+pymysql://user:a@b/SEKRET@db.invalid/db",
    "redis://:SEKRET@cache.invalid:6379/0",
    "403 for https://a.invalid/c?sv=1&sig=SEKRET%2B&se=2",
    "https://a.invalid/o?X-Amz-Credential=SEKRET&X-Amz-Signature=SEKRET&X-Amz-Security-Token=SEKRET",
    "url=https://a.invalid/v1?key=SEKRET",
    "host=db.invalid user=u password=a&SEKRET dbname=d",
    "password = 'two SEKRET words'",
    "Server=a;Uid=b;Pwd=SEKRET;Encrypt=yes",
    "mssql+pyodbc:///?odbc_connect=UID%3Dsa%3BPWD%3DSEKRET",
    "AccountName=a;AccountKey=SEKRET==;EndpointSuffix=b",
    "401 {'Authorization': 'Bearer SEKRET'}",
    "Authorization: Basic SEKRET==",
    "sent Bearer SEKRET and failed",
    "Cookie: theme=dark; id=SEKRET",
    '{"apiKey": "SEKRET", "client_secret": "SEKRET"}',
    '{\\"password\\": \\"SEKRET\\"}',
    "headers={'x-api-key': b'SEKRET'}",
    "Command '['hf', 'login', '--token', 'hf_SEKRET']' returned non-zero exit status 1.",
    "train.py --hub-token=SEKRET --api_key SEKRET --password 'SEKRET x'",
    "curl -u me:SEKRET https://a.invalid",
    f"wandb login {LONG}",
    "HF_TOKEN=SEKRET AWS_SECRET_ACCESS_KEY=SEKRET PGPASSWORD=SEKRET python train.py",
    "Args(hub_token='SEKRET', lr=0.1)",
    "Invalid token: SEKRET",
    f"Incorrect key hf_{LONG}, sk-proj-{LONG} or eyJ{LONG}.{LONG}.{LONG}",
    "https://hooks.slack.com/services/T0/B0/SEKRET",
    "-----BEGIN RSA PRIVATE KEY-----\nSEKRET\n-----END RSA PRIVATE KEY-----",
    f"loaded:\n  SEKRET\n  {LONG}\n  SEKRET==\n  -----END PRIVATE KEY-----",
    f"[rank0]: {LONG}\r\n[rank0]: SEKRET\r\n[rank0]: -----END EC PRIVATE KEY-----",
    repr(f"{LONG}\nSEKRET\n-----END PRIVATE KEY-----"),
    "a key with both ends cut off\n" + "MIIEvQSEKRETqhki" * 4 + "\n",
    "\x1b[36mapi_key\x1b[0m=\x1b[35mSEKRET\x1b[0m",
    repr("\x1b[1;36mpassword\x1b[m: SEKRET"),
    "auth_header=SEKRET, api_key_value: SEKRET",
    "headers=[('Accept', 'json'), ('X-Api-Key', 'SEKRET'), (b'Authorization', b'Basic SEKRET')]",
    '[["X-Auth-Token", "SEKRET"], ["Accept", "json"], ["Cookie", "id=SEKRET"]]',
    "env=[{'name': 'HF_TOKEN', 'value': 'SEKRET'}]",
    "get(url, auth=('me', 'SEKRET'))",
]


@pytest.mark.parametrize("text", FORMS)
def test_a_secret_is_hidden(text):
    hidden = without_secrets(text)
    assert "SEKRET" not in hidden
    assert without_secrets(hidden) == hidden


def test_the_text_around_a_secret_stays():
    assert without_secrets("postgresql://me:s3cr@t@db/x?token=abc&a=1") == "postgresql://me:***@db/x?token=***&a=1"
    assert without_secrets("connect(password=abc) failed") == "connect(password=***) failed"


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=512, eos_token_id=2, pad_token='<pad>', token=None, use_auth_token=True, token: 50256",
        "Set tokenizer.pad_token = tokenizer.eos_token, or pass --token --verbose.",
        "KeyError: 'labels'. Missing key: model.fc.weight, in the forward pass: layer 3",
        "abfss://container@account.invalid/data and http://localhost:5000/models/a@champion",
        "Model signature: inputs [double]; exit code=137; password_file=/run/db",
        "['token', 'label'] not in index; ('pad_token', '<pad>'); secret_loss=nan, secret_loss: 1.2e-05",
        "\x1b[31mcommit\x1b[0m\n" + "0123456789abcdef" * 4,
        "Tried to allocate 2.00 GiB at /data/task-0123456789-0123456789/train.py:12 in main",
    ],
)
def test_ordinary_text_is_unchanged(text):
    assert without_secrets(text) == text


def test_params_are_hidden_by_name_and_by_form():
    secret = [
        "hub_token",
        "HF_TOKEN",
        "model/apiKey",
        "db.password",
        "aws_secret_access_key",
        "wandb_key",
        "webhook_url",
    ]
    assert set(params_without_secrets(dict.fromkeys(secret, "abc")).values()) == {"***"}
    assert params_without_secrets({"vendor_key": LONG, "data": "s3://a:b@c/d"}) == {
        "vendor_key": "***",
        "data": "s3://a:***@c/d",
    }
    plain = {
        **dict.fromkeys(("max_tokens", "eos_token_id", "tokens_per_step", "num_key_value_heads", "pass_at_k"), "8"),
        **dict.fromkeys(("tokenizer", "eos_token", "label_key", "token_type", "author", "monkey"), "text"),
        "hub_token": "<HUB_TOKEN>",
        "password": "None",
    }
    assert params_without_secrets(plain) == plain


@given(st.sampled_from(FORMS), st.integers(200, 310))
def test_a_secret_that_straddles_the_cut_is_hidden(text, padding):
    assert "SEK" not in describe(ValueError(f"{'x' * padding} {text}"))


def test_the_value_of_a_secret_variable_is_hidden_wherever_it_stands(monkeypatch):
    monkeypatch.setenv("VENDOR_API_KEY", "plain-SEKRET")
    monkeypatch.setenv("PWD", "/home/me/project")
    assert error_text(OSError("plain-SEKRET was refused in /home/me/project")) == "*** was refused in /home/me/project"


def test_a_variable_counts_from_when_it_is_set_and_a_plain_word_only_in_a_sentence(monkeypatch, tmp_path):
    assert without_secrets("401 for x9SEKRET4") == "401 for x9SEKRET4"
    monkeypatch.setenv("VENDOR_TOKEN", "x9SEKRET4")
    monkeypatch.setenv("DB_PASSWORD", "training")
    monkeypatch.setenv("VENDOR_CREDENTIALS", str(tmp_path))
    assert without_secrets("401 for x9SEKRET4") == "401 for ***"
    assert without_secrets("training was refused") == "*** was refused"
    for text in ("training", "see training-in-eval-mode", f"cannot read {tmp_path}"):
        assert without_secrets(text) == text


def test_the_lines_above_a_cut_key_stay():
    text = f"step 3 failed\n{LONG}\n-----END PRIVATE KEY-----\ndone"
    assert without_secrets(text) == "step 3 failed\n***-----END PRIVATE KEY-----\ndone"


def test_json_hides_pairs_and_keys_and_loses_no_entry():
    data = {"headers": [("Accept", "json"), ("X-Api-Key", "SEKRET")], f"hf_{LONG}": 1, f"hf_{LONG}2": 2}
    stored = json.loads(storage.dumps(data))
    assert stored == {"headers": [["Accept", "json"], ["X-Api-Key", "***"]], "hf_***": 1, "hf_*** (3)": 2}


@given(st.lists(st.sampled_from(FORMS), min_size=1, max_size=4))
def test_secrets_stay_hidden_among_others_and_hiding_again_changes_nothing(texts):
    hidden = without_secrets("\n".join(texts))
    assert "SEKRET" not in hidden
    assert without_secrets(hidden) == hidden


def test_a_report_holds_no_secret_that_a_rule_quoted():
    text = "password=SEKRET"
    found = Diagnosis("a", "warning", text, text, evidence=[Evidence(text, text)], suggestions=[text], subject=text)
    report = Report(text, text, [found], notes=[text], settings={"rules": {"a": {"api_key": "SEKRET"}}})
    assert "SEKRET" not in json.dumps(report.to_dict()) + notebook_frame(report)


def test_the_version_of_a_package_that_is_named_like_a_secret_is_kept():
    packages = {"google-auth": "2.63.7", "azure-keyvault-secrets": "4.9.0b1"}
    assert data_without_secrets({**packages, "auth": "2f63.7"}) == {**packages, "auth": "***"}
    assert without_secrets("pip install 'google-auth==2.63.7'") == "pip install 'google-auth==2.63.7'"
