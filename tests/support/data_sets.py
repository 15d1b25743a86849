"""Data sets in the hub's layout."""

from pathlib import Path

import datasets
import hub_models

CLASSES = sorted(hub_models.TOPICS, reverse=True)  # not the order that a table's classes would get
_CARD = """---
configs:
- config_name: topics
  data_files:
  - {split: train, path: topics/train-*}
  - {split: validation, path: topics/validation-*}
  - {split: test, path: topics/test-*}
- config_name: other
  data_files:
  - {split: train, path: other/*}
---
"""


def labelled(rows):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=CLASSES))
    columns = {
        "text": [text for text, _ in rows],
        "label": [CLASSES.index(label) if label else -1 for _, label in rows],
    }
    return datasets.Dataset.from_dict(columns, features)


def write(folder, size=70, val_size=37, seed=0):
    """Its subset `topics` has a training split in two files, and a test split with no labels."""
    train = hub_models.rows(size, seed)
    parts = {
        "topics/train-0": train[:30],
        "topics/train-1": train[30:],
        "topics/validation-0": hub_models.rows(val_size, seed + 1),
        "topics/test-0": [(text, None) for text, _ in hub_models.rows(5, seed + 2)],
        "other/all": hub_models.rows(9, seed + 3),
    }
    for name, rows in parts.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        labelled(rows).to_parquet(Path(folder, f"{name}.parquet"))
    Path(folder, "README.md").write_text(_CARD)
    return folder
