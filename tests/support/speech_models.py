"""A tiny Whisper that hears one second, and clips of tones for it."""

from pathlib import Path

import architectures
import numpy as np
import soundfile
import torch

RATE = 16_000
_TAGS = ["<|startoftranscript|>", "<|en|>", "<|zh|>", "<|de|>", "<|translate|>", "<|transcribe|>", "<|notimestamps|>"]


def saved(folder="base"):
    import transformers
    from tokenizers import pre_tokenizers

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    own = transformers.WhisperTokenizer({piece: number for number, piece in enumerate(pieces)}, [])
    own.add_special_tokens({"extra_special_tokens": _TAGS, "pad_token": "<|endoftext|>"})
    start, english, _, german, translate, transcribe, no_timestamps = own.convert_tokens_to_ids(_TAGS)
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), own.eos_token_id)
    ids["decoder_start_token_id"] = start
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in _SIZES.items()}
    lengths = {"max_source_positions": 50, "max_target_positions": 64}
    config = transformers.WhisperConfig(
        vocab_size=len(own), num_mel_bins=8, d_model=16, init_std=0.2, **sizes, **lengths, **ids
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={"<|en|>": english, "<|de|>": german},
        task_to_id={"translate": translate, "transcribe": transcribe},
        no_timestamps_token_id=no_timestamps,
        **ids,
    )
    model.save_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    transformers.WhisperProcessor(extractor, own).save_pretrained(folder)
    return opened(folder)


_SIZES = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}


def opened(folder="base"):
    import transformers

    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    model.model.encoder.embed_positions.requires_grad_(False)
    return model, transformers.AutoProcessor.from_pretrained(folder)


def tone(pitch, seconds, rate=RATE):
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate)).astype(np.float32)


def clips(count, seed=0):
    random = np.random.RandomState(seed)
    Path("clips").mkdir(exist_ok=True)
    rows = []
    for number in range(count):
        path = f"clips/{seed}-{number}.wav"
        soundfile.write(path, tone(random.uniform(200, 3000), random.uniform(0.2, 1)), RATE)
        rows.append({"audio": path, "text": " ".join(random.choice(architectures.WORDS, random.randint(1, 4)))})
    return rows


def by_hand(processor, rows, language="de"):
    """The labels lack the start token, which the model adds."""
    own = processor.tokenizer
    opening = own.convert_tokens_to_ids([f"<|{language}|>", "<|transcribe|>", "<|notimestamps|>"])
    texts = (own(" " + row["text"], add_special_tokens=False)["input_ids"] for row in rows)
    labels = [torch.tensor([*opening, *text, own.eos_token_id]) for text in texts]
    waves = [soundfile.read(row["audio"], dtype="float32")[0] for row in rows]
    features = processor.feature_extractor(waves, sampling_rate=RATE, return_tensors="pt")["input_features"]
    return {"input_features": features, "labels": torch.nn.utils.rnn.pad_sequence(labels, True, -100)}
