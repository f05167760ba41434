"""Why a loss that should run whole does not, and the cure."""

STREAM = (
    "A step of several batches is never there whole. Put its samples in one loader batch, "
    "which is split as needed, and leave `batches_per_step` or `gradient_accumulation_steps` "
    "at 1"
)
EVALUATION = (
    'Several batches are never there at once. Pass `reduction="whole"` to get the mean of '
    "their own losses"
)
MEMORY = (
    "The inputs and outputs of its module calls do not fit on the device whole. Use a smaller "
    "batch or more memory, or reduce the outputs inside the module"
)
LAYER = (
    "The layer {layer} couples the samples, and does not fit with all of them at once. Use a "
    "smaller batch or more memory"
)
SHAPES = (
    "The ranks' batches cannot be joined, so each rank takes the loss of its own. Give them "
    "the same fields, padded to the same sizes, and none that requires a gradient"
)
RANKS = (
    "The ranks get different losses from the joined batch, so each takes the loss of its own. "
    "Let it use torch's global random generator, and no state that differs between ranks"
)
