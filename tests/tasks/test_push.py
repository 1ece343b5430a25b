"""push_to_hub, against a stand-in for the Hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import toys
from command_lines import SMALL, jsonl, sums, surestep

pytestmark = pytest.mark.slow


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, content, status=200):
        self.send_response(status)
        self.send_header("Content-Length", len(body := json.dumps(content).encode()))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if "/tree/" not in self.path:  # The client would keep any other answer in the user's cache.
            return self.answer({"error": "There is no such page"}, 404)
        self.answer([{"type": "file", "path": path, "size": 1, "oid": "0"} for path in self.server.files])

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/validate-yaml":
            self.answer({})
        elif self.headers["Authorization"] != "Bearer may-write" or server.fails_at in self.path:
            self.answer({"error": "You may not write here"}, 403)
        elif self.path == "/api/repos/create":
            server.created.append(json.loads(body))
            self.answer({"url": f"{server.url}/owner/sums"})
        elif self.path == "/api/models/owner/sums/preupload/main":
            files = json.loads(body)["files"]
            self.answer(
                {"files": [{"path": each["path"], "uploadMode": "regular", "shouldIgnore": False} for each in files]}
            )
        else:
            assert self.path == "/api/models/owner/sums/commit/main"
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del server.files[line["value"]["path"]]
            self.answer({"commitUrl": f"{server.url}/owner/sums/commit/{'0' * 40}", "commitOid": "0" * 40})


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.created, server.fails_at = f"http://127.0.0.1:{server.server_port}", [], "nowhere"
        server.files = {"adapter_config.json": b"of an earlier run", "notes.md": b"the user's"}
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "may-write")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_best_model_arrives_whole_also_after_a_failed_upload(tmp_path, hub, monkeypatch, capsys):
    flags = [*SMALL, "--train_data", jsonl(tmp_path / "data.jsonl", sums(20)), "--max_length", 99, "--sample_tokens", 0]
    flags += ["--push_to_hub", "owner/sums", "--work_dir", run := tmp_path / "run"]
    surestep(*flags, "--dry_run")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setenv("HF_TOKEN", "read-only")
        surestep(*flags)
    assert "HF_TOKEN" in capsys.readouterr().err and not toys.checkpoints(run) and not hub.created
    hub.fails_at = "commit"
    with pytest.raises(SystemExit):
        surestep(*flags)
    assert "The same command tries the upload again" in capsys.readouterr().err
    hub.fails_at = "nowhere"
    surestep(*flags)
    assert hub.created[0].get("private") or hub.created[0].get("visibility") == "private"
    local = {path.name: path.read_bytes() for path in (run / "best").iterdir() if path.name != "surestep.json"}
    assert hub.files == local | {"notes.md": b"the user's"} and "model.safetensors" in local
    assert toys.status(run)["status"] == "finished"


def test_the_export_command_uploads_what_it_has_written(tmp_path, hub):
    flags = [*SMALL, "--train_data", jsonl(tmp_path / "data.jsonl", sums(20)), "--max_length", 99, "--sample_tokens", 0]
    surestep(*flags, "--work_dir", tmp_path / "run")
    surestep("export", tmp_path / "run", tmp_path / "out", "--dtype", "bf16", "--push_to_hub", "owner/sums")
    assert hub.files["model.safetensors"] == (tmp_path / "out/model.safetensors").read_bytes()
