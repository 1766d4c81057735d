"""The instruction forms. Importing a module registers its forms with the decoder."""

from tests.ptxsim.ops import (  # noqa: F401
    access,
    copies,
    floating,
    integer,
    local,
    mbarrier,
    mma,
    moves,
    sync,
    tcgen05,
    wgmma,
)
