"""The tuned step of language models, against each model's own loss in float32 on each sequence alone."""

import copy
import json
import sys
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import architectures
import chat_models
import harness
import numpy as np
import pytest
import torch
from cramped import notes, noting
from harness import assert_same_weights, checkpoint, in_own_process, in_turn, metrics, on_simulated_gpu, solo, summary
from inprocess import here
from test_packing import samples
from test_token_budget import CHATS, FSDP, JOB, PAIRS, files  # noqa: F401

from trainer.config.schema import Config
from trainer.errors import UserError
from trainer.interfaces.task import Setup
from trainer.protocols import DataInfo
from trainer.tasks.causal_lm import CausalLM
from trainer.tasks.language.fusion import find_sites
from trainer.tasks.language.kernels import liger
from trainer.text.collation import PadCollator

ALL = ["varlen attention", "RMSNorm", "RoPE", "gated MLP", "bf16 residuals"]
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2, "initializer_range": 0.1}
BF16 = [word for word in JOB if word != "train.precision=fp32"] + ["train.precision=bf16"]


def model_of(kind):
    return chat_models.saved(kind, **GROUPED if kind in ("llama", "mistral", "qwen3", "gemma2") else {})[0]


def gradient_of(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])


@pytest.mark.gpu
@in_own_process
def test_each_architecture_gets_the_kernels_that_suit_it_and_its_own_gradient():
    device, used = torch.device("cuda", 0), {}
    for kind in architectures.LANGUAGE_MODELS:
        model = model_of(kind).train().to(device)  # on a GPU, train() would have transformers fetch kernels
        plain = copy.deepcopy(model)
        for sample in samples():
            tokens, labels = (torch.tensor(values, device=device)[None] for values in sample.values())
            (plain(input_ids=tokens, labels=labels).loss * (labels[:, 1:] >= 0).sum()).backward()
        task, config = CausalLM(DataInfo()), Config(data={"packing": True})
        batch = {name: value.to(device) for name, value in PadCollator(chat_models.tokenizer())(samples()).items()}
        with ExitStack() as undo:
            with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
                task.prepare(model, Setup(config, device, False, bool, undo, dtype=torch.bfloat16))
            with torch.autocast("cuda", torch.bfloat16):
                loss = task(model, batch, None).loss
            loss.backward()
        used[kind] = set(task.tuning.used)
        error = (gradient_of(model) - gradient_of(plain)).norm() / gradient_of(plain).norm()
        assert not task.tuning.gave_way and error < (0.3 if "moe" in kind or kind == "mixtral" else 0.06), (
            kind,
            error,
            task.tuning,
        )
        assert not any("forward" in vars(module) for module in model.modules()), (
            "the job must leave the model as it was"
        )
    assert all(used[kind] == set(ALL) for kind in ("llama", "mistral", "qwen3", "granite", "gemma3")), used
    assert used["gpt2"] == {"varlen attention"} and "gated MLP" not in used["phi3"], used


def test_a_module_that_computes_more_than_the_formula_is_left_alone():
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

    class ClampedMLP(LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-50, 50))

    class CentredRMSNorm(LlamaRMSNorm):
        def forward(self, hidden):
            return super().forward(hidden - hidden.mean(-1, keepdim=True))

    model = model_of("llama")
    first = model.model.layers[0]
    before = {site.module for site in find_sites(model)}
    first.mlp.__class__, first.input_layernorm.__class__ = ClampedMLP, CentredRMSNorm
    assert before - {site.module for site in find_sites(model)} == {first.mlp, first.input_layernorm}


def print_ligers_errors():
    import triton.language as tl
    from liger_kernel.ops import geglu, rms_norm
    from triton.runtime import interpreter

    def as_compiled(argument, really=interpreter._implicit_cvt):
        if not isinstance(argument, float):
            return really(argument)
        return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    # The interpreter leaves a float argument as it is, and has no libdevice.
    interpreter._implicit_cvt = as_compiled
    rms_norm.rsqrt, geglu.tanh = lambda x: 1 / tl.sqrt(x), lambda x: 2 / (1 + tl.exp(-2 * x)) - 1
    sites = {site.kind(): site for kind in ("qwen3", "gemma2") for site in find_sites(model_of(kind))}.values()
    print(json.dumps([[site.name, site.difference(liger(), torch.device("cpu"), torch.float32)] for site in sites]))


@pytest.mark.skipif(version("triton").startswith("3.6."), reason="that interpreter cannot loop under today's NumPy")
def test_ligers_own_kernels_give_the_modules_values_and_gradients_in_tritons_interpreter():
    code = "import test_tuned_step; test_tuned_step.print_ligers_errors()"
    output = harness.run([sys.executable, "-c", code], env={"TRITON_INTERPRET": 1}).ok().output
    found = json.loads(output.splitlines()[-1])
    assert sorted(name for name, _ in found) == ["RMSNorm"] * 3 + ["RoPE"] * 2 + ["gated MLP"] * 2
    assert all(error < 1e-5 for _, error in found), found


@pytest.mark.gpu
def test_it_is_on_by_default_keeps_cudnn_from_changing_shapes_and_starts_dpo_at_ln_2(files):  # noqa: F811
    pairs = [word for word in PAIRS if word != "train.precision=fp32"]
    plain = [*BF16, "train.tuned_step=false", *noting("plain")]
    in_turn(1, [*CHATS, *noting("a")], plain, [*pairs, "train.max_steps=1", "run.dir=dpo"]).ok()
    assert summary("a")["tuned_step"] == {"used": ALL, "gave_way": {}} and "tuned_step" not in summary("plain")
    assert {note["dtype"] for note in notes("a")} == {"torch.bfloat16"} != {note["dtype"] for note in notes("plain")}
    assert not any(note["cudnn"] for note in [*notes("a"), *notes("plain")])
    assert metrics("dpo")[0]["train/loss"] == pytest.approx(0.693147, abs=1e-5)


@on_simulated_gpu
def test_a_kernel_that_is_wrong_or_missing_on_one_rank_gives_way_on_all(files):  # noqa: F811
    jobs = [*JOB, "train.tuned_step=false", "run.dir=plain"], [*JOB, "run.dir=a"], [*JOB, FSDP, "run.dir=b"]
    output = in_turn(2, *jobs, env={"SIMULATED_FAULT": "fused-norm:1"}).ok().output
    assert output.count("it goes without RMSNorm") == 2 and summary("b")["tuned_step"]["used"] == ["RoPE", "gated MLP"]
    assert_same_weights("a", "plain", 1e-5)
    assert_same_weights("b", "plain", 1e-5)
    output = solo(*BF16, "run.dir=c", env={"SIMULATED_FAULT": "no-triton"}).ok().output
    assert "without RMSNorm, RoPE, gated MLP, since it failed (RuntimeError: Failed to find C compiler" in output
    assert summary("c")["tuned_step"]["used"] == ["varlen attention", "bf16 residuals"]


@on_simulated_gpu
@in_own_process
def test_a_model_whose_logits_change_gets_none_of_it():
    device, model = torch.device("cuda", 0), model_of("llama")
    # Each kernel is right by itself, but Liger reads only half of these tables.
    model.model.rotary_emb.register_forward_hook(
        lambda _m, _i, tables: (tables[0] * torch.arange(8, device=device), tables[1])
    )
    task = CausalLM(DataInfo())
    with ExitStack() as undo, torch.no_grad():
        task.prepare(model.to(device), Setup(Config(data={"packing": True}), device, False, bool, undo))
        assert not task.tuning.used and "in the whole model it differs" in task.tuning.gave_way["RoPE"]
        assert not any("forward" in vars(module) for module in model.modules())


def counting_graphs(monkeypatch):
    """Compile with a backend that only keeps the graphs."""
    graphs, really = [], torch.compile
    torch._dynamo.reset()

    def backend(graph, _inputs):
        graphs.append({str(node.target) for node in graph.graph.nodes})
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda model, **options: really(model, backend=backend, dynamic=options["dynamic"])
    )
    return graphs


def test_compiling_keeps_packing_and_recomputing_and_leaves_generating_alone(files, monkeypatch, capsys):  # noqa: F811
    here(*JOB, "run.dir=eager")
    graphs = counting_graphs(monkeypatch)
    compiled = [*JOB, "train.compile=true", "train.activation_checkpointing=true"]
    here(*compiled, "train.max_steps=1", "data.val=null", "data.val_fraction=0", "run.dir=first")
    after_one_step = len(graphs)
    assert any("silu" in name for graph in graphs for name in graph)
    torch._dynamo.reset()
    capsys.readouterr()
    here(*compiled, "run.dir=a")
    assert len(graphs) == 2 * after_one_step, "other lengths, or the validation, have made further graphs"
    assert "samples are packed" in capsys.readouterr().out
    assert_same_weights("a", "eager", 1e-5)


def test_a_block_with_varlen_attention_is_one_graph_for_any_lengths(monkeypatch):
    from simulated_gpu import flash

    from trainer.tasks.language import attention

    model, task = model_of("mistral").train(), CausalLM(DataInfo())
    graphs = counting_graphs(monkeypatch)
    with ExitStack() as undo, torch.library._scoped_library("aten", "IMPL") as library:
        flash.install(library)
        with torch.no_grad():
            task.prepare(model, Setup(Config(data={"packing": True}), torch.device("cpu"), False, bool, undo))
        assert attention.use_varlen(model, undo)
        for block in model.model.layers:
            block.forward = torch.compile(block.forward, dynamic=True)
        for lengths in ((19, 3, 11), (25, 4, 6, 7, 12), (30,)):
            with torch.autocast("cpu", torch.bfloat16):
                task(model, PadCollator(chat_models.tokenizer())(samples(lengths)), None).loss.backward()
    assert len(graphs) == 1 and all(any(word in name for name in graphs[0]) for word in ("varlen", "silu"))


def flash_attention(module, query, key, value, mask, **options):
    """Stands for transformers' function, and like the kernel takes only 16 bits. It needs a packed row's bounds."""
    from transformers.integrations.flash_attention import get_target_dtype
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    dtype = get_target_dtype(query, module) or query.dtype
    assert dtype == torch.bfloat16
    query, key, value = (each.to(dtype) for each in (query, key, value))
    if (bounds := options.get("cu_seq_lens_q")) is None:
        assert not module.training, "transformers would search the positions in each layer"
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    assert bounds.dtype == torch.int32 and options["max_length_k"] == bounds.diff().max()
    parts = zip(*(each.split(bounds.diff().tolist(), 2) for each in (query, key, value)), strict=True)
    return torch.cat([sdpa_attention_forward(module, *part, None, **options)[0] for part in parts], 1), None


def test_flash_attention_gets_16_bits_and_the_bounds_and_is_never_fetched_unasked(files, monkeypatch):  # noqa: F811
    import transformers
    from transformers.masking_utils import sdpa_mask

    with pytest.raises(UserError, match="needs its package"):
        here(*BF16, "model.attention=flash_attention_2", "run.dir=refused")
    here(*BF16, "run.dir=plain")
    transformers.AttentionInterface.register("like_flash", flash_attention)
    transformers.AttentionMaskInterface.register("like_flash", sdpa_mask)
    for home in (transformers.modeling_utils, transformers.utils.generic):  # or they would look for its package
        monkeypatch.setattr(home, "is_flash_attention_requested", lambda *_, **__: False)
    here(*BF16, "model.attention=like_flash", "run.dir=a")
    assert summary("a")["val"]["loss"] == pytest.approx(summary("plain")["val"]["loss"], rel=0.01)
    here("run.dir=a", "command=predict", "input=Well?")


@on_simulated_gpu
def test_the_ranks_share_the_work_on_the_base_and_get_one_ranks_base(files):  # noqa: F811
    job = [*JOB, "model.lora_rank=2", "model.quantize=nf4"]
    solo(*job, "run.dir=one").ok()
    harness.torchrun(3, *job, "run.dir=three", module="counted_start").ok()
    assert checkpoint("one")["base"] == checkpoint("three")["base"]
    assert_same_weights("one", "three", 1e-5)
    done = [json.loads(Path(f"start-{rank}.json").read_text()) for rank in range(3)]
    assert [each["quantized"] for each in done] == [7, 7, 7] and [each["hashed"] for each in done] == [10, 10, 10]
    assert not any(each["matrices_on_the_host"] for each in done)


@on_simulated_gpu
@in_own_process
def test_a_model_that_is_given_to_fit_takes_it_and_fetches_no_kernel():
    import transformers

    import trainer

    tokenizer = chat_models.saved()[1]
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    model.tokenizer, fetched_before = tokenizer, model.use_kernels
    rows = [{"messages": chat} for chat in chat_models.chats(20)]
    with mock.patch.object(model, "set_use_kernels", side_effect=AssertionError("it would download kernels")):
        run = trainer.fit(model, rows, overrides=["experiment=sft", "predict.tokens=1", "run.dir=a", *harness.NO_PROBE])
    assert run.summary["tuned_step"]["used"] == ALL and model.use_kernels == fetched_before
