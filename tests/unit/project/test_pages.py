"""The docs name every key, and their links lead somewhere."""

import dataclasses
import re

from harness import ROOT

from trainer.config.schema import Config, flatten


def test_the_docs_name_every_key_and_link_only_to_what_exists():
    keys = flatten({key: value for key, value in dataclasses.asdict(Config()).items() if value != {}})
    reference = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in keys if f"`{key}`" not in reference] == []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()))
