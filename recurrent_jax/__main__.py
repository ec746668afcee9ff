"""`python -m recurrent_jax`: serves a ragged batch, and checks it against the reference."""

import sys

from recurrent_jax.demo.run import main

sys.exit(main())
