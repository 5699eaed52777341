"""A checkpoint in shards or in a folder loads as one file does, and its index stays inside its folder."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import monotensor as mt
from examples import minilm
from monotensor import nn
from tests.pytorch import torch_module

INDEX = "model.safetensors.index.json"
SHARDS = {"weight": "model-00001-of-00002.safetensors", "bias": "model-00002-of-00002.safetensors"}


def write_index(folder, shards, encoding="utf-8"):
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 6}, "weight_map": shards}), encoding)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    save_file({"weight": np.array([[1, 2]], ml_dtypes.bfloat16)}, folder / SHARDS["weight"])
    save_file({"bias": np.float16([4])}, folder / SHARDS["bias"])
    write_index(folder, SHARDS)
    return folder


def loaded(path):
    mt.load(path, layer := nn.Linear(2, 1))
    return layer(mt.ones((1, 2))).item()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_by_folder_and_by_index(folder, encoding):
    write_index(folder, SHARDS, encoding)
    assert loaded(folder) == loaded(str(folder / INDEX)) == 7
    assert mt.load(folder) == {"total_size": 6}


def test_the_links_of_the_hubs_cache(folder):
    for number, path in enumerate(list(folder.iterdir())):
        path.symlink_to(path.rename(folder.parent / f"blob{number}"))
    assert loaded(folder) == loaded(folder / INDEX) == 7


def test_a_folder_must_leave_no_doubt(tmp_path):
    with pytest.raises(mt.FormatError, match="no safetensors file"):
        loaded(tmp_path)
    save_file({"weight": np.ones((1, 2)), "bias": np.ones(1)}, tmp_path / "a.safetensors")
    assert loaded(tmp_path) == 3
    mt.save(tmp_path / "b.safetensors", nn.Linear(2, 1))
    with pytest.raises(mt.FormatError, match=r"several checkpoints \(a.safetensors, b.safetensors"):
        loaded(tmp_path)
    (tmp_path / "a.safetensors").rename(tmp_path / "model.safetensors")
    assert loaded(tmp_path) == 3


@pytest.mark.parametrize("name", ["../outside", "{}/outside", "a/../../outside", "..\\outside", "C:outside"])
def test_an_index_may_not_point_outside(folder, name):
    (folder / SHARDS["bias"]).rename(folder.parent / "outside")
    write_index(folder, SHARDS | {"bias": name.format(folder.parent)})
    with pytest.raises(mt.FormatError, match="outside its folder"):
        loaded(folder)


@pytest.mark.parametrize("name", ["gone.safetensors", "", ".", "a\0b", "x" * 5000], ids=range(5))
def test_a_missing_shard(folder, name):
    write_index(folder, SHARDS | {"bias": name})
    with pytest.raises(mt.FormatError, match="which is missing"):
        loaded(folder)


def test_shards_that_are_wrong(folder):
    write_index(folder, SHARDS | {"bias": SHARDS["weight"]})
    with pytest.raises(mt.FormatError, match="bias from model-00001"):
        loaded(folder)
    write_index(folder, SHARDS)
    (folder / SHARDS["bias"]).write_bytes(b"version https://git-lfs")
    with pytest.raises(mt.FormatError, match=r"00002\.safetensors is truncated"):
        loaded(folder)


@pytest.mark.parametrize("text", ["", "{", "[]", "{}", '{"weight_map": []}', '{"weight_map": {"a": 1}}', "[" * 99])
def test_a_damaged_index(folder, text):
    (folder / INDEX).write_text(text)
    with pytest.raises(mt.FormatError, match="not an index of shards"):
        loaded(folder)


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_what_transformers_writes(tmp_path, dtype):
    torch, transformers = torch_module(), pytest.importorskip("transformers")
    theirs = transformers.AutoModel.from_pretrained(minilm.PUBLISHED).to(getattr(torch, dtype))
    theirs.save_pretrained(tmp_path, max_shard_size="8MB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    ours, same = minilm.load(minilm.PUBLISHED), minilm.load(minilm.PUBLISHED)
    mt.load(tmp_path, ours, rename=minilm.rename)
    for name, state in same.states().items():
        rounded = torch.tensor(state.value.numpy()).to(getattr(torch, dtype)).float().numpy()
        np.testing.assert_array_equal(ours.states()[name].value.numpy(), rounded, strict=True)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "dtype"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16"), ("EleutherAI/pythia-70m", "float16")]
)
def test_published_half_precision_weights(name, dtype):
    torch, folder = torch_module(), minilm.fetch(name, "model.safetensors").parent
    theirs = pytest.importorskip("safetensors.torch").load_file(folder / "model.safetensors")
    theirs = {key: value for key, value in theirs.items() if ".1." in key and value.dtype == getattr(torch, dtype)}
    model = nn.Module()
    vars(model).update({key: mt.Param(mt.zeros(tuple(value.shape))) for key, value in theirs.items()})
    mt.load(folder, model, strict=False)
    assert len(theirs) > 8
    for key, value in theirs.items():
        np.testing.assert_array_equal(model.states()[key].value.numpy(), value.float().numpy(), strict=True)
