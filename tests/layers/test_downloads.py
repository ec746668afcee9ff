"""Only the Hub's own "not found" means that a file is absent."""

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants, errors

import recurrent_jax as rj
from tests.layers.checkpoints import INDEX, Q, llama, save
from tests.layers.hub import MODEL, serving

UNAVAILABLE = 503, ""


@pytest.fixture
def hub(tmp_path):
    save(tmp_path / "model", *llama(), sharded=True)
    with serving(tmp_path) as hub:
        yield hub


def load():
    pretrained = rj.layers.Pretrained(MODEL)
    np.testing.assert_array_equal(pretrained.tensor(Q), llama()[1][Q])
    assert pretrained.find("chat_template.jinja") is None
    return pretrained


def test_files_come_through_the_cache_and_absent_ones_are_named(hub):
    pretrained = load()
    assert pretrained.find(INDEX).read_bytes() == (hub.folder / INDEX).read_bytes()
    with pytest.raises(FileNotFoundError, match=rf"{MODEL} has no tokenizer\.json"):
        pretrained.file("tokenizer.json")
    # As a folder, the cache's snapshot holds links to files outside it.
    snapshot = rj.layers.Pretrained(pretrained.file(INDEX).parent)
    np.testing.assert_array_equal(snapshot.tensor(Q), llama()[1][Q])


@pytest.mark.parametrize("status", [403, 429, 503])
@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", INDEX, "part-0.safetensors", "chat_template.jinja"]
)
def test_a_failed_download_is_the_clients_error(hub, name, status):
    hub.failing[name] = status, ""
    with pytest.raises((errors.LocalEntryNotFoundError, errors.HfHubHTTPError)):
        load()
    hub.failing.clear()
    load()


def test_offline_a_file_that_was_never_asked_for_is_not_absent(hub, monkeypatch):
    load()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(errors.LocalEntryNotFoundError, match=r"generation_config\.json"):
        load().find("generation_config.json")


@pytest.mark.parametrize("whole", [False, True], ids=["loaded before", "downloaded whole"])
def test_a_cached_model_needs_no_hub(hub, monkeypatch, whole):
    if whole:
        huggingface_hub.snapshot_download(MODEL)
    else:
        load()
    hub.failing = dict.fromkeys(("config.json", "model.safetensors"), UNAVAILABLE)
    hub.asked.clear()
    load()
    assert hub.asked == ["config.json"]  # Once, to learn whether the branch has moved.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    load()


def test_a_mirrors_plain_404_means_absent_unless_it_lists_the_file(hub, monkeypatch):
    hub.failing = dict.fromkeys(("model.safetensors", "part-1.safetensors"), (404, ""))
    with pytest.raises(errors.LocalEntryNotFoundError, match="part-1"):
        load().find("part-1.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load().find("generation_config.json") is None


def test_a_missing_model_is_not_found_and_a_gated_one_is_gated(hub):
    for name in ("tests/absent", "no/such/folder"):
        with pytest.raises(FileNotFoundError, match=f"{name} is not a folder"):
            rj.layers.Pretrained(name)
    hub.failing["config.json"] = 403, "GatedRepo"
    with pytest.raises(errors.GatedRepoError):
        load()
