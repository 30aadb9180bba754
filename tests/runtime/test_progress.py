import logging
import sys
from unittest import mock

import pytest
import torch

import autopar
from autopar.runtime import progress
from tests.models import Stack


@pytest.mark.parametrize(
    ("is_terminal", "patience", "is_shown"), [(True, 0, True), (True, 600, False), (False, 0, False)]
)
def test_long_work_shows_on_a_terminal(is_terminal, patience, is_shown, capsys):
    with (
        mock.patch.object(sys.stderr, "isatty", return_value=is_terminal),
        mock.patch.object(progress, "PATIENCE", patience),
        mock.patch.object(logging.root, "handlers", []),
    ):
        autopar.plan(Stack(), 2, example_args=torch.ones(4, 8), hardware="h100")
    assert ("solving for mesh" in capsys.readouterr().err) == is_shown
