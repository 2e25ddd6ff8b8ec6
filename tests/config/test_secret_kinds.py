"""Each kind of credential stays out of files, logs and exports, and harmless values stay in."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from optiserve.config.dump import dump_config, load_stored
from optiserve.config.identity import study_identity
from optiserve.config.secrets import Redactor
from optiserve.plan.model import read_model
from optiserve.records.errors import InputError
from optiserve.store.claim import differences
from tests.config.files import study

MARK = "hush4711"
TAIL = "A1b2" * 7
BY_NAME = [
    *("MISTRAL_KEY", "GH_TOKEN_3", "HF_TOKEN2", "HUB_TOKEN_READONLY", "API_KEY_BACKUP", "HFTOKEN"),
    *("DB_PASS", "MYSQL_PWD", "REGISTRY_AUTH", "API_TOKENS", "ALERT_WEBHOOK_URL", "ERRORS_DSN"),
    *("STORAGE_SAS", "BLOB_CONNECTION_STRING", "signingKeyOld", "CLIENT_SECRETS", "SVC_CREDS"),
]
BY_FORM = [
    f"Authorization=Basic {MARK}",
    f"tenant=blue,Authorization=Basic%20{MARK}",
    f"Proxy-Authorization: Negotiate {MARK}",
    f'Authorization: Digest username="me", response="{MARK}"',
    f"Authorization: AWS4-HMAC-SHA256 Credential=a/b, Signature={MARK}",
    f"Basic {MARK}==",
    f"X-Api-Key: {MARK}",
    f"Cookie: theme=dark; session={MARK}",
    f"https://store.test/m?sp=r&sig={MARK}%3D&sr=b",
    f"https://store.test/m?X-Amz-Credential={MARK}%2Fs3&X-Amz-Signature={MARK}0",
    f"https://store.test/m?X-Goog-Algorithm=RSA&X-Goog-Signature={MARK}",
    f"https://store.test/m?Expires=1&Signature={MARK}",
    f"https://functions.test/run?code={MARK}",
    f"AccountName=me;AccountKey={MARK}+/==;EndpointSuffix=store.test",
    f"Server=db;Uid=me;Pwd=two {MARK};",
    f"host=db user=me password={MARK}",
    f"me:{MARK}@tcp(db:3306)/runs",
    f"postgresql://me:a/{MARK}@db/runs",
    f"https://{MARK}@errors.test/42",
    f"https://hooks.chat.test/services/T0/B0/{MARK}",
    f"https://chat.test/api/webhooks/1/{MARK}",
    f"evaluate --limit 5 --api-key {MARK}",
    f'{{"extra": "{{\\"api_key\\": \\"{MARK}\\"}}"}}',
    *(f"{prefix}{MARK}{TAIL}" for prefix in ("sk-proj-", "ghp_", "glpat-", "xoxb-", "AIza")),
    f"eyJ{TAIL}.{MARK}.{TAIL}",
]
HARMLESS = {
    "MAX_TOKENS": ["16", "32"],
    "TOKEN_BUDGET_2": ["4096", "8192"],
    "VLLM_MULTI_STREAM_GEMM_TOKEN_THRESHOLD": ["0", "1024"],
    "VLLM_FUSE_TOKEN_DISPATCH": ["0", "1"],
    "PROMPT_CACHE_KEY": ["release-2026", "release-2027"],
    "KEY_PREFIX": ["studies/chat-1", "studies/chat-2"],
    "TLS_KEY": ["/etc/tls/server.key", "/etc/tls/other.key"],
    "AUTH_MODE": ["disabled", "token"],
    "TOKEN_URL": ["https://login.test/v2/token", "http://login.test:8000/users/a@b"],
    "EXTRA_HEADERS": ["Accept=application/json", "team=blue"],
    "IMAGE": ["vllm/vllm-openai:v1@sha256:12ab34", "ssh://git@code.test:22/sk-small"],
}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, MARK) for name in BY_NAME),
        *(("SETTING", value) for value in BY_FORM),
        ("TRACE_HEADERS", f"tenant=blue,x-team={MARK}"),
        ("IDENTITY", f"-----BEGIN PRIVATE KEY-----\n{MARK}\n-----END PRIVATE KEY-----"),
    ],
)
def test_a_credential_reaches_neither_the_stored_study_nor_a_log(name, value):
    config = study(env={name: value})
    assert MARK not in dump_config(config)
    assert MARK not in Redactor.of(config, {}).text(f"starting\nconnecting with {value}\nready\n")


def test_a_log_loses_credentials_that_the_study_does_not_hold():
    lines = [*BY_FORM, *(f"{name}={MARK}" for name in BY_NAME)]
    shown = Redactor().text("\n".join(f"INFO {line}" for line in lines)).splitlines()
    assert len(shown) == len(lines)
    assert [line for line in shown if MARK in line] == []


def test_a_signed_url_keeps_all_but_its_signature():
    text = dump_config(study(env={"SOURCE": f"https://store.test/m?sp=r&sig={MARK}&sr=b"}))
    assert "https://store.test/m?sp=r&sig=<redacted>&sr=b" in text


def test_a_model_behind_a_signed_url_is_named_without_its_signature():
    with pytest.raises(InputError, match=r"m\?sig=<redacted>' is neither"):
        read_model(f"https://localhost/m?sig={MARK}")


def test_harmless_values_stay_readable_and_can_be_tuned():
    tuned = {name: {"values": values, "reason": "worth a try"} for name, values in HARMLESS.items()}
    fixed = {name: values[0] for name, values in HARMLESS.items()}
    server = {"ssl-keyfile": "server-2026.pem", "allowed-headers": ["X-Request-Id"]}
    assert "redacted" not in dump_config(study(env=fixed, tune_env=tuned, server=server))
    log = (
        "SamplingParams(max_tokens=16, stop_token_ids=[151643]) eos_token='</s>' hf_token=None\n"
        "KeyError: 'model.layers.0' Invalid token: expected a number. Basic arithmetic\n"
    )
    assert Redactor().text(log) == log


FRAGMENTS = [
    *("Bearer", "Basic", "api_key", "Authorization", "X_KEY_2", "--hf-token", "Cookie", "pwd"),
    *("=", ": ", ":", " ", "\n", '"', "'", "[", ";", "@", "://", "?sig=", MARK, "None", "é\ud800"),
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_a_block_of_lines_comes_out_as_its_lines_do(text):
    assert KNOWING.text(text) == "\n".join(map(KNOWING.text, text.split("\n")))


KNOWING = Redactor(["first-line-1\nsecond-line-2"])


def test_a_rotated_credential_is_the_same_study_and_another_setting_is_not():
    def identity(key, level="1"):
        return study_identity(study(env={"MISTRAL_KEY": key, "LEVEL": level}))

    stored = {name: str(digest) for name, digest in identity("first-key-1").items()}
    assert differences(stored, identity("second-key-2")) == []
    assert differences(stored, identity("first-key-1", level="2")) == ["env"]


def test_a_run_of_the_first_release_that_stored_a_credential_is_still_the_same_study():
    def identity(level):
        return study_identity(study(env={"MISTRAL_KEY": MARK, "HF_TOKEN": "t", "LEVEL": level}))

    # As the first release computed it, with MISTRAL_KEY in clear and HF_TOKEN hidden.
    stored = {"env": "9bf8252557e76ffabd0e30c8791f061b0178d0c7b5be5db4643c4319933c3f9c"}
    assert differences(stored, identity("1")) == []
    assert differences(stored, identity("2")) == ["env"]


def test_a_study_that_was_stored_with_a_credential_is_read_without_it(tmp_path):
    text = dump_config(study(env={"MISTRAL_KEY": "any-key-1", "COPY": "any-key-1"}))
    (tmp_path / "study.yaml").write_text(
        text.replace("<redacted>", MARK).replace("any-key-1", MARK)
    )
    stored = load_stored(tmp_path / "study.yaml")
    assert stored.env == {"MISTRAL_KEY": "<redacted>", "COPY": "<redacted>"}
