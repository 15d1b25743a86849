"""All that sentence-transformers puts around an encoder: its modules, its prompts and its similarity."""

import importlib.util
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainer.errors import UserError
from trainer.storage.files import read_json, write_json

_SETTINGS = "config_sentence_transformers.json"
_ENCODER_SETTINGS = "sentence_bert_config.json"
_KINDS = ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout")
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
# With these, sentence-transformers prepares a text in another way than its tokenizer alone does.
_OTHER_TOKENS = ("query_length", "document_length", "query_expansion", "processing_kwargs")


def _modules() -> Any:
    if not importlib.util.find_spec("sentence_transformers"):
        raise UserError("embeddings need the embeddings extra. Install it: pip install sentence-transformers.")
    from sentence_transformers.sentence_transformer import modules

    return modules


class SentenceHead(nn.Module):
    """The modules that turn an encoder's token states into one vector. A model holds it as `model.sentence_head`."""

    def __init__(self, steps: list[nn.Module], settings: dict[str, Any]) -> None:
        super().__init__()
        self.steps = nn.Sequential(*steps)
        self.settings = settings  # the prompts and the similarity, as sentence-transformers saves them

    @classmethod
    def plain(cls, config: Any) -> "SentenceHead":
        """For an encoder that comes without modules."""
        width = config.get_text_config().hidden_size
        return cls([_modules().Pooling(width, getattr(config, "pooling_mode", "mean")), _modules().Normalize()], {})

    @classmethod
    def read(cls, folder: Path, paths: list[str], config: Any, name: str) -> "SentenceHead":
        """`paths` are the subfolders of the modules that follow the encoder."""
        if not (folder / "modules.json").exists():
            return cls.plain(config)
        encoder, *listed = json.loads((folder / "modules.json").read_bytes())
        kinds = [module["type"].rpartition(".")[2] for module in listed]
        settings = read_json(folder / _ENCODER_SETTINGS)
        unsupported = [f"{kind} module" for kind in kinds if kind not in _KINDS]
        unsupported += [f"setting {key}" for key in _OTHER_TOKENS if settings.get(key)]
        if "message" in settings.get("modality_config", {}):
            unsupported.append("chat template")
        if encoder["path"] or not encoder["type"].endswith(".Transformer"):
            unsupported.append(f"first module {encoder['type']}")
        if unsupported:
            raise UserError(f"{name} embeds texts with the {unsupported[0]}, which is not supported.")
        steps = [getattr(_modules(), kind).load(str(folder / path)) for kind, path in zip(kinds, paths, strict=True)]
        return cls(steps, read_json(folder / _SETTINGS)).float()

    @property
    def similarity(self) -> str:
        return self.settings.get("similarity_fn_name") or "cosine"

    @property
    def is_normalized(self) -> bool:
        return isinstance(self.steps[-1], _modules().Normalize)

    @property
    def prompts(self) -> dict[str, str]:
        """The model's own prompts for a query and for a document."""
        named = self.settings.get("prompts") or {}
        usual = named.get(self.settings.get("default_prompt_name")) or ""
        return {role: next(filter(None, map(named.get, names)), usual) for role, names in _PROMPT_NAMES.items()}

    def pool_by(self, mode: str | None) -> None:
        for step in self.steps:
            if mode and isinstance(step, _modules().Pooling):
                step.pooling_mode = mode

    def forward(self, states: Tensor, mask: Tensor, prompt_length: int) -> Tensor:
        features = {"token_embeddings": states, "attention_mask": mask, "prompt_length": prompt_length}
        return self.steps(features)["sentence_embedding"][:, : self.settings.get("truncate_dim")]

    def save(self, folder: Path, prompts: Mapping[str, str], max_length: int) -> None:
        """Make the folder of an encoder one that SentenceTransformer opens."""
        listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
        step: Any
        for number, step in enumerate(self.steps, 1):
            kind = type(step).__name__
            path = f"{number}_{kind}"
            (folder / path).mkdir(exist_ok=True)
            step.save(str(folder / path))
            listed.append(
                {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
            )
        (folder / "modules.json").write_text(json.dumps(listed, indent=2))
        named = dict(self.settings.get("prompts") or {})
        named |= {role: text for role, text in prompts.items() if text or role in named}
        write_json(folder / _SETTINGS, {**self.settings, "prompts": named, "similarity_fn_name": self.similarity})
        write_json(folder / _ENCODER_SETTINGS, {**read_json(folder / _ENCODER_SETTINGS), "max_seq_length": max_length})


def fit_tokenizer(tokenizer: Any, head: SentenceHead, folder: Path, config: Any) -> None:
    """Make the tokenizer cut and fold texts as sentence-transformers does. The data reads the prompts from it."""
    from tokenizers.normalizers import Lowercase, Sequence

    settings = read_json(folder / _ENCODER_SETTINGS)
    tokenizer.prompts = head.prompts
    if length := settings.get("max_seq_length") or getattr(config, "max_seq_length", None):
        tokenizer.usual_length = length
    elif (folder / "modules.json").exists() and tokenizer.model_max_length < 1 << 20:
        tokenizer.usual_length = tokenizer.model_max_length
    if settings.get("do_lower_case") and tokenizer.tokenize("Ab") != tokenizer.tokenize("ab"):
        core = tokenizer.backend_tokenizer
        core.normalizer = Sequence([Lowercase(), *filter(None, [core.normalizer])])
