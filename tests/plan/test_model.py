"""Reading a model: configs, headers, the cache and the Hub."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import HfApi, constants, hf_hub_url
from hypothesis import given, settings
from hypothesis import strategies as st

from optiserve.gpus.catalogue import CARDS
from optiserve.plan.architecture import shape_of
from optiserve.plan.assessment import assess
from optiserve.plan.hardware import Hardware
from optiserve.plan.model import read_model
from optiserve.plan.planner import Planner
from optiserve.plan.shape import UnknownModel
from optiserve.records.errors import InputError
from tests.plan.models import (
    DENSE,
    GIB,
    HYBRID,
    LATENT,
    MULTIMODAL,
    SPARSE,
    WINDOWED,
    folder,
    header,
    planner,
)

TENSORS = {
    "model.embed_tokens.weight": ("F32", [2**15, 2**15]),
    "model.layers.0.mlp.down_proj.qweight": ("I32", [2**15, 2**15]),
    "model.layers.32.draft.weight": ("BF16", [2**15, 2**15]),
}


def weights_gib(shape, **settings):
    return Planner(shape, Hardware(CARDS["B300"])).fit(settings).weights_gib


def test_parameters_of_known_models():
    assert shape_of("m", DENSE).parameters == pytest.approx(8_030_261_248, rel=1e-5)
    mixtral = shape_of("m", SPARSE | {"vocab_size": 32000})
    assert mixtral.parameters == pytest.approx(46.70e9, rel=1e-3)
    assert mixtral.active_parameters == pytest.approx(12.88e9, rel=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "novel"},
        {"architectures": ["NovelForCausalLM"]},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"layer_types": ["novel_attention"] * 32},
        {"hidden_size": None},
        {"quantization_config": {"quant_method": "novel"}},
    ],
)
def test_what_is_not_known_is_not_guessed(tmp_path, change):
    with pytest.raises(UnknownModel):
        read_model(str(folder(tmp_path, DENSE | change)))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from([DENSE, SPARSE, WINDOWED, LATENT, HYBRID, MULTIMODAL]), st.data())
def test_a_damaged_config_is_sized_or_called_unknown(config, data):
    extra = ["rope_scaling", "quantization_config", "layer_types", "architectures", "head_dim"]
    key = data.draw(st.sampled_from([*config, *extra]))
    value = data.draw(st.sampled_from([None, 0, -1, 1, 2.5, "x", [], [1], {"a": 1}, float("nan")]))
    try:
        shape = shape_of("m", config | {key: value})
    except UnknownModel as error:
        assert "cannot size m" in str(error)
    else:
        assert assess(Planner(shape, Hardware(CARDS["H100"])), {}, {}).plan.reason


@pytest.mark.parametrize(
    ("described", "bits"),
    [
        ({"quant_method": "fp8"}, 8),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, 4.125),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, 4.625),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"g": {"weights": {"num_bits": 4, "group_size": 64}}},
            },
            4.25,
        ),
    ],
)
def test_quantized_weights_keep_their_embeddings(described, bits):
    embeddings = 2 * 128256 * 4096
    expected = (2 * embeddings + (8_030_261_248 - embeddings) * bits / 8) / GIB
    shape = shape_of("m", DENSE | {"quantization_config": described})
    assert weights_gib(shape) == pytest.approx(expected, abs=0.04)


def test_ignored_modules_stay_unquantized():
    described = {"quant_method": "fp8", "ignore": ["re:.*self_attn.*", "mlp.gate"]}
    shape = shape_of("m", SPARSE | {"quantization_config": described})
    assert shape.quantization.parts == {"mlp", "experts"}


def test_quantization_by_flag_by_name_and_by_side_file(tmp_path):
    by_flag = planner().fit({"quantization": "fp8"}).weights_gib
    named = read_model(str(folder(tmp_path, name="Big-8B-FP8-dynamic")))
    assert weights_gib(named) == by_flag < 9
    assert "Only its name" in named.notes[0]
    path = folder(tmp_path)
    side = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (path / "hf_quant_config.json").write_text(json.dumps(side))
    shape = read_model(str(path))
    assert weights_gib(shape) == by_flag
    assert shape.quantization.fp8_cache


def test_headers_give_the_size_that_is_loaded(tmp_path):
    path = folder(tmp_path)
    (path / "model.safetensors").write_bytes(header(TENSORS))
    shape = read_model(str(path))
    # 32-bit floats are cast to 16, packed integers are not, and the draft layer is skipped.
    assert weights_gib(shape) == pytest.approx(2 + 4, abs=0.04)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model-00001-of-00002.safetensors", header(TENSORS)),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "absent.safetensors"}}'),
    ],
)
def test_an_incomplete_download_falls_back_to_the_config(tmp_path, name, content):
    path = folder(tmp_path)
    (path / name).write_bytes(content)
    assert weights_gib(read_model(str(path))) == pytest.approx(14.99, abs=0.01)


def test_overrides_change_the_shape(tmp_path):
    shape = read_model(str(folder(tmp_path)), {"hf-overrides": '{"num_hidden_layers": 2}'})
    assert len(shape.layers) == 2


def point_hub_at(monkeypatch, port):
    """The client reads HF_ENDPOINT only when it is imported."""
    endpoint = f"http://127.0.0.1:{port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    assert hf_hub_url("org/open", "config.json").startswith(endpoint)
    assert HfApi().endpoint == endpoint


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on loopback that holds `org/open`. It yields the paths that were asked for."""
    files = {"config.json": json.dumps(DENSE).encode(), "model.safetensors": header(TENSORS)}
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            body = files.get(self.path.removeprefix("/org/open/resolve/main/"))
            self.send_response(200 if body else 401)
            self.send_header("Content-Length", str(len(body or b"")))
            self.send_header("ETag", '"e"')
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_hub_at(monkeypatch, server.server_port)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield asked
        server.shutdown()


def test_the_hub_gives_config_and_headers_and_nothing_is_stored(hub, tmp_path):
    assert weights_gib(read_model("org/open")) == pytest.approx(6, abs=0.04)
    assert not (tmp_path / "hub").exists()


def test_a_cached_or_simulated_model_needs_no_network(hub, tmp_path):
    repository = tmp_path / "hub" / "models--org--cached"
    (repository / "snapshots").mkdir(parents=True)
    folder(repository / "snapshots", name="abc")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    assert read_model("org/cached").family == "llama"
    assert "built-in" in read_model("Qwen/Qwen3-8B", simulated=True).notes[0]
    assert hub == []


def test_a_gated_model_names_the_remedy_or_comes_from_the_table(hub):
    with pytest.raises(InputError, match=r"(?s)401.*HF_TOKEN"):
        read_model("org/gated")
    shape = read_model("meta-llama/Llama-3.1-8B-Instruct")
    assert shape.parameters == shape_of("m", DENSE).parameters
    assert "built-in" in shape.notes[0]


def test_an_unreachable_hub_is_bad_input(hub, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point_hub_at(monkeypatch, closed.getsockname()[1])
        with pytest.raises(InputError, match="cannot be reached"):
            read_model("org/open")


def test_a_folder_that_is_no_model(tmp_path):
    with pytest.raises(InputError, match="neither a folder nor a Hub id"):
        read_model(str(tmp_path / "absent"))
    with pytest.raises(InputError, match="Cannot read"):
        read_model(str(tmp_path))
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(InputError, match="not JSON"):
        read_model(str(tmp_path))
