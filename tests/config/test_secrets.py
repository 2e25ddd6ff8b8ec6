import pytest

from optiserve.config.dump import dump_config, load_stored
from optiserve.config.secrets import Redactor, is_secret, redact_settings
from tests.config.files import load, refusal, study


@pytest.mark.parametrize(
    "name",
    [
        "api-key",
        "--hf_token",
        "HF_TOKEN",
        "AWS_SECRET_ACCESS_KEY",
        "PGPASSWORD",
        "apiKey",
        "x.password",
    ],
)
def test_credentials_are_known_by_name(name):
    assert is_secret(name)


@pytest.mark.parametrize(
    "name",
    [
        "max-num-batched-tokens",
        "tokenizer",
        "long-prefill-token-threshold",
        "TOKENIZERS_PARALLELISM",
        "eos_token",
        "allow-credentials",
        "RAY_AUTH_TOKEN_PATH",
        "ssl-keyfile",
    ],
)
def test_tokens_of_text_and_paths_are_not(name):
    assert not is_secret(name)


def test_no_secret_reaches_the_stored_study(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hush-from-variable")
    config = load(
        tmp_path,
        """
        server:
          model: org/model
          api-key: [hush-key-one, hush2]
          hf-token: true
          max-num-batched-tokens: 2048
          response-role: as-${MY_TOKEN}
          kv-transfer-config: '{"kv_connector_extra_config": {"password": "hush json"}}'
          model-loader-extra-config: {access_key: hush-nested}
        env: {HF_TOKEN: hush-env, HTTPS_PROXY: "http://me:hush@p@proxy:3128"}
        optimization: {storage: "postgresql://me:hush%2Fdb@db/x?sslpassword=hush-ssl"}
        benchmark:
          engine: vllm
          runs:
            - {name: r, args: {header: ["Authorization=Bearer hush-bearer", X-Api-Key=hush-header]}}
        execution: {vllm_command: [docker, run, -e, HF_TOKEN=hush-docker, image]}
        quality: {command: [evaluate, --api-key, hush3, --limit, 5]}
        """,
    )
    text = dump_config(config)
    assert "hush" not in text and "json" not in text
    (tmp_path / "study.yaml").write_text(text)
    monkeypatch.delenv("MY_TOKEN")
    stored = load_stored(tmp_path / "study.yaml")
    assert stored.server["max-num-batched-tokens"] == 2048 and stored.server["hf-token"] is True
    assert stored.optimization.storage.startswith("postgresql://me:<redacted>@db/x")
    assert stored.quality.command == ("evaluate", "--api-key", "<redacted>", "--limit", "5")
    assert config.server["api-key"] == ["hush-key-one", "hush2"]


def test_a_password_that_is_a_common_word_does_not_spoil_the_stored_study(tmp_path):
    storage = "postgresql://me:postgres@db/x"
    config = study(experiment={"name": "postgres"}, optimization={"storage": storage})
    (tmp_path / "study.yaml").write_text(dump_config(config))
    stored = load_stored(tmp_path / "study.yaml")
    assert stored.experiment.name == "postgres"
    assert stored.optimization.storage == "postgresql://me:<redacted>@db/x"


def test_logs_and_commands_lose_known_secrets_and_keep_the_rest():
    redactor = Redactor.of(study(server={"api-key": "test"}), {"GH_TOKEN": "inherited-1", "A": "b"})
    line = "args: {'api_key': ['test'], 'max_tokens': 5} latest inherited-1 hf_token=None"
    assert redactor.text(line) == (
        "args: {'api_key': ['<redacted>'], 'max_tokens': 5} latest <redacted> hf_token=None"
    )
    assert redactor.argv(["--api-key", "x", "y", "--hf-token=-z", "--tokenizer", "t"]) == [
        *("--api-key", "<redacted>", "<redacted>", "--hf-token=<redacted>", "--tokenizer", "t")
    ]
    assert redact_settings({"api-key": 1234, "seed": 1234}) == {
        "api-key": "<redacted>",
        "seed": 1234,
    }


@pytest.mark.parametrize(
    "text",
    [
        "tune: {api-key: [hush-1, hush-2]}",
        "tune: {hf-tok: [hush-1]}",
        "tune: {kv-transfer-config: [{password: hush-1}]}",
        "tune_env: {CACHE_URL: ['redis://:hush-1@cache']}",
    ],
)
def test_a_secret_cannot_be_tuned(tmp_path, text):
    message = refusal(tmp_path, text)
    assert "holds a secret" in message and "hush" not in message


def test_an_error_does_not_quote_a_secret(tmp_path):
    message = refusal(tmp_path, "optimization: {trials: 'postgresql://me:hush@db/x'}")
    assert "not a number" in message and "hush" not in message
