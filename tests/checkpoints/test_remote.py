"""gs:// names against a fake file system, and Kaggle's through kagglehub against a local server."""

import http.server
import io
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import gemma_jax as gj
from gemma_jax.checkpoints.resolve import open_checkpoint, read_config
from gemma_jax.checkpoints.sources import fetch_towers, local_path
from gemma_jax.data.readers import read_records
from tests import producers
from tests.checkpoints.test_google_lora import CONFIG, FACTORS, RUN, assert_is_trained
from tests.checkpoints.test_sources import local_server
from tests.producers import DEMO, values


@pytest.fixture
def bucket(storage, tmp_path, monkeypatch):
    """The folder that gs://bucket serves."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    storage.root = tmp_path / "bucket"
    storage.root.mkdir()
    return storage.root


def cached_files(tmp_path):
    files = (tmp_path / "cache").rglob("*")
    return sorted(file.name for file in files if file.is_file() and file.suffix != ".lock")


def test_only_the_files_needed_come_from_a_bucket_and_only_once(bucket, storage, reference):
    folder = producers.saved(reference, bucket / "model", max_shard_size="200KB")
    needed = {f"model/{file.name}" for file in folder.iterdir()}
    (folder / "optimizer.pt").write_text("unwanted")
    assert read_config("gs://bucket/model").width == 64
    assert storage.sent == ["model/config.json"]
    producers.assert_matches(reference, "gs://bucket/model/")
    open_checkpoint(Path("gs://bucket/model"))
    assert sorted(storage.sent) == sorted(needed)


def test_a_changed_or_deleted_object_is_never_read_from_the_cache(bucket, base):
    folder = shutil.copytree(base, bucket / "model")
    before = values("gs://bucket/model")["final_norm"]
    weights = folder / "model.safetensors"
    producers.edit_tensors(weights, lambda found: found["model.norm.weight"].neg_())
    np.testing.assert_array_equal(values("gs://bucket/model")["final_norm"], -before)
    weights.unlink()
    shutil.copy(base / "model.safetensors", folder / "other.safetensors")
    np.testing.assert_array_equal(values("gs://bucket/model")["final_norm"], before)


def test_an_adapters_relative_base_is_not_looked_for_in_the_cache(bucket, reference, base):
    shutil.copytree(base, bucket / "model")
    open_checkpoint("gs://bucket/model")
    producers.adapted(reference, bucket / "lora")
    producers.edit_json(bucket / "lora" / "adapter_config.json", base_model_name_or_path="model")
    with pytest.raises(gj.GemmaJaxError, match="name the base as the source"):
        gj.load("gs://bucket/lora")


def test_an_adapter_its_base_and_a_tokenizer_come_from_a_bucket(bucket, reference, base, tmp_path):
    shutil.copytree(base, bucket / "model")
    wrapped = producers.adapted(reference, bucket / "lora")
    gj.load("gs://bucket/model").with_adapter("gs://bucket/lora").save(tmp_path / "again", "peft")
    settings = json.loads((tmp_path / "again" / "adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == "gs://bucket/model"
    producers.assert_matches(wrapped, tmp_path / "again")
    assert gj.verify("gs://bucket/model", tmp_path / "again", adapter="gs://bucket/lora").sound
    shutil.copy(DEMO / "tokenizer.model", bucket / "tokenizer_gemma3.model")
    named = open_checkpoint(base, tokenizer="gs://bucket/tokenizer_gemma3.model")
    assert named.tokenizer.vocab_size == 512


@pytest.mark.parametrize("name", ["flax", "flax/gemma3", "flax/gemma3/_METADATA"])
def test_googles_checkpoint_comes_from_a_bucket_with_the_tokenizer_beside_it(name, bucket):
    shutil.copytree(RUN / "checkpoints" / "ckpt_500" / "default", bucket / "flax" / "gemma3")
    producers.add_demo_tokenizer(bucket / "flax")
    remote = f"gs://bucket/{name}"
    np.testing.assert_equal(values(remote, config=CONFIG), values(bucket / name, config=CONFIG))
    assert open_checkpoint(remote, config=CONFIG).tokenizer.vocab_size == 512


@pytest.mark.parametrize("name", ["ours", "ours/gemma_jax.json", "m.gguf"])
def test_our_own_exports_come_from_a_bucket(name, bucket, base):
    gj.convert(base if "ours" in name else "demo", bucket / name.split("/")[0], progress=False)
    np.testing.assert_equal(values(f"gs://bucket/{name}"), values(bucket / name))


def test_towers_come_from_a_bucket_only_when_an_export_needs_them(bucket, storage):
    shards = {"model.norm.weight": "text.safetensors", "vision_tower.weight": "tower.safetensors"}
    for name in (*shards.values(), "processor_config.json", "model.safetensors.index.json"):
        (bucket / name).write_text(json.dumps({"weight_map": shards}))
    index = local_path("gs://bucket") / "model.safetensors.index.json"
    assert storage.sent == [index.name, "text.safetensors"]
    fetch_towers("gs://bucket", index)
    assert storage.sent[2:] == ["tower.safetensors", "processor_config.json"]
    assert (index.parent / "tower.safetensors").exists()


def test_a_data_file_comes_from_a_bucket(bucket):
    (bucket / "rows.csv").write_text("prompt,completion\none,two\n")
    assert list(read_records("gs://bucket/rows.csv")) == list(read_records(bucket / "rows.csv"))
    with pytest.raises(gj.GemmaJaxError, match=r"no file or folder gs://bucket/absent\.csv"):
        list(read_records("gs://bucket/absent.csv"))


def test_a_broken_download_is_named_and_leaves_nothing_half_written(
    bucket, storage, base, tmp_path
):
    shutil.copytree(base, bucket / "model")
    storage.failing = "model.safetensors"
    with pytest.raises(gj.GemmaJaxError, match=r"download gs://bucket/model/model\.safetensors"):
        gj.convert("gs://bucket/model", tmp_path / "out")
    assert cached_files(tmp_path) == ["config.json", "generation_config.json"]
    assert not (tmp_path / "out").exists()
    storage.failing = None
    np.testing.assert_equal(values("gs://bucket/model"), values(base))


def test_placeholders_and_odd_object_names_are_not_downloaded(bucket, storage, tmp_path):
    shutil.copytree(FACTORS, bucket / "lora")
    storage.extra_objects = ["bucket/lora/", "bucket/lora/d/", "bucket/lora/../../note"]
    base = RUN / "checkpoints" / "ckpt_500" / "default" / "_METADATA"
    assert_is_trained(gj.load(base, adapter="gs://bucket/lora", config=CONFIG, dtype="float32"))
    assert "note" not in cached_files(tmp_path)
    assert (tmp_path / "cache" / "gemma-jax-downloads").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("gs://bucket/absent", {}, "no file or folder gs://bucket/absent"),
        ("gs://bucket/runs", {}, "one of these: gs://bucket/runs/a, gs://bucket/runs/b"),
        ("gs://bucket/sharded", {}, r"gs://bucket/sharded/part-1\.safetensors is missing"),
        ("gs://private/model", {}, "Forbidden.*gcloud auth"),
        ("gs://", {}, "should look like"),
        ("gs://bucket/../model", {}, "should look like"),
        ("gs://bucket/runs/a", {"revision": "main"}, "revision is for hub names"),
        ("s3://bucket/model", {}, "s3:// paths"),
    ],
)
def test_a_url_that_cannot_be_read_says_what_to_do(name, options, named, bucket):
    index = json.dumps({"weight_map": {"model.norm.weight": "part-1.safetensors"}})
    for file in ("runs/a/_METADATA", "runs/b/config.json", "sharded/model.safetensors.index.json"):
        (bucket / file).parent.mkdir(parents=True)
        (bucket / file).write_text(index)
    with pytest.raises(gj.GemmaJaxError, match=named):
        gj.load(name, **options)


class Kaggle(http.server.BaseHTTPRequestHandler):
    """Serves version 2 of each variation, from the folder of that name."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        root = self.server.root / request["instanceSlug"]
        files = [file.relative_to(root).as_posix() for file in root.rglob("*") if file.is_file()]
        path = request.get("path")
        if root.name == "gated":
            return self.reply(403, {})
        if not files or request.get("versionNumber", 2) != 2 or (path and path not in files):
            return self.reply(404, {})
        if self.path.endswith("/GetModelInstance"):
            return self.reply(200, {"versionNumber": 2})
        if self.path.endswith("/ListModelInstanceVersionFiles"):
            more = "more" if len(files) > 10 else ""  # The client then asks for one archive.
            page = [{"name": name} for name in files[:10]]
            return self.reply(200, {"files": page, "nextPageToken": more})
        self.server.sent.add(path)
        if path:
            return self.reply(200, (root / path).read_bytes())
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
            tar.add(root, ".")
        self.reply(200, archive.getvalue())

    def reply(self, status, body):
        is_json = isinstance(body, dict)
        body = json.dumps(body).encode() if is_json else body
        self.send_response(status)
        self.send_header("Content-Type", f"application/{'json' if is_json else 'octet-stream'}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def kaggle(base, tmp_path, monkeypatch):
    from kagglesdk import kaggle_env

    for name in [name for name in os.environ if name.startswith(("KAGGLE", "TBE_", "COLAB_"))]:
        monkeypatch.delenv(name)
    for name in ("HOME", "KAGGLE_CONFIG_DIR", "KAGGLEHUB_CACHE"):  # So it has no credentials.
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("KAGGLE_API_ENVIRONMENT", "LOCALHOST")
    with local_server(Kaggle, tmp_path / "kaggle", monkeypatch) as server:
        monkeypatch.setitem(kaggle_env._env_to_endpoint, kaggle_env.KaggleEnv.LOCAL, server.url)
        shutil.copytree(base, server.root / "2b")
        yield server


def test_a_kaggle_model_loads_and_a_config_needs_no_weights(kaggle, reference, base, capsys):
    name = "kaggle://google/gemma-2/transformers/2b"
    assert read_config(name).width == 64
    assert kaggle.sent == {"config.json"}
    producers.assert_matches(reference, name)
    assert gj.verify(name, base).sound
    assert not capsys.readouterr().out
    shutil.rmtree(kaggle.root)  # With its version, a cached model needs no request.
    assert open_checkpoint(f"{name}/2").origin.name == f"{name}/2"


def test_kaggles_flax_layout_gives_a_model_an_adapter_and_a_tokenizer(kaggle, base):
    shutil.copytree(RUN / "checkpoints" / "ckpt_500" / "default", kaggle.root / "1b" / "gemma3")
    shutil.copytree(FACTORS, kaggle.root / "lora")
    producers.add_demo_tokenizer(kaggle.root / "1b")
    name = "kaggle://google/gemma-3/flax"
    assert_is_trained(gj.load(f"{name}/1b", config=CONFIG, dtype="float32"))
    alone = open_checkpoint(f"{name}/1b", config=CONFIG).origin.name
    assert alone == f"{name}/1b/gemma3/_METADATA"
    assert_is_trained(gj.load(alone, adapter=f"{name}/lora", config=CONFIG, dtype="float32"))
    assert open_checkpoint(base, tokenizer=f"{name}/1b").tokenizer.vocab_size == 512


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("transformers/gated", r"accept its licence at .*models/google/gemma-2/.*KAGGLE_API_TOKEN"),
        ("transformers/absent", "no model kaggle://google/gemma-2/transformers/absent"),
        ("transformers/2b/1", "no model .*version"),
        ("transformers/2b/absent", "has no absent"),
        ("transformers/2b/m.gguf", r"has no .*2b/m\.gguf"),
        ("tranformers/2b", "not a valid ModelFramework"),
        ("2b", "OWNER/MODEL/FRAMEWORK/VARIATION"),
    ],
)
def test_a_kaggle_name_that_cannot_be_fetched_says_what_to_do(name, named, kaggle):
    with pytest.raises(gj.GemmaJaxError, match=named):
        gj.load(f"kaggle://google/gemma-2/{name}")


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "kagglehub", None)
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(gj.GemmaJaxError, match=r"gemma-jax\[kaggle\]"):
        gj.load("kaggle://google/gemma-2/flax/2b")
    with pytest.raises(gj.GemmaJaxError, match=r"gemma-jax\[gcs\]"):
        gj.load("gs://bucket/model")
