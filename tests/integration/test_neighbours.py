"""Other libraries, and real models, that share a call with hf_fastgen."""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    pipeline,
)

import hf_fastgen
from hf_fastgen.engine.beam.loop import BeamLoop
from hf_fastgen.planning import plan
from hf_fastgen.planning.report import observe
from tests.cli.test_runner import python
from tests.support.compare import fast, paths, rows_fed
from tests.support.spies import calls_to

pytestmark = pytest.mark.checkpoint
PROMPTS = ["The answer is", "Count with me: 1, 2,", "Is the sky blue? Yes or", "My phone number is"]


def distilgpt2():
    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    options = dict(tokenizer(PROMPTS, padding=True, return_tensors="pt"), pad_token_id=tokenizer.eos_token_id)
    return AutoModelForCausalLM.from_pretrained(name), tokenizer, options


def test_xgrammar_with_rows_that_finish_early():
    xgrammar = pytest.importorskip("xgrammar")
    processor = pytest.importorskip("xgrammar.contrib.hf").LogitsProcessor
    (model, tokenizer, options), pattern = distilgpt2(), r" (yes|no|[0-9]( [0-9]){5})"
    grammar = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer)).compile_regex(pattern)
    expected = model.generate(**options, max_new_tokens=16, logits_processor=[processor(grammar)])
    with rows_fed(model) as sizes:
        assert torch.equal(fast(model, **options, max_new_tokens=16, logits_processor=[processor(grammar)]), expected)
    assert sizes[-1] < sizes[0]
    options.update(do_sample=True, num_return_sequences=3, return_dict_in_generate=True, tokenizer=tokenizer)
    texts = fast(model, **options, max_new_tokens=16, logits_processor=[processor(grammar)]).texts
    assert len(texts) == 12 and all(re.fullmatch(pattern, text) for text in texts)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_lora_model(beams):
    peft = pytest.importorskip("peft")
    model, _, options = distilgpt2()
    options.update(num_beams=beams, max_new_tokens=10, eos_token_id=[13, 198])
    without = model.generate(**options)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=True, lora_alpha=64)
    model = peft.get_peft_model(model, config).eval()
    expected = model.generate(**options)
    assert torch.equal(fast(model, **options), expected) and not torch.equal(expected, without)
    assert (plan.SHARED_CACHE if beams > 1 else plan.DROPPING) in paths(model, **options).fast


def vowels(seconds):
    """Sounds like speech: a buzz through moving resonances, in syllables."""
    time = np.arange(16_000 * seconds) / 16_000
    pitch = 2 * np.pi * np.cumsum(120 + 25 * np.sin(2 * np.pi * 0.4 * time)) / 16_000
    formants = [550 + 250 * np.sin(2 * np.pi * 1.3 * time), 1500 + 600 * np.sin(2 * np.pi * 0.9 * time)]
    sound = sum(np.sin(n * pitch) * np.exp(-(((120 * n - at) / 130) ** 2)) for n in range(1, 22) for at in formants)
    return (0.1 * sound * np.sin(2 * np.pi * 1.7 * time) ** 2).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("timestamps", [True, "word"])
def test_speech_recognition_with_beams_and_timestamps(timestamps):
    recognize = pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    options = {"num_beams": 3, "max_new_tokens": 12, "language": "en"}

    def run():
        return recognize([vowels(3), vowels(6)], batch_size=2, return_timestamps=timestamps, generate_kwargs=options)

    expected = run()
    with hf_fastgen.install(), calls_to(BeamLoop, "steps") as searches:
        assert run() == expected
    assert searches and all(answer["chunks"] for answer in expected)


def stocks_samples(folder):
    """Of the task in that folder. Its command line would first import torch and index thousands of tasks."""
    tasks = pytest.importorskip("lm_eval.tasks").TaskManager(include_path=str(folder), include_defaults=False)
    evaluate = pytest.importorskip("lm_eval.evaluator").simple_evaluate
    results = evaluate("hf", "pretrained=distilbert/distilgpt2", ["mine"], device="cpu", task_manager=tasks)
    return results["samples"]["mine"]


def samples_of(folder, command):
    """The same from a command, and what that has written to stderr."""
    options = "--model_args pretrained=distilbert/distilgpt2 --device cpu --tasks mine --include_path . --log_samples"
    output = tempfile.mkdtemp(dir=folder)
    code, _, err = python(folder, *command.split(), *options.split(), "--output_path", output)
    assert code == 0, err
    return list(map(json.loads, next(Path(output).rglob("samples*")).read_text().splitlines())), err


@pytest.mark.slow
def test_lm_eval_through_the_runner(tmp_path):
    pytest.importorskip("lm_eval")
    lines = [json.dumps({"question": prompt, "answer": "yes"}) for prompt in PROMPTS]
    (tmp_path / "questions.jsonl").write_text("\n".join(lines))
    files = {"data_files": {"test": str(tmp_path / "questions.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    task = dict(task="mine", dataset_path="json", dataset_kwargs=files)
    task.update(test_split="test", output_type="generate_until", doc_to_text="question", doc_to_target="answer")
    task.update(generation_kwargs={"until": ["\n", "."], "max_gen_toks": 12}, metric_list=[{"metric": "exact_match"}])
    (tmp_path / "mine.yaml").write_text(json.dumps(task))
    samples, err = samples_of(tmp_path, "-m hf_fastgen -m lm_eval --model hf --batch_size 4")
    found, expected = ([sample["resps"] for sample in some] for some in (samples, stocks_samples(tmp_path)))
    assert found == expected and len(found) == 4 and "hf_fastgen: 1 generate call, 1 on its loops." in err


@pytest.mark.slow
def test_lm_evals_command_line_finds_our_model(tmp_path):
    pytest.importorskip("lm_eval")
    choices = ["yes", "no, not at all", "3, 4 and 5"]
    lines = [json.dumps({"question": text, "choices": choices, "label": i % 3}) for i, text in enumerate(PROMPTS)]
    (tmp_path / "questions.jsonl").write_text("\n".join(lines))
    files = {"data_files": {"test": str(tmp_path / "questions.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    task = dict(task="mine", dataset_path="json", dataset_kwargs=files, test_split="test", doc_to_text="question")
    task.update(output_type="multiple_choice", doc_to_choice="choices", doc_to_target="label")
    task.update(description="These are some questions, each with the right answer after it.\n\n")
    (tmp_path / "mine.yaml").write_text(json.dumps({**task, "metric_list": [{"metric": "acc"}]}))

    def scores(samples):
        values = [float(value) for sample in samples for value, _ in sample["filtered_resps"]]
        return [sample["acc"] for sample in samples], values

    accuracy, expected = scores(stocks_samples(tmp_path))
    for program in ("hf_fastgen.lm_eval", "hf_fastgen -m lm_eval"):
        samples, err = samples_of(tmp_path, f"-m {program} --model hf-fastgen")
        found_accuracy, found = scores(samples)
        assert found_accuracy == accuracy and len(found) == 12 and found == pytest.approx(expected, abs=1e-3)
    assert re.search(r"Not computed: .* \([5-9]\d%\)", err)


@pytest.mark.slow
def test_trls_grpo_roll_outs(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    def train():
        def reward(completion_ids, **_):
            completions.append(completion_ids)
            return [float(sum(ids) % 7) for ids in completion_ids]

        completions, (model, tokenizer, _) = [], distilgpt2()
        settings = dict(per_device_train_batch_size=8, num_generations=4, max_completion_length=6, max_steps=2)
        settings.update(top_k=1, use_cpu=True, bf16=False, disable_dropout=True, gradient_checkpointing=False)
        config = trl.GRPOConfig(str(tmp_path), **settings, report_to="none", save_strategy="no")
        prompts = datasets.Dataset.from_dict({"prompt": PROMPTS})
        trl.GRPOTrainer(model, reward, config, prompts, processing_class=tokenizer).train()
        return completions

    expected, reports = train(), []
    with hf_fastgen.install(), observe(reports.append):
        assert train() == expected and len(expected) == 2
    assert len(reports) == 2 and all(report.tokens_fed < report.stock_tokens for report in reports)
    assert all(report.paths[plan.PROMPT_ONCE] is None for report in reports)


@pytest.mark.slow
def test_seq2seq_trainers_predictions(tmp_path):
    model, tokenizer = (auto.from_pretrained("google-t5/t5-small") for auto in (AutoModelForSeq2SeqLM, AutoTokenizer))
    rows = [tokenizer(f"translate English to German: {text}", text_target="Ja") for text in PROMPTS[:2] * 2]
    settings = Seq2SeqTrainingArguments(str(tmp_path), predict_with_generate=True, use_cpu=True, report_to="none")
    trainer = Seq2SeqTrainer(model, settings, DataCollatorForSeq2Seq(tokenizer, model), processing_class=tokenizer)
    expected = trainer.predict(rows, max_length=10).predictions
    with hf_fastgen.install(), observe((reports := []).append):
        assert np.array_equal(trainer.predict(rows, max_length=10).predictions, expected)
    assert [report.paths[plan.PROMPT_ONCE] for report in reports] == [None]
