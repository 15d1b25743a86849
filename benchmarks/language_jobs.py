"""The language jobs of gpu.py: a Llama with random weights, random tokens, and the loop that a user would write."""

import json
import os
import shutil
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch

UNTIMED_STEPS = 4  # as many as the trainer leaves out of its own speed


@dataclass(frozen=True)
class Job:
    shape: dict
    lora_rank: int | None
    length: int = 4096
    rank_batch: int = 8
    steps: int = 12

    def overrides(self, ranks):
        batch = self.rank_batch * ranks
        words = ["experiment=sft", "model.name=model", f"train.batch_size={batch}", "data.val_fraction=0"]
        words += ["+data.train._target_=language_jobs.rows", f"+data.train.count={batch * self.steps}"]
        words += [f"+data.train.length={self.length}", f"+data.train.vocabulary={self.shape['vocab_size']}"]
        return [*words, f"model.lora_rank={self.lora_rank or 'null'}", "checkpoint.every_seconds=null"]

    def result(self, folder, ranks):
        """Read a run's figures, and free the disk of its checkpoints."""
        summary = json.loads((folder / "summary.json").read_text())
        found = {key: summary[key] for key in ("strategy", "settled", "tuned_step", "peak_gb") if key in summary}
        if (folder / "metrics.jsonl").exists():
            rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
            found["peak_gb"] = max(row.get("train/peak_memory_mb", 0) for row in rows) * 2**20 / 1e9
            shutil.rmtree(folder / "checkpoints")
        return {"tokens_per_second": summary["samples_per_second"] * self.length / ranks, **found}


def _llama(width, inner, blocks, heads, **more):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": blocks, "vocab_size": 128_256}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": 8, "max_position_embeddings": 8192} | more


JOBS = {
    "lora-8b": Job(_llama(4096, 14336, 32, 32), lora_rank=16),
    "full-1b": Job(_llama(2048, 8192, 16, 32, tie_word_embeddings=True), lora_rank=None, steps=24),
}


def job_named(name, tiny):
    job = JOBS[name]
    small = job.shape | _llama(32, 64, 2, 4, vocab_size=256, num_key_value_heads=2)
    return replace(job, shape=small, length=32, rank_batch=2, steps=6) if tiny else job


def rows(count, length, vocabulary):
    tokens = torch.randint(vocabulary, (count, length), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row} for row in tokens.tolist()]


def write(job):
    import tokenizers
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**job.shape), dtype=torch.bfloat16
        )
    model.to_empty(device="cuda").tie_weights()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.02) if parameter.ndim > 1 else parameter.data.fill_(1)
    model.cpu().save_pretrained("model", max_shard_size="4GB")
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(job.shape["vocab_size"])}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), eos_token="w2")
    tokenizer.save_pretrained("model")


def plain(job):
    """It takes the fastest number of sequences for a pass, among those that fit."""
    import peft
    import transformers

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    torch.distributed.init_process_group("nccl", device_id=device)
    ranks = torch.distributed.get_world_size()
    dtype = torch.bfloat16 if job.lora_rank else torch.float32
    model = (
        transformers.AutoModelForCausalLM.from_pretrained("model", dtype=dtype, use_kernels=False).to(device).train()
    )
    if job.lora_rank:
        model = peft.get_peft_model(model, peft.LoraConfig(r=job.lora_rank, target_modules="all-linear"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-5, fused=True)
    model = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    tokens = torch.randint(job.shape["vocab_size"], (job.rank_batch, job.length)).to(device)

    def step(size):
        for number, part in enumerate(parts := tokens.split(size), 1):
            with model.no_sync() if ranks > 1 and number < len(parts) else nullcontext():
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model(input_ids=part, labels=part, use_cache=False).loss
                (loss / len(parts)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    found, room = [], torch.cuda.mem_get_info(device)[1]
    for size in (1, 2, 4):
        before = torch.cuda.memory_allocated(device)
        for number in range(job.steps):
            if number == UNTIMED_STEPS:
                torch.cuda.synchronize(device)
                started = time.perf_counter()
            step(size)
        torch.cuda.synchronize(device)
        speed = ranks * job.rank_batch * (job.steps - UNTIMED_STEPS) / (time.perf_counter() - started)
        peak = torch.cuda.max_memory_allocated(device)
        found.append({"samples_per_second": speed, "peak_gb": peak / 1e9, "settled": {"micro_batch_size": size}})
        if 2 * peak - before > 0.9 * room or size == job.rank_batch:
            break
    if torch.distributed.get_rank() == 0:
        Path("plain").mkdir()
        Path("plain/summary.json").write_text(json.dumps(max(found, key=lambda each: each["samples_per_second"])))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    {"write": write, "plain": plain}[sys.argv[1]](job_named(sys.argv[2], bool(os.environ.get("BENCHMARK_TINY"))))
