"""Tests that need something which a user's machine may lack. In CI, which installs it all, they fail instead."""

import os

import pytest


def need(present, reason):
    if not present:
        (pytest.fail if os.environ.get("MONOTENSOR_TESTS_STRICT") else pytest.skip)(reason)
