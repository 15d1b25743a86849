"""A sharded Llama of 207M parameters, stored in bf16, with AdamW: its memory, and its speed beside a bare FSDP2 loop.

python benchmarks/sharding.py memory [--ranks 4]
python benchmarks/sharding.py speed [--ranks 2] [--rounds 3] [--steps 7]
"""

import argparse
import gc
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import hardware, run, seconds, spread, torchrun

BATCH, LENGTH, VOCABULARY, UNTIMED_STEPS = 4, 64, 32_000, 2


def write_model(folder):
    import transformers
    from tokenizers import Tokenizer, models

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 11, "num_attention_heads": 16}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate("abcd")}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)


def samples():
    rows = torch.randint(VOCABULARY, (400, LENGTH), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row} for row in rows]


def report(**figures):
    Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(figures))


def state_bytes():
    """Add up the memory of all live tensors. A checkpoint's copy is in memory maps, which cannot be resized."""
    tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter)]
    tensors += [value.grad for value in tensors if value.is_leaf and value.grad is not None]
    storages = [value.untyped_storage() for value in tensors if not value.is_meta]
    return sum({each.data_ptr(): each.nbytes() for each in storages if each.resizable()}.values())


class Clock:
    def __init__(self):
        self.ends, self.saves, self.state = [], {}, 0

    def after_step(self, run=None):
        if run and not self.ends:
            self.state = state_bytes()
        self.ends.append(time.perf_counter())

    def step_seconds(self):
        """The median of the steps before the first save."""
        ends = self.ends[UNTIMED_STEPS - 1 : min(self.saves, default=None)]
        return statistics.median([later - earlier for earlier, later in itertools.pairwise(ends)] or [0])


def ours(options):
    from trainer.__main__ import main
    from trainer.checkpoint.saver import Saver
    from trainer.given import Given

    clock, save = Clock(), Saver.save
    Saver.save = lambda saver, **how: clock.saves.update({len(clock.ends): seconds(lambda: save(saver, **how))})
    words = ["experiment=causal_lm", "model.name=../llama", "distributed.strategy=fsdp", "train.precision=fp32"]
    words += [f"train.batch_size={BATCH}", "train.micro_batch_size=null", f"train.max_steps={options.steps}"]
    sys.argv[1:] = [*words, "run.dir=run"]
    main(Given({"data.train": samples(), "hooks.clock": clock}))
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else peak
    report(step=clock.step_seconds(), save=max(clock.saves.values()), peak=peak, state=clock.state)


def bare(options):
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    import transformers
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh, clock = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),)), Clock()
    model = transformers.AutoModelForCausalLM.from_pretrained("../llama", dtype=torch.float32).train()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    rows = torch.stack([sample["input_ids"] for sample in samples()])
    for batch in rows.split(BATCH)[: options.steps]:
        tokens = batch.chunk(mesh.size())[dist.get_rank()].to(device)
        (loss := model(input_ids=tokens, labels=tokens, use_cache=False).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        clock.after_step()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    report(step=clock.step_seconds(), save=seconds(lambda: dcp.save(state, checkpoint_id="run")))
    dist.destroy_process_group()


def launch(folder, who, ranks, steps):
    """Return each figure's largest value over the ranks."""
    folder.mkdir(exist_ok=True)
    run(torchrun(ranks, Path(__file__).resolve(), who, f"--steps={steps}"), cwd=folder)
    found = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(ranks)]
    return {name: max(figures[name] for figures in found) for name in found[0]}


def memory(options, scratch):
    ranks = options.ranks or 4
    alone = launch(scratch / "alone", "ours", 1, 2)
    new, resumed = (launch(scratch / "sharded", "ours", ranks, steps) for steps in (2, 4))
    print(f"one process alone peaks at {alone['peak'] / 1e6:,.0f} MB")
    for name, found in (("a new run", new), ("its continuation", resumed)):
        print(f"{name} on {ranks} ranks: {found['peak'] / 1e6:,.0f} MB, or {found['peak'] / alone['peak']:.2f} of that")
    command = [sys.executable, "-m", "trainer", "experiment=causal_lm", f"model.name={scratch / 'llama'}"]
    table = subprocess.check_output([*command, "command=estimate", f"estimate.ranks={ranks}"], text=True, timeout=300)
    for strategy, found in (("ddp", alone), ("fsdp", new)):
        estimate = sum(map(float, re.search(rf"^\s*{strategy}\s+(\S+)\s+(\S+)\s+(\S+)", table, re.MULTILINE).groups()))
        print(f"{strategy}: a rank's tensors take {found['state'] / 1e9:.3f} GB, and the estimate is {estimate:.3f}")


def speed(options, scratch):
    found = {"ours": [], "bare": []}
    for number in range(options.rounds):
        for who in sorted(found, reverse=bool(number % 2)):
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                found[who].append(launch(Path(folder), who, options.ranks or 2, options.steps))
    for figure, what in (("step", "a step"), ("save", "the wait for a save")):
        mine, theirs = ([each[figure] for each in found[who]] for who in ("ours", "bare"))
        ratios = [one / other for one, other in zip(mine, theirs, strict=True)]
        print(f"{what}: {spread(mine, 2)} s, the bare loop's {spread(theirs, 2)} s; ratio {spread(ratios, 2)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=["memory", "speed", "ours", "bare"])
    for name, default in (("ranks", None), ("rounds", 3), ("steps", 7)):
        parser.add_argument(f"--{name}", type=int, default=default)
    chosen = parser.parse_args()
    if chosen.what in ("ours", "bare"):
        globals()[chosen.what](chosen)
    else:
        print(hardware())
        with tempfile.TemporaryDirectory() as place:
            write_model(Path(place, "llama"))
            globals()[chosen.what](chosen, Path(place))
