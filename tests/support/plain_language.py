"""Plain loops for the rows of test_promises.py that train on text. Each pads its batch, and has a table of logits."""

import dataclasses

import chat_models
import hub_models
import rewarded
import speech_models
import torch
import vision_models
from plain_pytorch import SIZE, TEXT_EPOCHS, Plain, shuffled_batches
from torch.nn import functional

TAGS = ["B-X", "I-X", "O"]


def _loop(model, task, rows, collate):
    def batches():
        return shuffled_batches(rows(), collate)[:TEXT_EPOCHS]

    return Plain(model, task, batches, lambda net: torch.optim.SGD(net.parameters(), 0.01, 0.9))


def _padded(sequences):
    def joined(rows, filler):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, filler)

    tokens, labels = zip(*sequences, strict=True)
    masks = [[1] * len(row) for row in tokens]
    return {"input_ids": joined(tokens, 0), "attention_mask": joined(masks, 0), "labels": joined(labels, -100)}


def _own_loss(model, batch, state):
    count = (batch["labels"] >= 0).sum()
    return model(**batch).loss * count, count


def _loaded(kind, adapters=None):
    import peft
    import transformers

    model = getattr(transformers, f"AutoModelFor{kind}".removesuffix("For")).from_pretrained("base")
    if adapters:
        layers = ["query", "key", "value", "dense"] if adapters == "TOKEN_CLS" else "all-linear"
        layers, adapters = (r".*encoder.*(query|key|value|dense)", None) if not kind else (layers, adapters)
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=2, lora_alpha=4, target_modules=layers, task_type=adapters)
        )
        drawn = {name: value for name, value in torch.load("start.pt").items() if "lora_A" in name}
        assert not model.load_state_dict(drawn, strict=False).unexpected_keys
    return model


def sft(adapters=None):
    def collate(chats):
        return _padded([chat_models.by_hand(chat_models.tokenizer(), chat) for chat in chats])

    return _loop(lambda: _loaded("CausalLM", adapters), lambda: _own_loss, lambda: chat_models.chats(SIZE), collate)


def pretraining():
    def model():
        made = _loaded("CausalLM")
        made.load_state_dict(torch.load("start.pt"))
        return made

    return dataclasses.replace(sft(), model=model)


def image_chats():
    def collate(rows):
        processor = vision_models.opened()[1]
        return [vision_models.by_hand(processor, row) for row in rows]

    def model():
        return vision_models.freeze_encoder(vision_models.opened()[0])

    return _loop(model, lambda: vision_models.summed_loss, lambda: vision_models.chats(SIZE), collate)


def image_pairs():
    def collate(pairs):
        processor = vision_models.opened()[1]
        sides = [{**pair, "messages": pair["prompt"] + pair[side]} for pair in pairs for side in ("chosen", "rejected")]
        return [vision_models.by_hand(processor, side, is_side=True) for side in sides]

    def summed(model, batch):
        return -torch.stack([vision_models.summed_loss(model, [inputs])[0] for inputs in batch])

    def task():
        reference = vision_models.opened()[0].requires_grad_(False)

        def loss(model, batch, state):
            losses = pair_losses("dpo", summed(model, batch), summed(reference, batch), 1)
            return losses.sum(), len(losses)

        return loss

    return _loop(image_chats().model, task, lambda: vision_models.pairs(SIZE), collate)


def speech():
    def collate(rows):
        return speech_models.by_hand(speech_models.opened()[1], rows)

    return _loop(lambda: speech_models.opened()[0], lambda: _own_loss, lambda: speech_models.clips(SIZE), collate)


def pair_losses(name, sums, of_reference, lengths):
    """Each paper's formula, with its default. The rows are a chosen answer, its rejected one, and so on."""

    def lead(values):
        return values[::2] - values[1::2]

    means = sums / lengths
    return {
        "dpo": lambda: -functional.logsigmoid(0.1 * lead(sums - of_reference)),
        "ipo": lambda: (lead((sums - of_reference) / lengths) - 5) ** 2,
        "simpo": lambda: -functional.logsigmoid(2 * lead(means) - 1),
        "orpo": lambda: -means[::2] - 0.1 * functional.logsigmoid(lead((means.exp() / (1 - means.exp())).log())),
    }[name]()


def dpo(adapters=None, name="dpo"):
    def collate(pairs):
        own, sequences = chat_models.tokenizer(), []
        for pair, side in ((pair, side) for pair in pairs for side in ("chosen", "rejected")):
            tokens, _ = chat_models.by_hand(own, pair["prompt"] + pair[side], "\n")
            answer = len(pair[side][0]["content"]) + 2
            sequences.append((tokens, [-100] * (len(tokens) - answer) + tokens[-answer:]))
        return _padded(sequences)

    def summed(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1].transpose(1, 2)
        return -functional.cross_entropy(logits.double(), batch["labels"][:, 1:], reduction="none").sum(1)

    def task():
        reference = _loaded("CausalLM").requires_grad_(False)

        def loss(model, batch, state):
            lengths = (batch["labels"] >= 0).sum(1)
            losses = pair_losses(name, summed(model, batch), summed(reference, batch), lengths)
            return losses.sum(), len(losses)

        return loss

    return _loop(lambda: _loaded("CausalLM", adapters), task, lambda: chat_models.pairs(SIZE), collate)


def text_pairs(count, seed=0):
    return [{"x": text, "y": target} for text, target in hub_models.text_pairs(count, seed)]


def seq2seq(adapters=None):
    def collate(rows):
        own = hub_models.tokenizer()
        return _padded([(own(row["x"])["input_ids"], own(row["y"])["input_ids"]) for row in rows])

    return _loop(lambda: _loaded("Seq2SeqLM", adapters), lambda: _own_loss, lambda: text_pairs(SIZE), collate)


def tagged(count, seed=0):
    return [
        {"x": text.split(), "y": [TAGS[len(word) % 3] for word in text.split()]}
        for text, _ in hub_models.rows(count, seed)
    ]


def tagger():
    import transformers

    hub_models.bert("base", labels=TAGS)
    torch.manual_seed(0)
    transformers.AutoModelForTokenClassification.from_pretrained("base").save_pretrained("base")


def token_classifier(adapters=None):
    def collate(rows):
        own = hub_models.tokenizer()
        return _padded(
            [(own(" ".join(row["x"]))["input_ids"], [-100, *map(TAGS.index, row["y"]), -100]) for row in rows]
        )

    return _loop(lambda: _loaded("TokenClassification", adapters), lambda: _own_loss, lambda: tagged(SIZE), collate)


def embeddings():
    def collate(rows):
        sides = [hub_models.tokenizer()([row[key] for row in rows], padding=True, return_tensors="pt") for key in "xy"]
        is_same_match = torch.tensor([[row is not other and row["y"] == other["y"] for other in rows] for row in rows])
        return sides, is_same_match

    def loss(model, batch, state):
        sides, is_same_match = batch
        queries, matches = ((model(**each)[0] * each["attention_mask"][..., None]).sum(1) for each in sides)
        scores = 20 * functional.cosine_similarity(queries[:, None], matches, dim=2)
        scores = scores.masked_fill(is_same_match, -torch.inf)
        return functional.cross_entropy(scores, torch.arange(len(scores)), reduction="sum"), len(scores)

    return _loop(lambda: _loaded("", adapters=True), lambda: loss, lambda: text_pairs(SIZE), collate)


def _all_log_probabilities(model, batch):
    """Return those of the whole vocabulary at each scored token, and that token."""
    logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1]
    targets = batch["labels"][:, 1:]
    return logits[targets >= 0].double().log_softmax(1), targets[targets >= 0]


def grpo(answers, most_tokens, beta):
    def collate(rows):
        sequences, advantages = [], []
        for row in rows:
            prompt = chat_models.tokenizer().apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
            group = [rewarded.answer_to(prompt, number, most_tokens) for number in range(answers)]
            rewards = torch.tensor(rewarded.checksum(group), dtype=torch.float64)
            for tokens, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
                sequences.append((prompt + tokens, [-100] * len(prompt) + tokens))
                advantages += [advantage] * len(tokens)
        return {**_padded(sequences), "advantages": torch.stack(advantages)}

    def task():
        reference = _loaded("CausalLM").requires_grad_(False)

        def loss(model, batch, state):
            own, fixed = (
                -functional.nll_loss(*_all_log_probabilities(m, batch), reduction="none") for m in (model, reference)
            )
            ratio = (own - own.detach()).exp()
            return (ratio * (beta * ((fixed - own).exp() - (fixed - own) - 1) - batch["advantages"])).sum(), len(own)

        return loss

    return _loop(lambda: _loaded("CausalLM"), task, lambda: rewarded.prompts(SIZE), collate)


def distill():
    def task():
        import transformers

        teacher = transformers.AutoModelForCausalLM.from_pretrained("teacher").requires_grad_(False)

        def loss(model, batch, state):
            own, taught = (_all_log_probabilities(each, batch)[0] for each in (model, teacher))
            return functional.kl_div(own, taught, reduction="sum", log_target=True), len(own)

        return loss

    return dataclasses.replace(sft(), task=task)


def reward_model():
    def task():
        def loss(model, batch, state):
            lengths = batch["attention_mask"].sum(1)
            scores = torch.cat(
                [model(row[None, :n]).logits[0] for row, n in zip(batch["input_ids"], lengths, strict=True)]
            )
            return -functional.logsigmoid(scores[::2] - scores[1::2]).sum(), len(scores) // 2

        return loss

    return dataclasses.replace(dpo(), model=lambda: _loaded("SequenceClassification"), task=task)
