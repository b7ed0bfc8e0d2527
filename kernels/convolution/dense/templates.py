"""The strategies of each direction."""

import autotune

FORWARD: tuple[autotune.Template, ...] = ()
INPUT_GRADIENT: tuple[autotune.Template, ...] = ()
WEIGHT_GRADIENT: tuple[autotune.Template, ...] = ()
