"""The budget of syncs: where the host waits for its GPU in a steady step. A new wait leaves the GPU idle."""

import json
from pathlib import Path

import generated
import pytest
from harness import CUSTOM, checkpoint, in_turn, on_simulated_gpu, summary

pytestmark = on_simulated_gpu

# For the result of the step before, so that this step is queued meanwhile.
BUDGET = ["cuda.py:tolist: an event"]
# On the side stream, and so not for the step that is queued.
WITH_DECODING = ["device_decoder.py:_decode_jpegs: a stream", *BUDGET]
# transformers looks at the attention mask, to see whether it can do without one.
IN_TRANSFORMERS = {"text_classifier": 1, "causal_lm": 2, "seq2seq": 2, "token_classifier": 1, "embeddings": 2}
IN_TRANSFORMERS["speech"] = 1  # there it looks at the positions, for packed sequences
LARGE = ("imagenet_resnet50", "imagenet_alexnet", "ptb_medium")


def counted(name, *overrides, steps=4):
    hook = ("+hooks.syncs._target_=planted_on_gpu.SyncCounter", f"+hooks.syncs.file={name}.json")
    # At these tiny batches auto would choose SyncBatchNorm, which waits in each layer.
    return [
        *overrides,
        *hook,
        "distributed.sync_batchnorm=false",
        "train.steps_per_epoch=40",
        f"train.max_steps={steps}",
        f"run.dir={name}",
    ]


def waits(name, step=3):
    return json.loads(Path(f"{name}.json").read_text())[str(step)]


def after_sampling(found, tokens):
    """The sampler reads each position's tokens once, to see which answers have ended."""
    reads = [index for index, wait in enumerate(found) if wait == "sampling.py:sample_with_cache: a value"]
    assert len(reads) == tokens
    return found[reads[-1] + 1 :]


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_recipe_trains_within_the_budget(ranks):
    """The large models run on one rank, and all others on two."""
    recipes = [recipe for recipe in (*generated.RECIPES, *generated.FINE_TUNES) if (recipe in LARGE) == (ranks == 1)]
    smaller = {name: ["train.batch_size=8"] for name in recipes if name not in LARGE} | {
        "finetune": ["data.decode=gpu"]
    }
    in_turn(ranks, *(counted(name, *generated.recipe(name), *smaller.get(name, ())) for name in recipes)).ok()
    for name in recipes:
        found = after_sampling(waits(name), tokens=3) if name == "grpo" else waits(name)
        own = [wait for wait in found if not wait.startswith("masking_utils.py")]
        assert own == (WITH_DECODING if name == "finetune" else BUDGET), name
        assert len(found) - len(own) <= IN_TRANSFORMERS.get(name, 0), name
        assert checkpoint(name)["step"] == 4 and not summary(name)["skipped_steps"] and summary(name)["val"]["count"]


def test_the_options_and_the_graph_keep_to_it_and_a_planted_sync_does_not():
    options = {
        "accumulating": ["train.micro_batch_size=4", "train.precision=fp16", "train.clip_norm=1", "+model.norm=true"],
        "invariant": ["train.invariant=true", "train.ema_decay=0.9", "+model.dropout=0.2"],
        "zero": ["distributed.zero=true", "optimizer=adamw", "data.workers=1"],
        "planted": ["model._target_=planted.Impure", "+model.kind=item"],
    }
    graphed = counted("graphed", "train.graph=true", "task.mixup=0.4", steps=16)
    in_turn(2, graphed, *(counted(name, *CUSTOM, *words) for name, words in options.items())).ok()
    assert waits("graphed", 15) == BUDGET and summary("graphed")["graph"]["replayed_steps"] == 4
    expected = dict.fromkeys(options, BUDGET) | {"planted": ["planted.py:forward: a value", *BUDGET]}
    assert {name: waits(name) for name in options} == expected
