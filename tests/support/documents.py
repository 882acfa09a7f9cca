"""Extraction of the documentation's code blocks, which tests run verbatim."""

import re

from tests.support.datasets import ROOT


def read_code_block(page, heading, language):
    section = (ROOT / page).read_text().split(f"# {heading}\n", 1)[1]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]
