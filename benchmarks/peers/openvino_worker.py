"""Runs in OpenVINO's environment. It answers each line of JSON on stdin with one on stdout."""

import json
import os
import sys
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai

KV_BLOCKS = 768  # of 32 positions: every workload fits, so none is preempted or waits for the cache to grow
BATCH_TOKENS = 4096  # Its default of 256 is up to a fifth slower here.


class Worker:
    def __init__(self, folder: Path, properties: dict[str, Any]) -> None:
        self.folder = folder
        self.properties = properties
        self.pipeline = cache(self._new_pipeline)

    def _new_pipeline(self, caches_prefixes: bool) -> Any:
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching = caches_prefixes
        scheduler.num_kv_blocks = KV_BLOCKS
        scheduler.max_num_batched_tokens = BATCH_TOKENS
        return openvino_genai.ContinuousBatchingPipeline(self.folder, scheduler, "CPU", self.properties)

    def job(self, chats: list[Any], new_tokens: int, labels: list[str] | None, schema: Any) -> tuple[float, int]:
        pipeline = self.pipeline(True)
        config = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, apply_chat_template=False)
        if labels:
            config.structured_output_config = openvino_genai.StructuredOutputConfig(regex="|".join(labels))
        elif schema:
            config.structured_output_config = openvino_genai.StructuredOutputConfig(json_schema=json.dumps(schema))
        else:
            config.ignore_eos = True
        tokenizer = pipeline.get_tokenizer()
        began = time.perf_counter()
        prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]
        results = pipeline.generate(prompts, [config] * len(prompts))
        took = time.perf_counter() - began
        texts = [result.m_generation_ids[0] for result in results]
        return took, sum(tokenizer.encode(text, add_special_tokens=False).input_ids.size for text in texts)

    def seconds(self, workload: list[tuple[list[int], int]]) -> float:
        prompts = [openvino.Tensor(np.array([prompt], np.int64)) for prompt, _ in workload]
        configs = [openvino_genai.GenerationConfig(max_new_tokens=new, ignore_eos=True) for _, new in workload]
        pipeline = self.pipeline(False)
        began = time.perf_counter()
        results = pipeline.generate(prompts, configs)
        took = time.perf_counter() - began
        lengths = [len(result.m_generation_ids[0]) for result in results]
        assert lengths == [new for _, new in workload], "OpenVINO stopped early or late"
        return took

    def score(self, texts: list[list[int]], first: int) -> float:
        """The pipeline gives no logits, so this compiles the same model with the same properties."""
        model = openvino.Core().compile_model(self.folder / "openvino_model.xml", "CPU", self.properties)
        names, losses = {each.any_name for each in model.inputs}, []
        for text in texts:
            ids = np.array([text], np.int64)
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "beam_idx": np.zeros(1, np.int32)}
            inputs["position_ids"] = np.arange(len(text))[None]
            outputs = model.create_infer_request().infer({name: inputs[name] for name in names})
            logits = outputs["logits"][0, first - 1 : -1].astype(np.float64)
            logits -= logits.max(axis=1, keepdims=True)
            losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), text[first:]])
        return float(np.mean(losses))


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # OpenVINO logs to stdout
    worker = Worker(Path(sys.argv[1]), json.loads(sys.argv[2]))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
