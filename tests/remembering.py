"""The shared cohort's slides never change, and yet a hundred trainings would each survey all of them again."""

from contextlib import contextmanager
from functools import cached_property

import pytest

from monai_apps.tiling.survey import Survey


@contextmanager
def surveyed_once(folder):
    """Within the block, each slide in `folder` has its tissue, focus and outlines worked out once, by the real code.

    Any other slide or outline, such as a test's own copy, is surveyed every time.
    """

    def remembered(method, uses_outlines=False):
        results = {}

        def recall(survey, *arguments):
            files = [survey.slide.path, survey.annotation] if uses_outlines else [survey.slide.path]
            if not all(file and file.is_relative_to(folder) for file in files):
                return method(survey, *arguments)
            key = repr([survey if uses_outlines else survey.slide, arguments])
            if key not in results:
                results[key] = method(survey, *arguments)
            return results[key]

        return recall

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Survey, "focus_problem", remembered(Survey.focus_problem))
        for name in ("overview", "patches", "outlined_region"):
            attribute = cached_property(remembered(getattr(Survey, name).func, name == "outlined_region"))
            attribute.__set_name__(Survey, name)
            patch.setattr(Survey, name, attribute)
        yield
