"""The user's code gives the same from a process of its own."""

import multiprocessing
import os
import time

import numpy as np
import pytest

import tdstream
from tdstream.cli.isolation import user_code_apart
from tdstream.errors import DeadlineError, UserCodeError
from tdstream.features.code import UserFunction


def process_id(seconds):
    time.sleep(seconds)
    return os.getpid()


def test_a_process_outlives_an_error_and_is_replaced_after_a_call_that_is_too_long():
    tdstream.allow(name := f"{__name__}:process_id")
    function, others = UserFunction(name), multiprocessing.active_children()
    with user_code_apart(most_seconds=1):
        first = function(0)
        with pytest.raises(UserCodeError, match="process_id raised TypeError"):
            function(np.zeros(2))
        assert function(0) == first != os.getpid()
        with pytest.raises(DeadlineError, match="process_id has not returned in 1 s"):
            function(100)
        assert function(0) != first
    assert (function(0), multiprocessing.active_children()) == (os.getpid(), others)
