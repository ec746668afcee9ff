"""What the roles of the Hopper pipeline share: a stage, the refs, and a family's interface."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.batch.table import Batch
from pallas_kernels.common.tracing import Ref
from pallas_kernels.mosaic_lib.fragments import ROWS
from pallas_kernels.mosaic_lib.ring import Ring
from pallas_kernels.recurrence.split.join import Split

PREFETCH_TOKENS = 2 * ROWS  # How far ahead the producer prefetches each token's scalars into L2.

# A stage's source is a slot of the pool, or one of these.
FROM_ZEROS = -1
FROM_REGISTERS = -2  # The state goes on from the previous stage.
FROM_PIECES = -3  # Less a piece's number: the state is that piece's in `Split.entering`.
CONVERTERS = 3  # The producer's warpgroup has so many warps to spare.
NO_TARGET = -1  # As a stage's target: the state is not stored.
STOP = -1  # As a stage's tokens: there is no more work.


class Stage(NamedTuple):
    """What the producer tells the other roles about a stage, as int32 scalars."""

    tokens: Array  # How many it has, or `STOP`.
    row: Array  # The packed row of its first token.
    unit: Array  # The unit's number within its request.
    source: Array  # Where the state comes from.
    target: Array  # The slot to store the state to afterwards; in a summary, the piece.
    block: Array  # The stage's number in the batch, under which a sweep saves its first state.


class Fetch(NamedTuple):
    """An operand in smem, `target`, that is filled from `array[stage.row + row :, column:]`."""

    array: Ref
    row: int
    column: Array
    target: Ref


class Recurrence(Protocol):
    """A family's part in each role.

    In its methods, `inputs` are the family's arrays as refs in gmem, and `own` is the stage's slot
    of the family's `buffers`.
    """

    @property
    def name(self) -> str:
        """The kernel's name."""

    @property
    def backwards(self) -> bool:
        """Whether it takes a request's stages from the last to the first."""

    @property
    def consumers(self) -> int:
        """The number of consumers, 1 or 2."""

    @property
    def strips(self) -> int:
        """The strips of values in a unit. A scan has one for each consumer."""

    @property
    def slots(self) -> int:
        """The number of stages that the ring holds."""

    @property
    def registers(self) -> tuple[int, int]:
        """The registers of a preparer's thread and of a consumer's. The producer gets the rest."""

    @property
    def gain(self) -> float:
        """The factor on the state while it is in registers."""

    @property
    def copies(self) -> int:
        """The number of strips in all of `fetches`, each of which is one TMA copy."""

    @property
    def convert(self) -> Callable[[Any, Stage, Array], None] | None:
        """If it is given, each converter warp calls it with `own`, a stage and its own number."""

    def buffers(self) -> Any:
        """Declares the family's smem: a named tuple of Nones and of buffers, indexed by slot."""

    def fetches(self, inputs: Any, own: Any, unit: Array) -> list[Fetch]:
        """Lists what a stage fetches, beside the values."""

    def activate(self, inputs: Any, stage: Stage) -> Callable[[Any], None]:
        """Computes each token's scalars in the producer's warp, before the stage has a slot.

        It returns a function that stores them into `own`.
        """

    def prepare(self, own: Any, stage: Stage) -> None:
        """Does the work that needs no state, in a preparer, and leaves the results in `own`."""

    def advance(self, own: Any, values: Ref, half: Array, tokens: Array, state: Any) -> Any:
        """Returns the state after the stage's `tokens`, in consumer number `half`.

        In a scan, that consumer's strip of `values` must take the outputs.
        """


class Summary(Recurrence, Protocol):
    """A recurrence that finds the effects of pieces, and has no outputs. Its state is a pytree."""

    def start(self, half: Array) -> Any:
        """Returns a consumer's state before a piece."""

    def finish(self, results: Any, stage: Stage, half: Array, state: Any) -> None:
        """Stores a consumer's state after piece `stage.target`."""


class StageBuffers(NamedTuple):
    values: Ref  # An operand of `Recurrence.strips`.
    own: Any  # The family's `buffers`.


class Smem(NamedTuple):
    ring: Ring  # Its buffers are `StageBuffers`.
    converted: Ref  # For each slot, the mbarrier on which any converters arrive.
    prepared: Ref  # For each slot, the mbarrier on which the preparers arrive.
    stages: Ref  # For each slot, the fields of its `Stage`.

    def buffers(self, slot: Array) -> StageBuffers:
        values, own = self.ring.buffers
        return StageBuffers(
            values=values.at[slot], own=own._make(None if x is None else x.at[slot] for x in own)
        )

    def stage(self, slot: Array) -> Stage:
        return Stage._make(self.stages[slot, i] for i in range(len(Stage._fields)))

    def await_stage(self, barriers: Ref, number: Array) -> tuple[Array, Array]:
        """Waits on a slot's mbarrier among these. Returns the slot, and its stage's tokens."""
        slot = self.ring.slot(number)
        plgpu.barrier_wait(barriers.at[slot])
        return slot, self.stage(slot).tokens


class Gmem(NamedTuple):
    """A kernel's refs in gmem. States are viewed as `[slots, heads · rows / 64, 64, columns]`."""

    inputs: Any
    values: Ref  # [tokens, heads · rows]
    batch: Batch
    split: Split
    initial: Ref = None  # The states of a scan that stores none.
    pool: Ref = None  # Those of any other scan.
    y: Ref = None  # It has the shape of `values`.
    saved: Ref = None  # A sweep's states, as [blocks · heads · rows, columns].
    counter: Ref = None  # Its first element counts the units that have been claimed.
    results: Any = None  # A summary's.

    @property
    def sources(self) -> Ref:
        return self.pool if self.initial is None else self.initial
