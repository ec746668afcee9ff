import chex
import numpy as np
import pytest
from absl.testing import parameterized

import recurrent_jax as rj
from tests.oracles import f64, sigmoid
from tests.support import BACKENDS, BF16, F16, F32, assert_close, normal


def rms(u, size, eps):
    groups = u.reshape(*u.shape[:-1], -1, size)
    return (groups / np.sqrt((groups**2).mean(-1, keepdims=True) + eps)).reshape(u.shape)


FORMS = {
    "mamba2": ({"group_size": 24}, lambda x, z: rms(x * z * sigmoid(z), 24, 1e-5)),
    "gated_deltanet": (
        {"norm_before_gate": True, "eps": 0.1},
        lambda x, z: rms(x, 96, 0.1) * z * sigmoid(z),
    ),
    "kda": (
        {"norm_before_gate": True, "activation": "sigmoid"},
        lambda x, z: rms(x, 96, 1e-5) * sigmoid(z),
    ),
}


class FormsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.product(backend=BACKENDS, form=list(FORMS))
    def test_matches_formula(self, backend, form):
        rng = np.random.default_rng(0)
        x, gate, weight = normal(rng, 19, 3, 96), normal(rng, 19, 3, 96), normal(rng, 96)
        x[-1] = gate[-1] = np.nan  # A padding row spoils no other.
        options, formula = FORMS[form]
        call = self.variant(lambda *arrays: rj.gated_rms_norm(*arrays, backend=backend, **options))
        assert_close(call(x, gate, weight), formula(*f64(x, gate)) * weight)


@pytest.mark.parametrize(("channels", "dtype"), [(1, F32), (5120, BF16), (32768, F16)])
def test_sizes_and_dtypes(backend, channels, dtype):
    rng = np.random.default_rng(1)
    x, gate = 300 * normal(rng, 3, channels), normal(rng, 3, channels, dtype=dtype)
    x = x.astype(dtype)  # Its squares overflow float16.
    y = rj.gated_rms_norm(x, gate, np.ones(channels, F32), backend=backend)
    chex.assert_type(y, dtype)
    x, z = f64(x, gate)
    assert_close(y, rms(x * z * sigmoid(z), channels, 1e-5), dtype)
