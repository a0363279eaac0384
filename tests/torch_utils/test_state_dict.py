import pytest
import torch
from safetensors.torch import save_file

from agespan.torch_utils.state_dict import read_checkpoint

TENSORS = {"weight": torch.arange(64.0)}


@pytest.mark.parametrize("save_tensors", [save_file, torch.save])
def test_format_is_detected_without_a_suffix(tmp_path, save_tensors):
    save_tensors(TENSORS, tmp_path / "weights")
    checkpoint = read_checkpoint(tmp_path / "weights")
    torch.testing.assert_close(checkpoint.tensors, TENSORS)
    assert checkpoint.metadata == {}


def test_safetensors_metadata_is_returned(tmp_path):
    save_file(TENSORS, tmp_path / "weights", metadata={"key": "value"})
    assert read_checkpoint(tmp_path / "weights").metadata == {"key": "value"}


@pytest.mark.parametrize("save_tensors", [save_file, torch.save])
def test_truncated_file_is_rejected(tmp_path, save_tensors):
    path = tmp_path / "weights"
    save_tensors(TENSORS, path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="corrupt"):
        read_checkpoint(path)
