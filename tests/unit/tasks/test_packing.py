"""Packed rows and the head on scored tokens, against each model's own loss on each sequence alone."""

import logging
from contextlib import ExitStack

import architectures
import chat_models
import numpy as np
import pytest
import torch
import transformers
from harness import in_own_process

from trainer.config.schema import Config
from trainer.interfaces.task import Setup
from trainer.loader.sampler import BatchSampler
from trainer.models.hub import quantization
from trainer.protocols import DataInfo
from trainer.tasks.causal_lm import CausalLM
from trainer.tasks.language import log_probabilities
from trainer.text.collation import PadCollator
from trainer.training.tokens import operations_per_token, peak_of

_SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}
OTHERS = {
    "falcon": _SMALL,
    "gptj": {"n_embd": 16, "n_layer": 1, "n_head": 2, "rotary_dim": 4},
    "cohere": {**_SMALL, "intermediate_size": 32, "logit_scale": 0.3},
    "bloom": _SMALL,
    "mpt": {"d_model": 16, "n_layers": 1, "n_heads": 2},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
    "lfm2": {**_SMALL, "num_hidden_layers": 2, "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
}
LEAKING = ("bloom", "mpt", "mamba", "lfm2")


def model_of(kind, **changes):
    if kind in architectures.LANGUAGE_MODELS:
        return chat_models.saved(kind, **changes)[0]
    torch.manual_seed(0)
    ids = {"vocab_size": 261, "bos_token_id": 1, "eos_token_id": 2}
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **ids, **OTHERS[kind])
    ).eval()


def prepared(model, undo, packing=True):
    task = CausalLM(DataInfo())
    with torch.no_grad():
        task.prepare(model, Setup(Config(data={"packing": packing}), torch.device("cpu"), False, bool, undo))
    return task


def samples(lengths=(19, 3, 11, 17, 2, 12)):
    rows = [np.random.RandomState(length).randint(3, 250, length) for length in lengths]
    return [{"input_ids": row, "labels": np.where(np.arange(len(row)) < len(row) // 2, -100, row)} for row in rows]


def gradients(loss, model):
    return loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], materialize_grads=True)


@pytest.mark.parametrize("kind", [*architectures.LANGUAGE_MODELS, *OTHERS])
def test_the_loss_and_its_gradient_are_the_models_own_and_a_model_that_leaks_is_padded(kind, monkeypatch):
    monkeypatch.setattr(log_probabilities, "BLOCK_ENTRIES", 2000)
    monkeypatch.setattr(log_probabilities, "LEAST_WIDTH", 64)
    model, expected = model_of(kind), 0
    for sample in samples():
        tokens, labels = (torch.tensor(values)[None] for values in sample.values())
        expected = expected + model(input_ids=tokens, labels=labels).loss * (labels[:, 1:] >= 0).sum()
    expected = gradients(expected, model)
    with ExitStack() as undo:
        task = prepared(model, undo)
        rows = task.arrange(PadCollator(chat_models.tokenizer())(samples()), model)
        assert task._head and rows.inputs["input_ids"].shape == ((6, 19) if kind in LEAKING else (1, 64))
        assert rows.buckets or kind not in ("llama", "mistral", "qwen3", "gpt2", "phi3")
        torch.testing.assert_close(gradients(task(model, rows, None).loss, model), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_the_routers_term_is_added_without_logits(kind):
    model = model_of(kind, output_router_logits=True, router_aux_loss_coef=0.5)
    batch = PadCollator(chat_models.tokenizer())(samples())
    expected = gradients(model(**batch).loss, model)
    with ExitStack() as undo:
        task = prepared(model, undo)
        loss, count, *_ = task(model.train(), batch, None)
        assert task._head and task.packs
        torch.testing.assert_close(gradients(loss / count, model), expected, atol=1e-5, rtol=1e-4)


def test_a_head_with_adapters_and_one_in_bf16_give_the_models_loss(monkeypatch):
    import peft

    monkeypatch.setattr(log_probabilities, "BLOCK_ENTRIES", 2000)
    monkeypatch.setattr(log_probabilities, "LEAST_WIDTH", 64)
    batch = PadCollator(chat_models.tokenizer())(samples())
    settings = peft.LoraConfig(target_modules=["lm_head", "q_proj"], init_lora_weights=False)
    for model, precision, error in (
        (peft.get_peft_model(model_of("llama"), settings), False, 1e-5),
        (model_of("granite"), True, 0.02),
    ):
        with ExitStack() as undo:
            task = prepared(model, undo)
            with torch.autocast("cpu", torch.bfloat16, precision):
                expected, (loss, count, *_) = model(**batch).loss, task(model, batch, None)
            assert task._head
            torch.testing.assert_close(
                gradients(loss / count, model), gradients(expected, model), atol=error, rtol=error
            )


def test_a_model_that_does_more_to_its_logits_keeps_them(caplog):
    model = model_of("llama")
    model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits.clamp(max=1)))
    with ExitStack() as undo, caplog.at_level(logging.INFO, "trainer"):
        assert not prepared(model, undo)._head
    assert "needs the logits of all tokens" in caplog.text


@in_own_process
def test_the_loss_of_4096_tokens_and_128000_words_adds_under_a_gigabyte():
    import resource

    model = model_of("llama", vocab_size=128_000, max_position_embeddings=4096)
    tokens = torch.randint(128_000, (1, 4096))
    with ExitStack() as undo:
        task = prepared(model, undo)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        task(model, {"input_ids": tokens}, None).loss.backward()
    assert (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 < 1e9


def test_packed_micro_batches_hold_the_steps_samples_in_like_sums():
    lengths = np.random.RandomState(0).lognormal(5, 0.7, 640).astype(int)
    packed, plain = (
        BatchSampler(640, 64, 16, shuffle=True, lengths=lengths, packs=True),
        BatchSampler(640, 64, 64, shuffle=True),
    )
    for step in range(10):
        parts = packed.micro_batches(step)
        assert sorted(np.concatenate([part.samples for part in parts])) == sorted(plain.micro_batches(step)[0].samples)
        assert max(map(packed.work, parts)) < 1.03 * min(map(packed.work, parts))


def test_the_share_of_the_peak_counts_six_operations_for_each_weight_of_the_blocks():
    assert operations_per_token(model_of("llama"), False) == 6 * (4 * 16 * 16 + 3 * 16 * 32)
    packed = model_of("llama").requires_grad_(False)
    quantization.mark(packed)
    quantization.quantize(packed)
    assert operations_per_token(packed, False) == 4 * (4 * 16 * 16 + 3 * 16 * 32)
    assert operations_per_token(model_of("mixtral"), False) is None
    names = "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA L40S", "NVIDIA L4", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"
    assert list(map(peak_of, names)) == [989e12, 756e12, 362e12, 121e12, None]
