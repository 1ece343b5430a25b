"""What is a secret is written nowhere, and what is none stays readable. Every secret here is made up."""

import json
import random
import string
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import toys
from command_lines import SMALL, jsonl, refused, sums, surestep
from launching import TOY
from surestep.cli import main
from surestep.config.secrets import gitleaks, matches_redacted, redact, redact_diff, redaction


def make_up(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


RANDOM = make_up(32)
COMMIT = make_up(40, "0123456789abcdef")


@pytest.fixture(autouse=True)
def forget_registered_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_registered", set())


def files_with(text, folder):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "abc") for name in ("token", "gitlab_token", "openai_key", "db_pass", "use_auth_token", "X-Api-Key")),
        *((name, "some/long-value") for name in ("MY_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "API_KEY_PROD")),
        *((name, RANDOM) for name in ("key", "together_key", "PROJECT_KEY", "apiToken", "token_2")),
        ("judge_key", COMMIT),
        ("password", "sentiment"),
    ],
)
def test_a_secret_goes_by_its_name(monkeypatch, name, value):
    assert redact({name: value, "more": {name: [value]}}) == {name: "***", "more": {name: ["***"]}}
    assert redact([f"--{name}", value, "--lr", "1"]) == [f"--{name}", "***", "--lr", "1"]
    for form in ("--{}={}", "{}={}", "{}: {}", '{{"{}": "{}", "a": 1}}', "{} = '{}'", "https://host/a?{}={}&b=1"):
        assert redact(form.format(name, value)) == form.format(name, "***")
    if len(value) >= 8:
        monkeypatch.setenv(name, value)
        assert redact(f"Refused: {value}.") == "Refused: ***."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("eos_token", "<|endoftext|>"), ("pad_token", "[PAD]"), ("EOS_TOKEN", "END_OF_TEXT"), ("token", "true")],
        *[("answer_token", "entailment"), ("turn_token", "### Response:"), ("add_tokens", "new_word_1")],
        *[("max_tokens", "100000000"), ("sample_tokens", "200"), ("token_pooling", "weighted_mean")],
        *[("sort_key", "input_length"), ("label_key", "label"), ("PROJECT_KEY", "sentiment"), ("key", "input_ids")],
        *[("metric_key", "eval/f1_macro"), ("state_key", "model.layers.10.mlp.fc1"), ("client_key", "client_id")],
        *[("s3_key", f"data/{COMMIT}.jsonl"), ("cache_key", COMMIT), ("num_passes", "3"), ("forward_pass", "chunked")],
        *[("revision", COMMIT), ("tokenizer_revision", COMMIT), ("git_commit", COMMIT), ("pass_at_k", "1,10,100")],
        *[("tokenizer", "Qwen/Qwen2.5-0.5B-Instruct"), ("HF_TOKEN_PATH", "/etc/hf/token"), ("PWD", str(Path.cwd()))],
        *[("private_key", "~/.ssh/id_ed25519"), ("api_key_env", "OPENAI_API_KEY"), ("GIT_AUTHOR_NAME", "A. Person")],
    ],
)
def test_an_ordinary_value_stays(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    plain = [{name: value}, [f"--{name}", value], f"{name}={value}", f'{name} = "{value}"', f"{value}.jsonl"]
    assert redact(plain) == plain


def test_a_secret_in_nested_options_goes_by_what_holds_it():
    options = {"api_keys": {"judge": RANDOM}, "pairs": [("api_key", RANDOM)], "db": {"password": 123456}}
    assert redact(options) == {"api_keys": {"judge": "***"}, "pairs": [["api_key", "***"]], "db": {"password": "***"}}
    assert redact({"weights": {"https://abc@host/a": 1}}) == {"weights": {"https://***@host/a": 1}}
    plain = {"columns": ["token", "label"], "model_kwargs": {"token": True}, "max_tokens": 4096, "per_pass": 4096}
    assert redact(plain) == plain


@pytest.mark.parametrize(
    ("form", "secret"),
    [
        ("https://{}@host/repo.git", "abc"),
        ("git+https://{}:@example.org/repo.git@main", "abc"),
        *(("postgres://me:{}@db.example.org:5432/a@b", secret) for secret in ("a/b", "a@b/c", "a#b?c:d")),
        ("redis://:{}@cache/0", "a/b"),
        ("smtp://me@example.org:{}@example.org", "abc"),
        ("https://host/a?X-Amz-Signature={}&max_tokens=5", "abc"),
        ("Authorization: {}", "Bearer abc"),
        ("curl -H 'Authorization: Basic {}' host", "abc="),
        ("curl -s -u {} host", "me:abc"),
        ("The server refused Bearer {} today", RANDOM),
        ("host=db password={} user=me", "swordfish"),
        ("python upload.py --api-key {} --fast", "abc"),
        ('API_KEY = "{}"', "two words"),
        ('API_KEY = (\n    "{}"\n)', "abc"),
        ('def task(api_key: str | None = "{}", size: int = 3):', "abc"),
        ('os.environ["WANDB_API_KEY"] = "{}"', "abc"),
        ('os.getenv("DB_PASSWORD", "{}")', "abc"),
        ('parser.add_argument("--hf_token", type=str, default="{}")', "abc"),
        ('name, password = user, "{}"', "abc"),
        ('requests.get(url, auth=("bob", "{}"))', "abc"),
        ('wandb.login(key="{}")', COMMIT),
        (r'"API_KEY = \"{}\"\n",', "abc"),
        ("login({}).", "hf_" + make_up(34, string.ascii_letters)),
        ("{}, said the server", "glpat-" + make_up(26)),
        ("Client('{}')", f"sk-ant-api03-{make_up(93)}AA"),
        ("{}", "ghp_" + make_up(36)),
        ("a\n{}\nb", "-----BEGIN {0}-----\n{1}\n-----END {0}-----".format("PRIVATE KEY", make_up(70))),
    ],
)
def test_a_text_loses_only_its_secret(form, secret):
    hidden = redact([form.format(secret)])
    assert hidden in ([form.format("***")], [form.format("Bearer ***")])
    assert redact(hidden) == hidden


@pytest.mark.parametrize(
    "text",
    [
        *("git@example.org:me/repo.git", "ssh://git@example.org:22/me/repo.git@v1", "https://host:8443/repo@main"),
        *(f"hf://datasets/me/set@{COMMIT}/a.jsonl", "abfs://container@account.example.org/a", "http://[::1]:80/a@b"),
        *("load(name, token=token)", "api_key = args.api_key", 'token = os.environ["HF_TOKEN"]', "token = get_token()"),
        *('f"https://{user}:{password}@host"', 'f"Bearer {token}"', "The bearer of news", "The secret: be kind"),
    ],
)
def test_an_ordinary_text_stays(text):
    assert redact(text) == text


def test_real_chat_templates_stay():
    templates = [path.read_text() for path in Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja")]
    assert templates and redact(templates) == templates


def test_every_rule_of_gitleaks_compiles():
    assert len([gitleaks._compile(rule["regex"]) for rule in gitleaks._read_rules()]) > 200


def test_a_password_that_is_a_word_is_not_looked_for_in_paths(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    assert (
        redact("postgres://db/a data/postgres postgres.csv postgres")
        == "postgres://db/a data/postgres postgres.csv ***"
    )


def test_a_diff_loses_its_secrets_and_keeps_its_code():
    settings = "diff --git a/a.yaml b/a.yaml\n db:\n-  password: xyz  # old\n+token: 'xyz'\n+pad_token: <pad>\n"
    script = "diff --git a/job.sbatch b/job.sbatch\n+export DB_PASS=xyz\n+export HF_TOKEN=$MINE\n"
    code = "diff --git a/a.py b/a.py\n+password = given\n+load(name, token=token)\n+API_KEY = 'xyz'\n"
    assert redact_diff(settings + script + code) == (settings + script + code).replace("xyz", "***")


@pytest.mark.parametrize(
    ("stored", "same", "other"),
    [
        ("***/base", "/models/base", "/models/large"),
        (["***.jsonl"], ["sentiment.jsonl"], ["sentiment.csv"]),
        ("https://host/a?sort_key=***", "https://host/a?sort_key=size", "https://host/b?sort_key=size"),
        ("https://me:a/b@example.org/a", "https://me:new@example.org/a", "https://me:a/b@example.org/b"),
        ({"db_pass": "old", "a": 1}, {"db_pass": "new", "a": 1}, {"db_pass": "old", "a": 2}),
        ({"token": "***", "a": 1}, {"a": 1}, {"token": "new"}),
    ],
)
def test_an_option_that_older_rules_stored_still_compares(stored, same, other):
    assert matches_redacted(*redact([stored, same]))
    assert not matches_redacted(*redact([stored, other]))


def test_a_run_stores_no_token_and_resumes_with_a_new_one(tmp_path, tiny_models, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Otherwise git.diff would have the uncommitted changes to this file.
    monkeypatch.setenv("TOKENIZER_PATH", base := str(tiny_models / "gpt"))
    flags = [*SMALL, "--model", base, "--train_data", jsonl(tmp_path / "a.jsonl", sums(20)), "--lora_rank", 2]
    flags += ["--work_dir", work_dir := tmp_path / "run", "--log_to", "tensorboard"]
    for steps in (2, 3):
        words = [*flags, "--max_steps", steps, "--model_kwargs", f"token=made-up-{steps}-token"]
        monkeypatch.setattr(sys, "argv", ["train.py", *map(str, words)])
        main()
    assert toys.record(work_dir)["launches"][-1]["resumed_from"]
    assert files_with("made-up-", work_dir) == []
    assert "***" not in (work_dir / "final/README.md").read_text().replace("\\", "").partition("token")[0]
    assert json.loads((work_dir / "final/adapter_config.json").read_text())["base_model_name_or_path"] == base
    assert toys.record(work_dir)["config"]["model"] == base


TASK = """
import toys
from surestep import Callback
from surestep.loggers import WrappedLogger

API_KEY = "made-up-in-code"

class Tell(Callback):
    def on_train_end(self, trainer):
        WrappedLogger().warning(f"Using {API_KEY}")
        raise RuntimeError(f"The server refused {API_KEY} and {self.password}")

def task(gitlab_token: str, openai_key: str, db_pass: str, urls: list[str], headers: list[str], sort_key: str):
    result = toys.task()
    result.callbacks = [Tell()]
    Tell.password = db_pass
    return result
"""


def test_no_secret_reaches_the_run_folder_or_a_dashboard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("secret_task.py").touch()
    for command in (
        "init",
        "add .",
        "-c user.name=t -c user.email=t@example.org commit -m one",
        "remote add origin https://made-up-remote:@example.invalid/a.git",
    ):
        subprocess.run(["git", *command.split()], check=True, capture_output=True)
    Path("secret_task.py").write_text(TASK)
    words = [*TOY, "--task", "secret_task.py:task", "--max_steps", "2", "--work_dir", "run", "--sort_key", "by_length"]
    words += ["--gitlab_token", "made-up-1", "--openai_key=made-up-2", "--db_pass", "made-up-3"]
    words += ["--urls", "https://made-up-4@example.invalid/a", "s3://me:made-up-/made-up-5@bucket/a"]
    words += ["--headers", "Accept: */*", "Authorization: Bearer made-up-6", "--log_to", "tensorboard", "wandb"]
    monkeypatch.setattr(sys, "argv", ["train.py", *words])
    with pytest.raises(RuntimeError, match="The server refused"):
        main()

    work_dir = tmp_path / "run"
    assert files_with("made-up-", work_dir) == []
    assert {".json", ".wandb"} <= {path.suffix for path in files_with("by_length", work_dir)}
    assert files_with("by_length", work_dir / "tensorboard")
    assert {path.name for path in files_with('API_KEY = "***"', work_dir)} == {"secret_task.py", "git.diff"}
    assert "The server refused *** and ***" in toys.status(work_dir)["error"]


def test_resume_takes_an_option_that_shares_a_word_with_the_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PROJECT_KEY", "sentiment")
    jsonl(tmp_path / "sentiment.jsonl", sums(20))
    surestep(*SMALL, "--train_data", "sentiment.jsonl", "--work_dir", "run", "--max_steps", 2)
    surestep("resume", "run", "--max_steps", 3)
    assert toys.status("run")["step"] == 3
    assert "sentiment.jsonl" in str(toys.record("run")["config"]["train_data"])


def test_resume_accepts_a_value_with_stars_of_its_own_when_it_is_given_again(tmp_path):
    surestep(*TOY, "--work_dir", tmp_path, "--max_steps", 1, "--wandb_notes", "a *** b")
    with refused("Give --wandb_notes again"):
        surestep("resume", tmp_path, "--max_steps", 2)
    surestep("resume", tmp_path, "--max_steps", 2, "--wandb-notes", "a *** b")
    assert toys.status(tmp_path)["step"] == 2


def test_a_fork_replays_its_parent_with_the_secret_that_is_given_again(tmp_path):
    secret = ["--wandb_notes", "postgres://me:made-up-7@db.invalid/x"]
    surestep(*TOY, "--work_dir", tmp_path / "run", "--max_steps", 4, *secret)
    surestep("fork", tmp_path / "run", tmp_path / "fork", "--step", 2, *secret)
    toys.assert_same(tmp_path / "run", tmp_path / "fork")
