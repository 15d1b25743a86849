"""The scored text under every template that TRL bundles, against the copies in which TRL has marked it."""

import datetime
import re
from collections import Counter
from pathlib import Path
from unittest import mock

import chat_models
import pytest
import transformers
import trl
from chat_models import says
from inprocess import unwatched

from trainer.cli.preview import first_samples
from trainer.errors import UserError
from trainer.given import Given
from trainer.runtime.in_process import session_in_process
from trainer.text.chat.template import ChatTemplate

pytestmark = pytest.mark.xdist_group("templates")  # one worker takes all, as they share the outcomes

FOLDER = Path(trl.__file__).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
MUST_WORK = ("llama3", "qwen2_5", "qwen3", "gemma", "mistral", "phi", "smollm2", "glm")
TURNS = says("Where is it?", "In the café.", "And now?", "Gone.\n\nSorry!", "Thanks", "Bye")
CHATS = {
    "turns": {"messages": TURNS},
    "system prompt": {"messages": [{"role": "system", "content": "Be brief."}, *TURNS[:4]]},
    "names of roles": {"messages": says("assistant", "user", "assistant\n", "assistant")},
    "tool calls": {"messages": chat_models.CALLING, "tools": chat_models.TOOLS},
}
# Templates add these by themselves, and a prompt for an answer may or may not hold them.
OWN_BLOCKS = re.compile(r"</?think>|<\|channel>thought\s*<channel\|>|\s")


# TRL's copies of these also score the prompt for an answer, or an end-of-text token after the end of the last turn.
ALSO_OWN = {"laguna": "<assistant>", "muse_spark": "<|start|>assistant", "phi": "</s>", "diffusion": "<|turn>model"}


def essence(name, text):
    for family, block in ALSO_OWN.items():
        text = text.replace(block, "") if name.startswith(family) else text
    # TRL's copy ends the last turn with another token than OLMo's own template does.
    return OWN_BLOCKS.sub("", text.replace("</s>", "<|im_end|>") if name.startswith("olmo3_instruct") else text)


def tokenizer_for(name):
    """Each tag that the template writes is a token, as it is in the model's real tokenizer."""
    source = (FOLDER / f"{name}.jinja").read_text()
    tags = re.findall(r"<\|[^<>\s'\"]+>|<[^<>\s'\"]+\|>|<｜[^<>]+｜>|<\w+_of_\w+>|</?think>|\[/?[A-Z_]+\]", source)  # noqa: RUF001
    return chat_models.tokenizer(source, tags)


def runs(tokenizer, tokens, marks):
    found = [[]]
    for token, is_scored in zip(tokens, marks, strict=True):
        found[-1].append(token) if is_scored else found.append([])
    return [tokenizer.decode(run) for run in found if run]


@pytest.fixture(scope="module")
def previewed(tmp_path_factory):
    """Return each chat's scored texts and its tokens, as command=preview gets them for a model with this tokenizer."""
    folder = tmp_path_factory.mktemp("templates")
    words = ["experiment=sft", "command=preview", f"model.name={folder}/base", f"data.train={folder}/t.jsonl"]
    words += [f"data.cache_dir={folder}/cache", "preview.samples=9", "devices=cpu"]

    def preview(tokenizer, chats):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=4096, **sizes).save_pretrained(
            folder / "base"
        )
        tokenizer.save_pretrained(folder / "base")
        chat_models.write(folder / "t.jsonl", chats)
        batch, info = first_samples(job, session)
        for tokens, labels, mask in zip(batch["input_ids"], batch["labels"], batch["attention_mask"] > 0, strict=True):
            yield runs(info.tokenizer, tokens.tolist(), labels != -100), tokens[mask].tolist()

    with unwatched(), session_in_process(words, Given()) as (job, session):
        yield lambda tokenizer, *chats: list(preview(tokenizer, chats))


@pytest.fixture
def ours(previewed):
    return lambda tokenizer, chat: previewed(tokenizer, chat)[0]


def marked_copy(tokenizer):
    if re.search(r"\{%-?\s*generation", tokenizer.chat_template):
        return tokenizer.chat_template
    try:
        return trl.chat_template_utils.get_training_chat_template(tokenizer)
    except ValueError:
        return None


def theirs(tokenizer, copy, chat):
    options = {"tools": chat.get("tools"), "chat_template": copy, "return_assistant_tokens_mask": True}
    as_parts = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in chat["messages"]]
    for messages in (chat["messages"], as_parts):
        try:
            encoded = tokenizer.apply_chat_template(messages, **options)
        except Exception:
            continue
        if chat["messages"][-1]["content"] in "".join(
            found := runs(tokenizer, encoded["input_ids"], encoded["assistant_masks"])
        ):
            return found
    return None


@pytest.fixture(scope="module")
def outcomes(previewed):
    return {name: outcomes_of(name, previewed) for name in NAMES}.get


def outcomes_of(name, previewed):
    tokenizer, found = tokenizer_for(name), {}
    # SmolLM3's own marks also score the prompt for an answer, which TRL's copy for training puts right.
    copy = marked_copy(tokenizer_for("smollm3_training") if name == "smollm3" else tokenizer)
    chats, samples = dict(CHATS), []
    while chats and not samples:
        try:
            samples = previewed(tokenizer, *chats.values())
        except UserError as error:
            row = re.search(r"t\.jsonl, row (\d)", str(error))
            kind = list(chats)[int(row[1]) - 1 if row else 0]
            found[kind] = "refused", str(error)
            del chats[kind]
    for (kind, chat), (scored, _) in zip(chats.items(), samples, strict=True):
        expected = copy and theirs(tokenizer, copy, chat)
        if not expected:
            answers = [each["content"].strip() for each in chat["messages"] if each["role"] == "assistant"]
            is_right = len(scored) == len(answers) and all(a in s for a, s in zip(answers, scored, strict=True))
            found[kind] = "has no marked copy" if is_right else "differs", scored
        else:
            is_same = [essence(name, text) for text in scored] == [essence(name, text) for text in expected]
            found[kind] = "agrees" if is_same else "differs", (scored, expected)
    return found


def test_no_template_is_silently_wrong(outcomes):
    assert len(NAMES) > 100
    print({kind: Counter(outcomes(name)[kind][0] for name in NAMES) for kind in CHATS})
    assert {(n, kind): detail for n in NAMES for kind, (how, detail) in outcomes(n).items() if how == "differs"} == {}


@pytest.mark.parametrize("family", MUST_WORK)
def test_the_common_templates_work(family, outcomes):
    for name in (name for name in NAMES if name.startswith(family)):
        expected = "agrees" if marked_copy(tokenizer_for(name)) else "has no marked copy"
        assert outcomes(name)["turns"][0] == outcomes(name)["names of roles"][0] == expected, name


def test_tool_calls_work_where_the_template_has_them_and_are_refused_where_it_drops_them(outcomes, ours):
    for name in ("llama3_1", "llama3_2", "qwen2_5", "qwen3", "gptoss", "gemma4", "glm4moe"):
        assert outcomes(name)["tool calls"][0] == "agrees", name
    with pytest.raises(UserError, match="drops the tool call of message 2"):
        ours(tokenizer_for("smollm2"), {"messages": chat_models.CALLING})


@pytest.mark.parametrize("name", ["qwen3", "phi3", "llama3_2", "mistral"])
def test_the_tokens_are_those_of_the_models_own_template(name, ours):
    tokenizer = tokenizer_for(name)
    _, tokens = ours(tokenizer, CHATS["turns"])
    whole = tokenizer.apply_chat_template(TURNS)["input_ids"]
    assert tokens == whole[: len(tokens)] and tokenizer.decode(whole[len(tokens) :]).strip() in ("", "</s>")


def test_reasoning_that_the_template_drops_is_refused_only_where_it_would_be_scored(ours):
    tokenizer, chat = tokenizer_for("qwen3"), says("a", "<think>\nhm\n</think>\n\nb", "c", "<think>\nso\n</think>\n\nd")
    with pytest.raises(UserError, match=r"drops the reasoning of message 2.*train_on=last"):
        ours(tokenizer, {"messages": chat})
    chat[1]["weight"] = 0
    assert ours(tokenizer, {"messages": chat})[0] == ["<think>\nso\n</think>\n\nd<|im_end|>"]


def test_a_template_that_cuts_a_text_or_has_no_end_token_is_refused(ours):
    cutting = chat_models.CHATML.replace("m.content", "m.content.split('|')[-1]")
    with pytest.raises(UserError, match="drops the content of message 2"):
        ours(chat_models.tokenizer(cutting), {"messages": says("a", "b|c")})
    with pytest.raises(UserError, match="could not learn to stop"):
        ours(
            chat_models.tokenizer("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"), CHATS["turns"]
        )


@pytest.mark.parametrize("ends_last_turn", ["true", "false"])
def test_a_template_with_tokens_like_exaones_works(ours, ends_last_turn):
    template = (
        "{% for m in messages %}[|{{ m.role }}|]{{ m.content }}"
        "{% if m.role != 'user' and (" + ends_last_turn + " or not loop.last) %}[|endofturn|]{% endif %}\n{% endfor %}"
        "{% if add_generation_prompt %}[|assistant|]{% endif %}"
    )
    scored, _ = ours(chat_models.tokenizer(template, ()), {"messages": says("a", "b", "c", "d")})
    assert scored == ["b[|endofturn|]", "d[|endofturn|]"]


def test_a_greeting_and_two_answers_in_a_row_are_scored(ours):
    chat = [{"role": "assistant", "content": "Hi"}, *says("a", "b"), {"role": "assistant", "content": "c"}]
    assert ours(chat_models.tokenizer(), {"messages": chat})[0] == ["Hi<|im_end|>", "b<|im_end|>", "c<|im_end|>"]


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_a_dated_template_gets_the_runs_day_and_is_otherwise_the_models_own(name):
    tokenizer = tokenizer_for(name)
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime.datetime(2024, 3, 9)
        expected = tokenizer.apply_chat_template(TURNS, tokenize=False)
    assert "2024" in expected and ChatTemplate(tokenizer, "2024-03-09").render(TURNS, {}) == expected
