"""Checks that the docs' tables match the stored results."""

import pytest

from tests.support import REPOSITORY_ROOT
from tools import publish


@pytest.mark.parametrize("page", publish.PAGES)
def test_docs_tables_are_current(page):
    assert publish.render_page(page) == (REPOSITORY_ROOT / page).read_text("utf-8"), "run `make report`"


def test_study_runs_have_same_budget_and_all_100_clips():
    for record in publish.read_section("study").records:
        assert record.frames == 160_000
        assert record.episode_counts == {"train": 30, "color_easy": 30, "color_hard": 30, "video_hard": 100}
