import contextlib
import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from optax_discriminative.examples import _pretrained, _vit
from optax_discriminative.examples._config import Settings
from optax_discriminative.examples._errors import UserError
from tests.helpers import DATA, assert_close, assert_equal


def load_model(directory, classes=("a", "b"), **settings):
    return _pretrained.load_model(Settings(model=str(directory), **settings), classes)


@pytest.fixture
def model_directory(tiny_models, tmp_path):
    return shutil.copytree(tiny_models / "dinov2", tmp_path / "model")


@pytest.mark.parametrize("case", ["dinov2", "vit"])
@pytest.mark.parametrize(
    ("settings", "atol"), [({}, 1e-4), ({"scan": True}, 1e-4), ({"dtype": "bfloat16"}, 0.05)]
)
def test_load_model_matches_transformers_at_another_size(tiny_models, case, settings, atol):
    reference = np.load(DATA / f"tiny_{case}.npz")
    source = load_model(tiny_models / case, (), image_size=12, **settings)
    tokens = jax.jit(source.model.apply)({"params": source.params}, reference["images"])
    assert_close(tokens, reference["tokens"], atol=atol)
    assert (abs(tokens - reference["tokens"]).max() > 1e-3) == ("dtype" in settings)


@pytest.mark.parametrize(("case", "size"), [("dinov2", 28), ("vit", 8)])
@pytest.mark.parametrize("scan", [False, True])
def test_export_has_tensors_of_transformers(tiny_models, tmp_path, case, size, scan):
    source = load_model(tiny_models / case, image_size=size, scan=scan)
    _pretrained.save_model(source, source.params, tmp_path)
    actual, expected = (
        safetensors.numpy.load_file(f / "model.safetensors") for f in (tmp_path, tiny_models / case)
    )
    backbone = {f"{case}.{name.removeprefix('vit.')}": x for name, x in expected.items()}
    head = {"classifier.weight": np.zeros((2, 32), "f4"), "classifier.bias": np.zeros(2, "f4")}
    assert_close(actual, {k: x for k, x in backbone.items() if "classifier" not in k} | head)
    assert json.loads((tmp_path / "config.json").read_text())["id2label"] == {"0": "a", "1": "b"}


@pytest.mark.parametrize("layout", ["one file", "shards", "shards without an index"])
def test_load_model_ignores_backup_files(model_directory, layout):
    expected, weights = (
        load_model(model_directory).params,
        safetensors.numpy.load_file(model_directory / "model.safetensors"),
    )
    for name in ("model_v2 (1)", "model - Copy", "model-00001-of-00002 (1)"):
        doubled = {name: 2 * x for name, x in weights.items()}
        safetensors.numpy.save_file(doubled, model_directory / f"{name}.safetensors")
    if layout != "one file":
        (model_directory / "model.safetensors").unlink()
        files = {
            name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(weights)
        }
        for file in set(files.values()):
            shard_weights = {name: x for name, x in weights.items() if files[name] == file}
            safetensors.numpy.save_file(shard_weights, model_directory / file)
    if layout == "shards":
        (model_directory / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": files})
        )
    assert_equal(load_model(model_directory).params, expected)


def test_load_model_raises_if_only_backup_files_exist(model_directory):
    shutil.copy(model_directory / "model.safetensors", model_directory / "model (1).safetensors")
    (model_directory / "model.safetensors").rename(model_directory / "model (2).safetensors")
    with pytest.raises(UserError, match=r"model \(2\).*Rename the one to use"):
        load_model(model_directory)


def test_load_model_reads_bfloat16_weights(model_directory):
    expected, file = (
        load_model(model_directory, image_size=28, param_dtype="bfloat16"),
        model_directory / "model.safetensors",
    )
    weights = safetensors.numpy.load_file(file)
    safetensors.numpy.save_file({k: x.astype(jnp.bfloat16) for k, x in weights.items()}, file)
    assert_equal(
        load_model(model_directory, image_size=28, param_dtype="bfloat16").params, expected.params
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n}", ', "last": 1,\n}', "after the field 'last'.*Remove the trailing comma"),
        ('"hidden_size": 16', '"hidden_size": "16"', "'hidden_size' of .*without quotes"),
        ('"mlp_ratio": 2', '"mlp_ratio": "2"', "'mlp_ratio' of .*without quotes"),
        ('"patch_size": 4', '"patch_size": 0', "'patch_size' of .*greater than 0"),
        ('"model_type"', '"type"', "is missing the field 'model_type'"),
        ('"num_attention_heads": 2', '"num_attention_heads": 3', "'num_attention_heads'"),
        ('"num_hidden_layers": 2', '"num_hidden_layers": 3', "do not contain 'encoder.layer.2"),
        ('"hidden_size": 16', '"hidden_size": 32', "has the shape"),
        ('"dinov2"', '"bert"', """'model_type' of .* has "bert", which"""),
        ('"gelu"', '"relu"', """'hidden_act' of .* has "relu", which"""),
        ('"use_swiglu_ffn": false', '"use_swiglu_ffn": true', "'use_swiglu_ffn' of .* has true"),
    ],
)
def test_read_config_error_names_file_and_field(model_directory, old, new, message):
    config = model_directory / "config.json"
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(UserError, match=message) as error:
        load_model(model_directory)
    assert str(config) in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_read_config_accepts_notepad_encoding(model_directory, encoding):
    expected, config = load_model(model_directory).model, model_directory / "config.json"
    config.write_text(config.read_text(), encoding, newline="\r\n")
    assert load_model(model_directory).model == expected


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", "[]", "must contain an object"),
        ("config.json", None, "Cannot read the model"),
        ("preprocessor_config.json", '{"image_std": ["0.5"]}', "'image_std'"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "Download it again"),
        ("model.safetensors", None, "contains no"),
    ],
)
def test_load_model_error_names_invalid_file(model_directory, file, content, message):
    (model_directory / file).write_text(content) if content else (model_directory / file).unlink()
    with pytest.raises(UserError, match=message) as error:
        load_model(model_directory)
    assert file in str(error.value)


def test_fetch_model_failure_is_one_line(monkeypatch):
    def fail(*args, **kwargs):
        raise ConnectionError("no route\nand many details")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(UserError, match=r"^'a/b' is not a directory.*\(no route\).*safetensors\.$"):
        load_model("a/b")


@pytest.mark.parametrize(("case", "patch", "eps"), [("vit", 16, 1e-12), ("dinov2", 14, 1e-6)])
def test_read_config_uses_the_defaults_of_transformers(tmp_path, case, patch, eps):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": case}))
    network = _vit.read_config(tmp_path).network
    assert (network.width, network.depth, network.heads, network.mlp_width) == (768, 12, 12, 3072)
    assert (network.patch, network.eps) == (patch, eps)


@contextlib.contextmanager
def serve_hub(files, is_gated):
    """Serves `files` on loopback, with a new connection for each request, and yields the URL."""
    commit = "0" * 40

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name, status = self.path.rpartition("/")[2], 200
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(name.encode()).hexdigest()}
            if "/tree/" in self.path:
                file_infos = [{"type": "file", "path": x, "size": 1, "oid": x} for x in files]
                body = json.dumps(file_infos).encode()
            elif self.path.startswith("/api/"):
                siblings = [{"rfilename": x} for x in files]
                body = json.dumps({"id": "a/b", "sha": commit, "siblings": siblings}).encode()
            elif is_gated:
                status, headers, body = 401, {"X-Error-Code": "GatedRepo"}, b""
            else:
                body = files[name]
            self.send_response(status)
            for header in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.end_to_end
@pytest.mark.parametrize(("is_gated", "message"), [(False, "has no classes"), (True, "log in")])
def test_download_into_an_empty_cache_with_a_long_timeout(
    model_directory, tmp_path, is_gated, message
):
    """The model has no head, so `--predict` ends once it is downloaded and read."""
    files = {path.name: path.read_bytes() for path in model_directory.iterdir()}
    command = [sys.executable, "-m", "optax_discriminative.examples.finetune_vit"]
    command += ["--model", "a/b", "--predict", __file__]
    with serve_hub(files, is_gated) as url:
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "cache"), "no_proxy": "127.0.0.1"}
        env |= {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_DISABLE_TELEMETRY": "1"}
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2
    assert message in result.stderr.splitlines()[-1]
