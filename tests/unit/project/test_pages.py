"""Every key is explained, the page of all keys is up to date, and the docs' links lead somewhere."""

import argparse
import dataclasses
import io
import re
import sys
from contextlib import redirect_stdout

import pytest
from harness import ROOT, in_own_process
from omegaconf import OmegaConf

from trainer.cli import reference
from trainer.cli.help import explained, let_hydra_answer
from trainer.config.schema import GROUPS, Config, flatten

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def unexplained(config_text):
    keys = [line for line in config_text.splitlines() if re.match(r"  \w+:|\w+: ", line)]
    assert keys
    return [line for line in keys if " # " not in line]


def test_the_reference_is_up_to_date():
    is_current = (ROOT / "docs/reference.md").read_text() == reference.page()
    assert is_current, f"docs/reference.md is out of date. Rewrite it with: {reference.COMMAND}"


def test_the_reference_names_every_key_of_the_schema():
    keys = flatten({key: value for key, value in dataclasses.asdict(Config()).items() if value != {}})
    page = reference.page()
    assert [key for key in keys if f"`{key}`" not in page] == []


@pytest.mark.parametrize("group", GROUPS)
def test_help_explains_every_key_of_every_option(group):
    options = reference.options_of(group)
    assert options
    for name, option in options.items():
        missing = unexplained(explained(OmegaConf.to_yaml({group: option.defaults})))
        assert not missing, f"Give each of these keys a comment in configs/{group}/{name}.yaml: {missing}"


@in_own_process  # Hydra sets logging up anew, and absl's handler then closes the file that pytest captures into
def test_help_explains_the_chosen_options_and_leaves_argparse_as_it_was():
    add_argument = argparse.ArgumentParser.add_argument
    sys.argv = ["trainer", "--help", "~experiment@_global_", "data=shards", "model=gru"]
    with pytest.raises(SystemExit), redirect_stdout(io.StringIO()) as printed:
        let_hydra_answer()
    keys = printed.getvalue().partition("== Keys")[2]
    assert unexplained(keys) == []
    assert "# the training shards" in keys and "# the number of recurrent layers" in keys
    assert argparse.ArgumentParser.add_argument is add_argument


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_section_that_exist(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, section = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (section and section not in anchors(target)):
            broken.append(link)
    assert broken == []
