"""One step of a command at a real model's size: its own config, data, plan, sampler, task, strategy and optimizer.

    cd tests/support && python -m counting.jobs        prints the tables of docs/performance.md

The trials at a run's start need values, so they are taken as passed. Not counted: the allocator's gaps, NCCL's
buffers and the CUDA context.
"""

import contextlib
import gc
import os
import tempfile
from dataclasses import dataclass, replace
from unittest import mock

import chat_models
import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes

from counting.meter import Meter
from trainer import deferred
from trainer.assembly.data import build_source, open_split
from trainer.assembly.frozen import needs_reference
from trainer.assembly.memory.needs import GB
from trainer.assembly.memory.pass_limits import PassLimits
from trainer.assembly.memory.workload import Hardware
from trainer.assembly.model import build_outline, with_base_dtype
from trainer.assembly.modes import evaluation_mode
from trainer.assembly.optimizer import build_optimizer
from trainer.assembly.parts import Parts, build_task
from trainer.assembly.placement import prepare_blocks
from trainer.assembly.strategy import choose
from trainer.cli.estimate import workload_of
from trainer.compat.peft import bare_model, spare_casts
from trainer.config.jobs import local_jobs
from trainer.config.overrides import parse
from trainer.device.choice import autocast
from trainer.device.cuda import map_tensors
from trainer.errors import UserError
from trainer.interfaces.task import Setup
from trainer.loader.base import load
from trainer.models.hub import quantization
from trainer.parallel import sharding as sharding_module
from trainer.parallel.ddp import DDPStrategy
from trainer.parallel.fsdp import FSDPStrategy
from trainer.parallel.strategy import ModelWithLoss
from trainer.parallel.world import World
from trainer.protocols import frozen
from trainer.tasks.language import attention, kernels, sampling, tuning
from trainer.tasks.language.head import Head
from trainer.tasks.language.log_probabilities import Transform
from trainer.tasks.language.noise import draw
from trainer.tasks.language.on_policy import OwnAnswers
from trainer.tasks.language.respondent import Group
from trainer.text.chat.prompts import Question
from trainer.text.chat.tokenized import ChatSamples
from trainer.watch.heartbeat import Heartbeat

LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128_256}
LLAMA_3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
METHODS = {"full": [], "LoRA": ["model.lora_rank=16"], "QLoRA": ["model.lora_rank=16", "model.quantize=nf4"]}
# Eight quantiles of chat lengths that are log-normal with a median of 500 tokens. They add up to 5,556.
TYPICAL_LENGTHS = (125, 225, 322, 433, 576, 776, 1111, 1988)
LARGEST_DEFAULT_BATCH = 128
PROMPT_LENGTHS = (256, 4000)
_PIECE = 32
_CPU = torch.device("cpu")
_HEADERS = len("user\n" + "\n" + "assistant\n") + 4  # with ChatML's four tags


def write_model(kind="llama", **changes):
    """Write a model's config and a tokenizer, and no weights."""
    transformers.AutoConfig.for_model(kind, **LLAMA_3_8B | changes).save_pretrained("model")
    chat_models.tokenizer().save_pretrained("model")


def write_data(experiment, lengths):
    """Each sequence has one of these numbers of tokens, of which seven tenths are scored."""
    rows = []
    for number, length in enumerate(lengths):
        question = str(number).ljust(int(0.3 * length) - _HEADERS + 1, "q")
        answer = "a" * (length - len(question) - _HEADERS - (experiment == "dpo"))  # a pair's text ends with a newline
        chat = chat_models.says(question, answer)
        other = chat_models.says(question, answer.upper())
        rows.append({"prompt": chat[:1], "chosen": chat[1:], "rejected": other[1:]} if experiment == "dpo" else chat)
    chat_models.write("data.jsonl", rows)


def command(experiment, method, *more):
    return [f"experiment={experiment}", "model.name=model", "data.train=data.jsonl", *METHODS[method], *more]


@dataclass
class Plan:
    """What the trainer decides for a command on this hardware, before it takes a step."""

    job: object
    workload: object
    need: object
    limits: PassLimits
    split: object
    info: object

    @classmethod
    def of(cls, words, ranks, gigabytes):
        """Raises the UserError with which a run would be refused."""
        (job,) = local_jobs(parse([*words, "command=estimate"]), None)
        workload = workload_of(job, "bf16", Hardware(ranks, ranks, gigabytes * GB, on_gpu=True))
        need = choose(job, workload, None)
        source = build_source(job)
        info = source.describe({})
        info.tokenizer = workload.model.tokenizer
        split = open_split(source, "train", info)
        split.is_packed = True
        return cls(job, workload, need, PassLimits(workload, need.shard_ranks, {}), split, info)

    @property
    def sampler(self):
        return self.limits.sampler(self.split, self.workload.config)


def count_peak(plan, blocks=None):
    """Return the peak in bytes over the step's largest pass, and the largest of those that are not recomputed."""
    sampler, recomputing = plan.sampler, plan.limits.recomputing
    by_size = sorted(sampler.micro_batches(0), key=sampler.work)
    kept = [each for each in by_size if not recomputing or sampler.work(each) <= recomputing.above]
    return max(count_step(plan, each, blocks).peak for each in {m.index: m for m in [by_size[-1], *kept[-1:]]}.values())


def count_step(plan, largest=None, blocks=None):
    """Return the meter after a step of the rank with this pass. With `blocks`, the model has only so many."""
    sampler, ranks = plan.sampler, plan.workload.hardware.ranks
    largest = largest or max(sampler.micro_batches(0), key=sampler.work)
    # From the second pass on, the gradients are there already. Later passes repeat that.
    passes = [largest] * min(len(sampler.dealt(0, largest.index % ranks, ranks)), 2)
    meter, world = Meter(), World(_CPU, Heartbeat())
    with contextlib.ExitStack() as undo:
        parts = _parts(plan, blocks, undo)
        batch = parts.arranger()(load(plan.split, largest).batch)
        if plan.need.shard_ranks > 1:
            _join_fake_ranks(world, ranks, undo)
        fake = undo.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        batch = map_tensors(fake.from_tensor, batch)
        undo.enter_context(mock.patch("transformers.masking_utils.is_tracing", lambda *_: False))  # or it never waits
        undo.enter_context(meter.running())
        strategy, optimizer = _placed(parts, plan, world, undo)
        own = [strategy.own(parameter) for parameter in parts.trained().values()]
        gc.collect()
        meter.restart()
        for number, micro_batch in enumerate(passes, 1):
            if plan.limits.recomputing:
                plan.limits.recomputing.before_pass(sampler.work(micro_batch))
            with strategy.micro_batch(last=number == len(passes)):
                with autocast("bf16", _CPU):
                    anchor, outcome = strategy.module(batch, None)
                (outcome.loss + anchor.sum()).backward()
        strategy.reduce(None)
        optimizer.step(strategy.gradient_norm([each.grad for each in own]), torch.zeros(()))
    return meter


def count_rollout(plan, blocks=None):
    """Return the peaks in bytes of sampling the fullest batch of answers, and of the largest pass over answers."""
    size, longest = plan.workload.rollouts, plan.workload.longest
    prompt = longest - size.new_tokens
    rows = min(plan.limits.cache_tokens // longest, plan.workload.config.train.batch_size * size.answers)
    meter, world = Meter(), World(_CPU, Heartbeat())
    with contextlib.ExitStack() as undo:
        parts = _parts(plan, blocks, undo)
        batch = parts.arranger()(_largest_pass_of_answers(plan, parts.task.source, prompt))
        fake = undo.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        batch = map_tensors(fake.from_tensor, batch)
        undo.enter_context(meter.running())
        strategy, _ = _placed(parts, plan, world, undo)
        gc.collect()
        meter.restart()
        with torch.no_grad(), autocast("bf16", _CPU), evaluation_mode(parts.model):
            cached = sampling._CachedBatch(bare_model(parts.model), [[3] * prompt] * -(-rows // size.answers))
            cached.keep([row // size.answers for row in range(rows)])
            # Fake tensors have no values to draw from, so the answers go in as a few long pieces and one last token.
            for count in [_PIECE] * ((size.new_tokens - 1) // _PIECE) + [1]:
                cached._mask = torch.ones(rows, cached._mask.shape[1] + count, dtype=torch.long)
                cached._positions = torch.zeros(rows, count, dtype=torch.long)
                logits = cached._next_logits(cached._positions)
            draw(logits, torch.zeros(rows, dtype=torch.long), 0, 0.7)
            cached.keep(list(range(rows - 1)))
        del cached, logits
        gc.collect()
        of_sampling = meter.peak
        meter.restart()
        undo.enter_context(mock.patch("transformers.masking_utils.is_tracing", lambda *_: False))
        plan.limits.recomputing.before_pass(plan.limits.tokens)
        for last in (False, True):
            with strategy.micro_batch(last):
                with autocast("bf16", _CPU):
                    anchor, outcome = strategy.module(batch, None)
                (outcome.loss + anchor.sum()).backward()
    return of_sampling, meter.peak


def _largest_pass_of_answers(plan, task, prompt):
    size = plan.workload.rollouts
    task.examiner = task.on_policy = OwnAnswers(
        respondent=None, judge=None, how=None, tokenizer=plan.info.tokenizer, packs=True, shares_prompts=True
    )
    answers = [sampling.Answer([4] * size.new_tokens)] * size.answers
    groups = [Group(Question("", np.full(prompt, 3), "", ""), 0, answers) for _ in range(16)]
    sequences = task.on_policy._sequences(groups, [np.ones(size.answers)] * len(groups))
    return max(task.on_policy._passes(sequences, plan.limits.tokens), key=lambda each: each.tokens).batch


def plan_grpo(prompt_tokens):
    """The default command with adapters on one GPU of 80 GB."""
    texts = [str(number).ljust(prompt_tokens, "q") for number in range(16)]
    chat_models.write("data.jsonl", [{"prompt": text, "answer": "a"} for text in texts])
    words = command("grpo", "LoRA", "task.rewards=[exact_match]", "data.val_fraction=0")
    return words, Plan.of(words, 1, 80)


def _parts(plan, blocks, undo):
    job = with_base_dtype(plan.job, None, "bf16")
    changes = {"config": {"num_hidden_layers": blocks}} if blocks else {}
    job = replace(job, config=replace(job.config, model=job.config.model | changes))
    model, task = build_outline(job, plan.info, is_known=False).train(), build_task(job, plan.info)
    if needs_reference(job) and not hasattr(model, "peft_config"):
        task.source.reference = frozen(build_outline(job, plan.info, is_known=False))
    models = task.source._models(model)
    task.source._head, task.source._packing = Head(model.config.vocab_size, Transform()), "buckets"
    assert all(attention.use_buckets(bare_model(each), undo) for each in models)
    spare_casts(model, _CPU, undo)
    on_any_device = kernels.liger()._replace(needs_gpu=False)
    with mock.patch.multiple(
        tuning, _problem=mock.Mock(return_value=None), _trial_logits=mock.Mock(), liger=lambda: on_any_device
    ):
        tuning.tune(models, "buckets", Setup(job.config, _CPU, False, bool, undo, dtype=torch.bfloat16))
    return Parts(plan.info, model, task.of(task.source), shard_ranks=plan.need.shard_ranks)


def _join_fake_ranks(world, ranks, undo):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    undo.callback(dist.destroy_process_group)
    world.size = ranks
    world.gradient_group = world.host_group = dist.group.WORLD
    world.broadcast = mock.Mock()

    def make_mesh(sharding, really=sharding_module.Sharding._make_mesh):
        with unset_fake_temporarily(), _disable_current_modes():
            return really(sharding)

    undo.enter_context(mock.patch.object(sharding_module.Sharding, "_make_mesh", make_mesh))
    lockstep = mock.Mock(side_effect=lambda *_: mock.Mock(group=dist.new_group(), reach=lambda _: None))
    undo.enter_context(mock.patch.object(sharding_module, "Lockstep", lockstep))


def _placed(parts, plan, world, undo):
    config, shardings = plan.workload.config, []
    for model in parts.task.source._models(parts.model):
        _give_fake_values(model, is_sharded=parts.shard_ranks > 1)
        if parts.shard_ranks > 1:
            shardings.append(sharding_module.Sharding(model, config, "bf16", parts.shard_ranks, world))
            shardings[-1].apply(restores=False)
            undo.callback(shardings[-1].close)
    with mock.patch.object(quantization, "_pack", quantization._room_for):
        quantization.quantize(parts.model)
    prepare_blocks(parts, config, plan.limits.recomputing, world, undo)
    trained = parts.trained()
    replica = ModelWithLoss(parts.model, list(trained.values()), parts.task, config=config, world=world)
    if shardings:
        parts.sharding, parts.task.around = shardings[0], shardings[0].gathered
        strategy = FSDPStrategy(replica, trained, parts.modules, parts.sharding, world)
    else:
        strategy = DDPStrategy(replica, parts.modules, config, world)
    optimizer = build_optimizer(parts, trained, config, world, set())
    for own in map(strategy.own, trained.values()):  # as after a first step
        moments = {"exp_avg": torch.empty_like(own), "exp_avg_sq": torch.empty_like(own)}
        optimizer._local.state[own].update(moments, step=torch.zeros(()))
    return strategy, optimizer


def _give_fake_values(model, is_sharded):
    twins = {
        old: torch.nn.Parameter(torch.empty(old.shape, dtype=old.dtype), old.requires_grad)
        for old in model.parameters()
    }
    for old, new in twins.items():
        vars(new).update(vars(old))
        if is_sharded and new.ndim > 1:
            deferred.defer(new, None)
    for module in model.modules():
        for name, old in module.named_parameters(recurse=False):
            setattr(module, name, twins[old])
        for name, old in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(old.shape, dtype=old.dtype))


def plan_longest(experiment, method, ranks, gigabytes):
    """The default command at its largest batch, on the longest samples that it allows.

    If those are over the budget, and so recomputed, half of the samples are short ones that fill it.
    """
    write_data(experiment, [4096, 4096 if gigabytes > 24 else 256] * (LARGEST_DEFAULT_BATCH // 2))
    words = command(experiment, method, f"train.batch_size={LARGEST_DEFAULT_BATCH}", "data.val_fraction=0")
    return words, Plan.of(words, ranks, gigabytes)


def plan_typical(method, ranks):
    """Each rank has one pass of 5,556 tokens."""
    write_data("sft", TYPICAL_LENGTHS * ranks)
    return Plan.of(command("sft", method, f"train.batch_size={8 * ranks}", "data.val_fraction=0"), ranks, 80)


def plan_many_chats():
    """The default command on 8 GPUs and 50,000 chats, whose lengths are log-normal with a median of 500 tokens."""
    lengths = np.random.default_rng(0).lognormal(np.log(500), 0.9, 50_000).clip(16, 4096).astype(int)
    # Tokenising 37 million tokens would take minutes, so the rows are short and the lengths are put in their place.
    chat_models.write("data.jsonl", [{"input_ids": [3, 4, number % 200, number // 200]} for number in range(50_000)])
    planted = property(lambda samples: lengths[samples.selection.rows], lambda *_: None)
    with mock.patch.object(ChatSamples, "sample_lengths", planted, create=True):
        return Plan.of(command("sft", "full"), 8, 80)


def mean_load(sampler, ranks, steps=300):
    """Return the ranks' mean tokens as a share of the tokens of each step's busiest rank."""
    loads = [
        [sum(map(sampler.work, sampler.micro_batches(step, rank, ranks))) for rank in range(ranks)]
        for step in range(steps)
    ]
    return np.mean(loads) / np.max(loads, 1).mean()


CASES = [(e, m, r, 80) for e in ("sft", "dpo") for m in METHODS for r in (1, 8)] + [("sft", "QLoRA", 1, 24)]


def main():
    write_model()
    for case in CASES:
        try:
            plan = plan_longest(*case)[1]
        except UserError as error:
            print(*case, "is refused:", str(error).splitlines()[0])
            continue
        figures = f"estimate {plan.need.total / GB:.1f} GB, count {count_peak(plan) / GB:.1f} GB"
        print(*case, plan.need.strategy, figures, plan.limits.describe(), flush=True)
    for length in PROMPT_LENGTHS:
        plan = plan_grpo(length)[1]
        counts = " and ".join(f"{peak / GB:.1f}" for peak in count_rollout(plan))
        figures = f"estimate {plan.need.total / GB:.1f} GB, sampling and a pass count {counts} GB"
        print("grpo", length, figures, f"{plan.limits.cache_tokens} tokens in the cache,", plan.limits.describe())
    print(f"the mean load of 8 ranks is {mean_load(plan_many_chats().sampler, 8):.1%} of the largest")
    for method, ranks in (("full", 8), ("LoRA", 1)):
        meter = count_step(plan_typical(method, ranks))
        figures = (
            f"{meter.kernels} kernels, {meter.traffic / GB:.0f} GB of other traffic, peak {meter.peak / GB:.1f} GB"
        )
        print(method, ranks, figures, f"{meter.waits} waits, {meter.unaligned} unaligned products", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        os.chdir(scratch)
        main()
