"""The code that opens exported adapters, for their model card. It makes their base as training had it."""

import copy
import json
from pathlib import Path
from typing import Any

from trainer.compat.peft import bare_model
from trainer.export.adapters import maker_of, public_name, published_files
from trainer.models.hub.learned import Lineage
from trainer.models.hub.vocabulary import with_size

_BASE_CONFIG = "base_config.json"  # with a config.json, the folder would pass for a whole model


def opening_code(model: Any, base: Lineage, folder: Path, allows_code: bool) -> str:
    """Save the run's config in `folder`, with its labels and its pad token, and return the code that uses it."""
    import transformers

    published = published_files(base, allows_code)[1]
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    published_size = getattr(published.get_text_config(), "vocab_size", None)
    is_resized = bool(size and published_size and size != published_size)
    config = with_size(model.config, published_size) if is_resized else copy.deepcopy(model.config)
    if packing := getattr(published, "quantization_config", None):
        config.quantization_config = packing
    config.to_json_file(folder / _BASE_CONFIG)

    trust = ", trust_remote_code=True" if allows_code else ""
    dtype = "torch.bfloat16" if base.is_narrow else "torch.float32"
    arguments = [json.dumps(public_name(base.name)), f"config=config{trust}", f"dtype={dtype}"]
    if base.revision:
        arguments.append(f"revision={json.dumps(base.revision)}")
    if model.active_peft_config.modules_to_save:
        arguments.append("ignore_mismatched_sizes=True")  # the adapters bring a head of their own
    lines = ["import peft", "import torch", "import transformers", "", 'folder = "FOLDER"']
    lines.append(f'config = transformers.AutoConfig.from_pretrained(f"{{folder}}/{_BASE_CONFIG}"{trust})')
    if base.is_quantized and not packing:
        lines += _four_bits(model, dtype)
        arguments += ["quantization_config=four_bits", 'device_map="auto"']
    maker = maker_of(model).__name__
    if hasattr(transformers, maker):
        maker = f"transformers.{maker}"
    lines += [f"base = {maker}.from_pretrained(", *(f"    {argument}," for argument in arguments), ")"]
    if is_resized:
        lines += _resizing(model, published_size)
    lines.append("model = peft.PeftModel.from_pretrained(base, folder)")
    return "\n".join(lines)


def _four_bits(model: Any, dtype: str) -> list[str]:
    bare = bare_model(model)
    head = [name for name, module in bare.named_modules() if module is bare.get_output_embeddings()]
    unquantized = sorted({*head, *(model.active_peft_config.modules_to_save or ())})
    return [
        "four_bits = transformers.BitsAndBytesConfig(",
        "    load_in_4bit=True,",
        '    bnb_4bit_quant_type="nf4",',
        f"    bnb_4bit_compute_dtype={dtype},",
        f"    llm_int8_skip_modules={json.dumps(unquantized)},",
        ")",
    ]


def _resizing(model: Any, published_size: Any) -> list[str]:
    """The adapters hold the new tokens' rows, but not their biases, which training has left at the mean."""
    text = model.config.get_text_config()
    lines = [f"base.resize_token_embeddings({text.vocab_size}, mean_resizing=False)"]
    if (getattr(text, "pad_token_id", None) or 0) >= published_size:
        lines.append(f"base.config.get_text_config().pad_token_id = {text.pad_token_id}")
    head = model.get_output_embeddings()
    if getattr(getattr(head, "original_module", head), "bias", None) is not None:
        lines.append("biases = base.get_output_embeddings().bias.data")
        lines.append(f"biases[{published_size}:] = biases[:{published_size}].mean()")
    return lines
