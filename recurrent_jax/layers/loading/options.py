"""Reads `config.json`, and keeps track of its entries so that none is silently ignored."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from recurrent_jax.ops.checks import flag, one_of, positive
from recurrent_jax.plans.metadata import integer

_REQUIRED: Any = object()
_HINT = "If that does not change what the layers compute, name it in `ignore`"

# Entries about anything but a token mixer's arithmetic.
_ELSEWHERE = re.compile(
    "|".join(
        (
            r"_.*|architectures|auto_map|transformers.*|is_llama_config|(torch_)?dtype",
            r".*_token_ids?|.*vocab_size|tie_word_embeddings|logits_.*|(vision|audio)_config",
            r"use_cache|chunk_size|mamba_ssm_dtype|max_position_embeddings|model_max_length",
            r"initializer_range|.*dropout|pretraining_tp|rescale_prenorm_residual|time_step_.*",
            r"hidden_act|.*intermediate_size|.*mlp_.*|rms_norm_eps|residual_in_fp32",
            r".*(moe|expert|router).*|route_scale|routed_scaling_factor|scoring_func|ep_size",
            r"n_group|topk_(group|method)|norm_topk_prob|use_grouped_topk|first_k_dense_replace",
            r".*mtp_.*|num_nextn_predict_layers|chain_hidden_post_norm",
        )
    )
)


class Options:
    """One JSON object. A null entry counts as absent, except to `nullable`."""

    def __init__(self, entries: Any, where: str = "config.json's ") -> None:
        if not isinstance(entries, Mapping):
            raise TypeError(f"{where.rstrip('. ')} must be a JSON object, got {entries!r}")
        self._entries, self._where = entries, where
        self._read: set[str] = set()
        self._children: dict[str, Options] = {}

    def __contains__(self, key: str) -> bool:
        return self._entries.get(key) is not None

    def name(self, key: str) -> str:
        return f"{self._where}{key}"

    def get(
        self, key: str, default: Any = _REQUIRED, check: Callable[[str, Any], Any] | None = None
    ) -> Any:
        self.skip(key)
        if key in self:
            return check(self.name(key), self._entries[key]) if check else self._entries[key]
        if default is _REQUIRED:
            raise ValueError(f"{self.name(key)} is missing")
        return default

    def size(self, key: str, default: Any = _REQUIRED) -> Any:
        return self.get(key, default, lambda name, value: integer(name, value, 1))

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        return self.get(key, default, positive)

    def flag(self, key: str, default: bool) -> Any:
        return self.get(key, default, flag)

    def nullable(self, key: str, default: int) -> Any:
        """A size for which null means none."""
        return self.size(key, None if key in self._entries else default)

    def items(self, key: str, default: Any = _REQUIRED) -> Any:
        if not isinstance(value := self.get(key, default), list) and key in self:
            raise TypeError(f"{self.name(key)} must be a list, got {value!r}")
        return value

    def layer_type(self, index: int, kinds: Collection[str], default: Any = _REQUIRED) -> str:
        """One layer's entry of `layer_types`."""
        if "layer_types" not in self:
            return str(self.get("layer_types", default))
        given, count = self.items("layer_types"), self.size("num_hidden_layers")
        if len(given) != count:
            raise ValueError(f"{self.name('layer_types')} has {len(given)} entries, not {count}")
        return str(one_of(self.name(f"layer_types[{index}]"), given[index], kinds))

    def child(self, key: str) -> "Options":
        """A nested object, which is empty if it is absent."""
        if key not in self._children:
            self._children[key] = Options(self.get(key, {}), f"{self.name(key)}.")
        return self._children[key]

    def fixed(self, **implemented: Any) -> None:
        """Options that must be absent, or have these values."""
        for key, only in implemented.items():
            if (value := self.get(key, only)) != only:
                raise NotImplementedError(
                    f"{self.name(key)} is {value!r}, and only {only!r} is implemented. {_HINT}"
                )

    def skip(self, *keys: str) -> None:
        self._read.update(keys)

    def check_all_read(self) -> None:
        if unread := self._unread():
            raise NotImplementedError(f"not implemented: {', '.join(unread)}. {_HINT}")

    def _unread(self) -> list[str]:
        own = [key for key in self._entries if key in self and key not in self._read]
        nested = [name for child in self._children.values() for name in child._unread()]
        return [self.name(key) for key in own if not _ELSEWHERE.fullmatch(key)] + nested
