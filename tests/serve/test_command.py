"""`python -m hf_fastgen.serve`."""

import signal
import socket
import threading
from unittest import mock

import openai
import pytest
import torch

from hf_fastgen.engine.scheduler import Scheduler
from hf_fastgen.protocol.fields import CHAT
from hf_fastgen.serve import app, cli
from hf_fastgen.serve.app import Server
from tests.serve.helpers import ENDLESS, HI, WAIT, client_for, command, parts, save, serving
from tests.serve.test_fields import PLAIN, error_in

pytestmark = pytest.mark.any_version


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), *parts(torch.bfloat16))


@pytest.fixture
def started(monkeypatch):
    """Runs the command up to where it would serve. It binds no socket, and changes no setting of the process."""
    monkeypatch.delenv(cli.KEY_VARIABLE, raising=False)
    for name in ("gc", "sys", "signal", "transformers"):
        monkeypatch.setattr(cli, name, mock.MagicMock())
    monkeypatch.setattr(Server, "serve_on", lambda *_: None)

    def start(*arguments):
        with mock.patch.object(socket, "create_server") as bind, mock.patch.object(app, "Guard") as guard:
            bind.return_value.__enter__.return_value.getsockname.return_value = "::1", 1
            cli.main([*map(str, arguments), "--device", "cpu"])
        return bind.call_args.args[0][0], guard.call_args.args[0]

    return start


def test_it_listens_on_the_loopback_address_unless_it_has_a_key(started, folder, monkeypatch):
    assert started(folder) == ("127.0.0.1", [])
    for host in ("0.0.0.0", "::"):
        with pytest.raises(SystemExit, match="Pass --api-key"):
            started(folder, "--host", host)
    monkeypatch.setenv(cli.KEY_VARIABLE, " , ")
    with pytest.raises(SystemExit, match="Pass --api-key"):
        started(folder, "--host", "0.0.0.0")
    monkeypatch.setenv(cli.KEY_VARIABLE, "one, two\n")
    assert started(folder, "--host", "0.0.0.0") == ("0.0.0.0", ["one", "two"])
    assert started(folder, "--api-key", "a", "--api-key", "b")[1] == ["a", "b"]


def test_it_says_why_it_cannot_start(started, folder, tmp_path, capsys):
    with pytest.raises(SystemExit, match="Cannot load"):
        started(tmp_path)
    with pytest.raises(SystemExit, match="--exact has no --prefix-cache"):
        started(folder, "--exact", "--prefix-cache", "1MB")
    for flag, value in {"--api-key": " ", "--port": "65536", "--prefix-cache": "lots", "--max-requests": "0"}.items():
        with pytest.raises(SystemExit):
            started(folder, flag, value)
        assert f"argument {flag}" in capsys.readouterr().err


def test_a_port_that_is_taken(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="Cannot listen on port"):
        cli.main([str(folder), "--port", str(taken.getsockname()[1])])


def test_if_the_scheduler_breaks_the_server_ends_and_no_request_hangs(monkeypatch):
    monkeypatch.setattr(threading, "excepthook", (errors := []).append)
    with serving(*parts()) as served, mock.patch.object(Scheduler, "step", side_effect=RuntimeError("planted")):
        assert error_in(served.http.post(CHAT, json=PLAIN[CHAT]), 503)
        served.thread.join(WAIT)
        assert [str(error.exc_value) for error in errors] == ["planted"]


@pytest.mark.slow
def test_sigterm_lets_a_running_reply_end_and_no_prompt_is_logged(folder, tmp_path, monkeypatch):
    monkeypatch.setenv(cli.KEY_VARIABLE, "secret-key")
    chat = [{"role": "user", "content": "secret words"}]
    with command(folder, tmp_path / "log") as (process, port), client_for(port, "secret-key") as client:
        with pytest.raises(openai.BadRequestError, match="secret"):
            client.chat.completions.create(model="a", messages=[{"role": "user", "content": [{"secret": 1}]}])
        options = {**ENDLESS, "max_tokens": 200, "stream": True, "stream_options": {"include_usage": True}}
        with client.chat.completions.create(model="a", messages=chat + HI, **options) as stream:
            next(stream)
            process.send_signal(signal.SIGTERM)
            *_, last = stream
        assert last.usage.completion_tokens == 200 and process.wait(WAIT) == 0
    log = (tmp_path / "log").read_text()
    assert f"POST {CHAT}" in log and "secret" not in log and "Traceback" not in log
