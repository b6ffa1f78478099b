import json
import os

import pytest

from elasticllm.cli.runs import newest_checkpoint
from elasticllm.core.errors import InvalidArgumentError


def save(folder, at, **config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    if at is not None:
        (weights := folder / "pytorch_model.bin").touch()
        os.utime(weights, (at, at))
    return folder


def test_the_run_with_the_newest_weights_is_taken(tmp_path):
    save(tmp_path / "run-9", 10, mac_module_config={})
    save(tmp_path / "run-10/checkpoint-500", 5)
    newest = save(tmp_path / "run-10/checkpoint-1000", 20)
    save(tmp_path / "run-11", None)  # it ended before it saved
    assert newest_checkpoint(tmp_path, use_mac=True) == newest


def test_no_mac_picks_the_plain_checkpoint_of_that_run(tmp_path):
    save(tmp_path / "old", 25)
    plain = save(tmp_path / "new/plain", 20)
    memory = save(tmp_path / "new/final/memory", 30, mac_module_config={})
    assert newest_checkpoint(tmp_path, use_mac=True) == memory
    assert newest_checkpoint(tmp_path, use_mac=False) == plain
    (plain / "pytorch_model.bin").unlink()
    assert newest_checkpoint(tmp_path, use_mac=False) == memory


def test_a_model_or_a_hub_name_is_left_alone(tmp_path):
    model = save(tmp_path / "model", 10)
    save(model / "checkpoint-1", 20)
    assert newest_checkpoint(model, use_mac=True) is None
    assert newest_checkpoint(tmp_path / "org/name", use_mac=True) is None


def test_a_broken_configuration_is_named(tmp_path):
    (save(tmp_path / "run", 10) / "config.json").write_text("{")
    with pytest.raises(InvalidArgumentError, match=r"run/config\.json"):
        newest_checkpoint(tmp_path, use_mac=True)
