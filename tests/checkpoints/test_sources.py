"""Hub names, through the real client, against a small hub on loopback."""

import contextlib
import hashlib
import http.server
import json
import shutil
import socket
import threading
import urllib.parse

import huggingface_hub
import numpy as np
import pytest

import gemma_jax as gj
from gemma_jax import convert
from gemma_jax.checkpoints import tensor
from gemma_jax.checkpoints.checkpoint import Origin
from gemma_jax.checkpoints.resolve import open_checkpoint, read_config
from tests import producers

SETTINGS = "adapter_config.json"


def digest(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        parts = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path).split("/")[1:]
        api = parts[0] == "api"
        _, name, verb, revision, *rest = [*parts[2:], "", ""] if api else parts
        root = self.server.root / name
        commit = hashlib.sha1(name.encode()).hexdigest()
        files = {p.relative_to(root).as_posix(): p for p in root.rglob("*") if p.is_file()}
        if not root.exists():
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if revision not in ("", "main", commit):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "tree":
            tree = [
                {"type": "file", "path": n, "size": p.stat().st_size, "oid": digest(p)}
                for n, p in files.items()
            ]
            return self.reply(200, {}, json.dumps(tree).encode())
        if api:
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            return self.reply(200, {}, json.dumps(info).encode())
        if name == "gated":
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        file = "/".join(rest)
        self.server.sent.add(file)
        headers = {"X-Repo-Commit": commit, "ETag": digest(files[file])}
        self.reply(200, headers, files[file].read_bytes())

    do_HEAD = do_GET

    def reply(self, status, headers, body=b"{}"):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def local_server(handler, root, monkeypatch):
    """While it runs, a connection to any other address fails the test."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.root, server.sent, server.url = root, set(), f"http://127.0.0.1:{server.server_port}"
    resolve = socket.getaddrinfo

    def only_this_server(host, port, *args, **options):
        if (host, port) != server.server_address:
            pytest.fail(f"The client tried to reach {host}:{port}, not the test's server.")
        return resolve(host, port, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_this_server)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        yield server
        server.shutdown()


@pytest.fixture
def hub(reference, tmp_path, monkeypatch):
    with local_server(Hub, tmp_path / "hub", monkeypatch) as server:
        producers.saved(reference, server.root / "model", max_shard_size="200KB")
        constants = huggingface_hub.constants
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        huggingface_hub.close_session()  # Drop the connections that other tests left open.
        yield server
        huggingface_hub.close_session()


def test_only_the_files_needed_are_downloaded_and_they_serve_offline(
    hub, reference, monkeypatch, capsys
):
    needed = {file.name for file in (hub.root / "model").iterdir()}
    for name in ("README.md", "pytorch_model.bin", "model.gguf", "original/model.pth"):
        (hub.root / "model" / name).parent.mkdir(exist_ok=True)
        (hub.root / "model" / name).write_text("unwanted")
    assert read_config("owner/model").width == 64
    assert hub.sent == {"config.json"}
    producers.assert_matches(reference, "owner/model", revision="main")
    assert hub.sent == needed
    capsys.readouterr()
    gj.load("owner/model")
    assert not capsys.readouterr().err
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    producers.assert_matches(reference, "owner/model")
    with pytest.raises(gj.GemmaJaxError, match="HF_HUB_OFFLINE"):
        gj.load("owner/other")


def test_an_adapter_on_the_hub_finds_its_base_there(hub, reference):
    wrapped = producers.adapted(reference, hub.root / "lora" / "step-10")
    settings = hub.root / "lora" / "step-10" / "adapter_config.json"
    producers.edit_json(settings, base_model_name_or_path="owner/model")
    producers.assert_matches(wrapped, "owner/lora/step-10")


def test_one_of_several_models_in_a_repository_must_be_named(hub):
    model = producers.tiny.reference("gemma")
    (hub.root / "ggufs").mkdir()
    for name in ("q4.gguf", "q8.gguf"):
        producers.write_gguf(model, hub.root / "ggufs" / name)
    with pytest.raises(gj.GemmaJaxError, match=r"Name one: owner/ggufs/q4\.gguf"):
        gj.load("owner/ggufs")
    producers.assert_matches(model, "owner/ggufs/q8.gguf")
    assert hub.sent == {"q8.gguf"}


@pytest.fixture
def few_files(monkeypatch):
    """Our format then has one chunk for each tensor, and each file takes two requests."""
    monkeypatch.setattr(tensor, "BLOCK_VALUES", 1 << 20)


@pytest.mark.usefixtures("few_files")
def test_our_own_format_loads_from_the_hub(hub, reference, base):
    convert(base, hub.root / "ours")
    producers.assert_matches(reference, "owner/ours")


@pytest.mark.usefixtures("few_files")
@pytest.mark.parametrize("name", ["gguf", "gguf/m.gguf", "deep/a/b", "deep/parts", "ours", "lora"])
def test_any_kind_of_repository_serves_offline(name, hub, reference, base, monkeypatch):
    (hub.root / "gguf").mkdir()
    whole = producers.write_gguf(producers.tiny.reference("gemma"), hub.root / "gguf" / "m.gguf")
    producers.split_gguf(whole, hub.root / "deep" / "parts")
    shutil.copytree(base, hub.root / "deep" / "a" / "b")
    convert(base, hub.root / "ours", progress=False)
    producers.adapted(reference, hub.root / "lora")
    producers.edit_json(hub.root / "lora" / SETTINGS, base_model_name_or_path="owner/model")
    (hub.root / "lora" / "pytorch_model_fsdp.bin").write_text("unwanted")
    online = producers.values(f"owner/{name}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    np.testing.assert_equal(producers.values(f"owner/{name}"), online)
    with pytest.raises(gj.GemmaJaxError, match="HF_HUB_OFFLINE"):
        gj.load(f"owner/{name.split('/')[0]}/other")


def test_the_origin_is_the_bases_hub_name_and_revision(hub, reference):
    origin = open_checkpoint("hf://owner/model", revision="main").origin
    assert origin == Origin("owner/model", "main", multimodal=False)
    producers.adapted(reference, hub.root / "lora")
    base = {"base_model_name_or_path": "owner/model", "revision": "main"}
    producers.edit_json(hub.root / "lora" / SETTINGS, **base)
    assert open_checkpoint("owner/lora").origin == origin


def test_a_repository_without_a_model_of_ours_is_described_before_any_download(hub):
    for name in ("export/onnx/model.onnx", "export/config.json", "run/step-5/config.json"):
        (hub.root / name).parent.mkdir(parents=True, exist_ok=True)
        (hub.root / name).write_text("{}")
    with pytest.raises(gj.GemmaJaxError, match="ONNX"):
        gj.load("owner/export")
    with pytest.raises(gj.GemmaJaxError, match="one of these: owner/run/step-5"):
        gj.load("owner/run")
    assert not hub.sent


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("gated", {}, r"is gated.*huggingface\.co/owner/gated.*HF_TOKEN"),
        ("absent", {}, "no such model.*private or gated"),
        ("model", {"revision": "v9"}, "no revision 'v9'"),
        ("model/absent", {}, "has no absent"),
        ("absent/flax/2b", {}, "write kaggle://owner/absent/flax/2b"),
    ],
)
def test_a_model_that_cannot_be_fetched_says_what_to_do(name, options, named, hub):
    shutil.copytree(hub.root / "model", hub.root / "gated")
    with pytest.raises(gj.GemmaJaxError, match=named):
        gj.load(f"owner/{name}", **options)
