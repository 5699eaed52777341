"""Two artifacts that share one output folder."""

from types import SimpleNamespace

import pytest

from tests.artifacts import programs


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    folder, classifier, memory = tmp_path_factory.mktemp("out put"), programs.classifier(), programs.memory()
    return SimpleNamespace(
        folder=folder,
        fast=classifier,
        classifier=classifier.save(folder, "classifier"),
        memory=memory.save(folder, "memory"),
    )
