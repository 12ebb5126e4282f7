"""`PromptBatch`: prompts of a pipeline's list that share one `generate` call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from hf_fastgen.engine.job import Job
from hf_fastgen.options.settings import LEVEL
from hf_fastgen.tasks.text_generation.batch_rules import BatchRules
from hf_fastgen.tasks.text_generation.prompts import Prompt
from hf_fastgen.tasks.text_generation.stages import EXTRAS, Stages

_SPARE_PAD = 1  # for a pad token that the model lacks. Beam search would take 0 for no pad token


@dataclass(frozen=True, eq=False)
class PromptBatch:
    prompts: list[Prompt]
    stages: Stages
    rules: BatchRules

    @property
    def places(self) -> list[int]:
        return [prompt.place for prompt in self.prompts]

    @property
    def _has_spare_pad(self) -> bool:
        return len(self.prompts) > 1 and not self.rules.can_feed_pad

    def _ids(self) -> list[torch.Tensor]:
        return [torch.tensor(prompt.ids, dtype=torch.long) for prompt in self.prompts]

    def _mask(self) -> torch.Tensor | None:
        masks = [prompt.mask[0] for prompt in self.prompts if prompt.mask is not None]
        return _padded(masks, 0) if masks else None

    def generate(self, params: Mapping[str, Any], has_company: bool) -> None:
        """Calls the pipeline's `forward`. With `has_company`, other batches are running beside this one."""
        prompts, rules, stages = self.prompts, self.rules, self.stages
        params = {"tokenizer": stages.tokenizer, **params, LEVEL: True}
        pad = rules.pad_token_id
        if self._has_spare_pad:
            pad = params["pad_token_id"] = _SPARE_PAD
        if stages.per_row is not None:
            params["per_row"] = [prompt.row for prompt in prompts]
        if rules.limit_counts_prompt and len({len(prompt.ids) for prompt in prompts}) > 1:
            params["per_row"] = [{**prompt.row, "max_new_tokens": prompt.limit} for prompt in prompts]
        inputs = {"input_ids": _padded(self._ids(), pad), "attention_mask": self._mask(), "prompt_text": None}
        stages.run(inputs, self.places, params, rules.is_rowwise, has_company)

    def outputs(self, job: Job) -> list[dict[str, Any]]:
        """What the pipeline's `forward` gives for each prompt alone, from the job that has served them."""
        assert job.pipeline is not None
        record, count = job.pipeline.record, len(self.prompts)
        sequences = record.sequences.cpu().unflatten(0, (count, -1))  # [prompts, samples, length]
        ends = record.generated_lengths.view(count, -1).cpu() + record.prompt_length
        if self._has_spare_pad:  # a sample that is shorter than its prompt's others shows the call's own pad
            is_after_end = torch.arange(sequences.shape[2], device="cpu") >= ends[:, :, None]
            sequences = sequences.masked_fill(is_after_end & (sequences == _SPARE_PAD), self.rules.pad_token_id)

        outputs = []
        extras = self.stages.extras(job.pipeline, self._mask())
        for row, (prompt, ids) in enumerate(zip(self.prompts, self._ids(), strict=True)):
            start = record.prompt_length - len(ids) if len(ids) else 0
            outputs.append(
                {
                    "generated_sequence": sequences[row, None, :, start : int(ends[row].max())].clone(),
                    "input_ids": ids[None] if len(ids) else None,
                    "prompt_text": prompt.text,
                    EXTRAS: extras[row],
                }
            )
        return outputs


def _padded(rows: list[torch.Tensor], value: int) -> torch.Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=value, padding_side="left")
