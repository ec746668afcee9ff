"""The command, with only what the `examples` extra installs."""

import numpy as np
import pytest

from examples.serving.__main__ import main
from tests.examples.letters import checkpoint

pytestmark = pytest.mark.serving

UP = "model.layers.0.mlp.up_proj"


@pytest.mark.transformers
def test_it_streams_text_and_tokens(tmp_path, capsys):
    # A stored head is used even if the config ties it, and the second end token ends the answer.
    config = {"tie_word_embeddings": True, "unknown": 1}
    folder = checkpoint(
        tmp_path, config, files={"generation_config.json": {"eos_token_id": [9, 0]}}
    )
    options = ["--model", folder, "--ignore", "unknown", "--max-new", "6", "--drafts", "0"]
    main(["ca", *options])
    assert capsys.readouterr().out.startswith("> ca\nbcda\n")
    main(["2 0", "--ids", *options])
    assert capsys.readouterr().out.startswith("> 2 0\n1 2 3 0 1 2 \n")


@pytest.mark.slow
def test_the_random_model_hits_its_prefix_cache(capsys):
    main(["--random", "--max-new", "4"])
    summary = capsys.readouterr().out.splitlines()[-1]
    assert summary.startswith("24 tokens")
    assert "cached 0" not in summary
    assert "cached" in summary


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": {f"{UP}.bias": np.ones(4, "f")}}, f"does not use {UP}.bias"),
        ({"tensors": {"lm_head.bias": np.ones(4, "f")}}, "does not use lm_head.bias"),
        ({"config": {"num_hidden_layers": 1}}, "does not use .*layers.1.self_attn"),
        ({"config": {"intermediate_size": None}}, "intermediate_size must be a positive"),
        ({"config": {"rms_norm_eps": -1.0}}, "rms_norm_eps is -1.0"),
    ],
)
def test_a_fault_in_a_checkpoint_is_named(tmp_path, changes, message):
    with pytest.raises(SystemExit, match=message):
        main(["0", "--ids", "--model", checkpoint(tmp_path, **changes)])


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"has no config\.json"):
        main(["--model", str(tmp_path)])
