"""Other people's clients, and the examples in the docs. None of them sends anything but to the test's own server."""

import asyncio
import json
import re
from typing import Literal

import openai
import pytest

from hf_fastgen.cli.loading import load
from tests.serve.helpers import call_text, client_for, serving
from tests.serve.test_chat import Pet
from tests.test_docs import ROOT, examples

pytestmark = [pytest.mark.any_version, pytest.mark.slow]
QUESTIONS = ["Is the sky blue?", "What is 2 + 2?", "Name a café in Paris.", "Who wrote Hamlet?"]


@pytest.fixture(autouse=True)
def nothing_leaves(monkeypatch):
    settings = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
    for name, value in {**settings, "HF_UPDATE_DOWNLOAD_COUNTS": "0", "OPENAI_API_KEY": "none"}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("route", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_openais_agents_call_a_tool_and_give_a_typed_answer(thinker, route, streams):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    agents.set_trace_processors([])
    asked = []

    @agents.function_tool
    def find_pet(room: Literal["hall", "attic"]) -> str:
        """Says which pet is in a room."""
        asked.append(room)
        return "a tame cat"

    async def run():
        async with client_for(thinker.port, kind=openai.AsyncOpenAI) as client:
            model = getattr(agents, route)("tiny", client)
            agent = agents.Agent("keeper", instructions="Find it.", model=model, tools=[find_pet], output_type=Pet)
            if not streams:
                return await agents.Runner.run(agent, "Who is in the attic?")
            result = agents.Runner.run_streamed(agent, "Who is in the attic?")
            assert len([event async for event in result.stream_events()]) > 20
            return result

    thought = "<think>\nhm\n</think>\n\n"
    with thinker.wishing(thought + call_text("find_pet", room="attic"), thought + '{"kind": "cat", "is_tame": true}'):
        result = asyncio.run(run())
    assert asked == ["attic"] and result.final_output == Pet(kind="cat", is_tame=True)


@pytest.mark.checkpoint
def test_lm_evals_scores_match_those_of_hf(tmp_path):
    evaluate = pytest.importorskip("lm_eval.evaluator").simple_evaluate
    choices = ["yes", "no, not at all", "3, 4 and 5"]
    lines = [json.dumps({"question": text, "choices": choices, "label": i % 3}) for i, text in enumerate(QUESTIONS)]
    (tmp_path / "questions.jsonl").write_text("\n".join(lines))
    files = {"data_files": {"test": str(tmp_path / "questions.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    kinds = {
        "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "label", "metric_list": [{"metric": "acc"}]},
        "loglikelihood_rolling": {"doc_to_target": "question", "metric_list": [{"metric": "bits_per_byte"}]},
        "generate_until": {"doc_to_target": "yes", "generation_kwargs": {"until": ["."], "max_gen_toks": 12}},
    }
    for kind, fields in kinds.items():
        task = dict(task=kind, output_type=kind, dataset_path="json", dataset_kwargs=files, test_split="test")
        (tmp_path / f"{kind}.yaml").write_text(json.dumps({**task, "doc_to_text": "question", **fields}))
    tasks = pytest.importorskip("lm_eval.tasks").TaskManager(include_path=str(tmp_path), include_defaults=False)

    def results_of(model, arguments, **options):
        results = evaluate(model, arguments, list(kinds), task_manager=tasks, bootstrap_iters=0, **options)
        pairs, rolling, texts = ([one["filtered_resps"] for one in results["samples"][kind]] for kind in kinds)
        logprobs, is_greedy = zip(*sum(pairs, []), strict=True)
        return [*logprobs, *sum(rolling, [])], (results["results"]["multiple_choice"]["acc,none"], is_greedy, texts)

    name = "distilbert/distilgpt2"
    with serving(*load(name, "cpu", None)) as served:
        url = f"http://127.0.0.1:{served.port}/v1/completions"
        logprobs, rest = results_of("local-completions", f"model={name},base_url={url},max_length=1024", batch_size=4)
    expected, expected_rest = results_of("hf", f"pretrained={name}", device="cpu")
    assert len(logprobs) == 16 and logprobs == pytest.approx(expected, abs=1e-3) and rest == expected_rest


@pytest.mark.checkpoint
def test_the_examples_in_the_docs_run():
    page = ROOT / "docs/server.md"
    name = re.search(r"python -m hf_fastgen.serve (\S+)", page.read_text(encoding="utf-8"))[1]
    with serving(*load(name, "cpu", None)) as served:
        code = "\n".join(examples(page))
        assert code.count("http://") == code.count("http://127.0.0.1:8000/") == 1
        exec(code.replace(":8000/", f":{served.port}/"), {"__name__": "example"})
