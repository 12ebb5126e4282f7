"""The server of docs/serving.md, with real clients."""

import socket
import threading
import time

import pytest

from hf_fastgen.engine.engine import engine_of
from hf_fastgen.planning.report import observe
from tests.support.threads import in_thread, shared
from tests.test_docs import ROOT, examples


@pytest.mark.slow
@pytest.mark.checkpoint
def test_clients_share_passes_and_one_may_leave():
    httpx, uvicorn = pytest.importorskip("httpx"), pytest.importorskip("uvicorn")
    exec(examples(ROOT / "docs/serving.md")[0], recipe := {"__name__": "server"})
    model, tokenizer = recipe["model"], recipe["tokenizer"]
    chats = [[{"role": "user", "content": text}] for text in ("Why is the sky blue?", "What is a cat?")]
    server, listener = uvicorn.Server(uvicorn.Config(recipe["app"])), socket.create_server(("127.0.0.1", 0))
    client = httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", trust_env=False, timeout=300)
    has_begun = threading.Event()

    def leave_early():
        story = [{"role": "user", "content": "Write a very long story."}]
        with client.stream("POST", "/chat", json={"messages": story, "max_tokens": 2000}) as reply:
            for _ in reply.iter_text():
                has_begun.set()
                if len(reports) == len(chats):
                    return

    with listener, client, shared(2) as groups, observe((reports := []).append):
        serving, leaving = in_thread(lambda: server.run([listener])), in_thread(leave_early)
        try:
            assert has_begun.wait(300)
            bodies = [{"messages": chat, "max_tokens": 16} for chat in chats]
            futures = [in_thread(lambda body=body: client.post("/chat", json=body).text) for body in bodies]
            texts = [future.result(300) for future in futures]
            assert leaving.result(300) is None
            assert client.post("/chat", json={"messages": chats[0], "max_tokens": 10**6}).status_code == 400
            deadline = time.monotonic() + 20
            while engine_of(model).members and time.monotonic() < deadline:
                time.sleep(0.05)
            assert not engine_of(model).members
        finally:
            server.should_exit = True
            serving.result(60)
    assert reports[0].paths["share_passes"] or max(groups) >= 2
    for chat, text in zip(chats, texts, strict=True):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=16, fastgen=False)[0, inputs["input_ids"].shape[1] :]
        assert text == tokenizer.decode(tokens, skip_special_tokens=True)
