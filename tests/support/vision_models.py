"""Tiny chat models that see, chats with images for them, and their batches as made by hand."""

from pathlib import Path

import chat_models
import numpy as np
import torch
from PIL import Image

_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = {**_SIZES, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 512, "initializer_range": 0.2}
_TOWER = {**_SIZES, "image_size": 16, "patch_size": 4}
_PARTS = "{% for p in m.content %}{{ IMAGE if p.type == 'image' else TEXT }}{% endfor %}"
# LLaVA's template puts all images of a message first, and leaves the beginning token to the processor.
_IMAGES_FIRST = (
    "{% for p in m.content if p.type == 'image' %}{{ '<image>\n' }}{% endfor %}"
    "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}"
)


def _template(content, opening=""):
    return opening + chat_models.CHATML.replace("+ m.content + '", "}}" + content + "{{ '")


def _tokenizer(tags, **named):
    """As Gemma's does, it joins line breaks, so those around an image join the template's. It begins with <s>."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    pieces = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    specials = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    made = PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=named, **specials)
    made.add_tokens(["<|im_start|>", "<|im_end|>", *tags], special_tokens=True)
    return made


def _qwen2_vl(transformers):
    tags = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    own = _tokenizer(tags)
    start, image, end, video = own.convert_tokens_to_ids(tags)
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 100.0}
    config = transformers.Qwen2VLConfig(
        text_config={**_TEXT, "vocab_size": len(own), "rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2},
        vision_config={"depth": 2, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 4},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    images = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    template = _template(_PARTS.replace("IMAGE", repr("".join(tags[:3]))).replace("TEXT", "p.text"))
    return config, transformers.Qwen2VLProcessor(images, own, transformers.Qwen2VLVideoProcessor(), template)


def _gemma3(transformers):
    own = _tokenizer([], boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    config = transformers.Gemma3Config(
        text_config={**_TEXT, "vocab_size": len(own), "sliding_window": 24, "bos_token_id": 1, "eos_token_id": 2},
        vision_config={**_TOWER, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=own.boi_token_id,
        eoi_token_index=own.eoi_token_id,
        image_token_index=own.image_token_id,
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    parts = _PARTS.replace("IMAGE", "'<start_of_image>'").replace("TEXT", "p.text | trim")
    return config, transformers.Gemma3Processor(images, own, _template(parts, "{{ bos_token }}"), image_seq_length=4)


def _llava(transformers):
    own = _tokenizer(["<image>"])
    config = transformers.LlavaConfig(
        text_config={**_TEXT, "model_type": "llama", "vocab_size": len(own)},
        vision_config={**_TOWER, "model_type": "clip_vision_model"},
        image_token_index=own.convert_tokens_to_ids("<image>"),
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return config, transformers.LlavaProcessor(images, own, chat_template=_template(_IMAGES_FIRST), **options)


KINDS = {"qwen2_vl": _qwen2_vl, "gemma3": _gemma3, "llava": _llava}


def saved(kind="qwen2_vl", folder="base"):
    import transformers

    config, processor = KINDS[kind](transformers)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if "mm_input_projection" in name:  # Gemma's begins at zero, and would hide the images
            parameter.data.normal_(std=0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return opened(folder)


def opened(folder="base"):
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return model, transformers.AutoProcessor.from_pretrained(folder)


def picture(name, seed):
    random = np.random.RandomState(seed)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.randint(256, size=(*random.randint(12, 40, 2), 3), dtype=np.uint8)).save(name)
    return name


def chats(count, seed=0):
    """Every second chat has no image. The others have one, or a second one in a later turn."""
    rows = []
    for number, chat in enumerate(chat_models.chats(count, seed)):
        shown = [] if number % 2 else chat[::2]
        for message in shown:
            message["content"] = [{"type": "image"}, {"type": "text", "text": message["content"]}]
        images = [picture(f"photos/{seed}-{number}-{n}.png", 1000 * seed + 2 * number + n) for n in range(len(shown))]
        rows.append({"messages": chat, "images": images})
    return rows


def pairs(count, seed=0):
    return [
        {
            "prompt": row["messages"][:-1],
            "chosen": row["messages"][-1:],
            "rejected": [{"role": "assistant", "content": f"no {number % 7 * 'o'}"}],
            "images": row["images"],
        }
        for number, row in enumerate(chats(count, seed))
    ]


def as_parts(row):
    """Return the messages as transformers' documentation writes them, with each image in its part."""
    images = iter(row.get("images") or ())

    def part(given):
        return {**given, "image": Image.open(next(images)).convert("RGB")} if given["type"] == "image" else given

    def parts(content):
        return [{"type": "text", "text": content}] if isinstance(content, str) else list(map(part, content))

    return [{**message, "content": parts(message["content"])} for message in row["messages"]]


def inputs_of(processor, messages, opens_answer=False):
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(processor.apply_chat_template(messages, add_generation_prompt=opens_answer, **options))


def by_hand(processor, row, is_side=False):
    """Return one chat's inputs. An answer runs from the prompt for it to its end token, which a line break follows."""
    messages = as_parts(row)
    inputs = inputs_of(processor, messages)
    labels = torch.full_like(inputs["input_ids"], -100)
    for turn in [len(messages) - 1] if is_side else range(1, len(messages), 2):
        start = inputs_of(processor, messages[:turn], opens_answer=True)["input_ids"].shape[1]
        stop = inputs_of(processor, messages[: turn + 1])["input_ids"].shape[1] - (not is_side)
        labels[0, start:stop] = inputs["input_ids"][0, start:stop]
    return {**inputs, "labels": labels}


def summed_loss(model, batch, state=None):
    """`batch` is a list of chats as `by_hand` makes them. Each goes through the model alone."""
    counts = [int((inputs["labels"] >= 0).sum()) for inputs in batch]
    return sum(model(**inputs).loss * count for inputs, count in zip(batch, counts, strict=True)), sum(counts)


def answer(model, processor, messages, tokens):
    inputs = inputs_of(processor, messages, opens_answer=True)
    generated = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(generated).partition("<|im_end|>")[0].partition("<end_of_utterance>")[0].strip()


def freeze_encoder(model):
    model.get_encoder(modality="image").requires_grad_(False)
    return model
