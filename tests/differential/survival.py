"""Whether the provider survives a broken model that the CPU provider survives."""

import contextlib

from differential.isolation import our_turn
from support.harness import DEVICES, UNOPTIMIZED, cpu_session, open_session, placement

NOT_ON_MLX = "the model does not load, or no node of it is on MLX"


def survives(model, feed):
    """In the child: a fault on any device. An error is none, unless it comes from a panic."""
    with contextlib.suppress(Exception):
        cpu_session(model, UNOPTIMIZED).run(None, feed)
    our_turn()
    verdict = NOT_ON_MLX
    for device in DEVICES:
        try:
            session = open_session(model, UNOPTIMIZED, device=device)
            if placement(session)[0]:
                verdict = None
            session.run(None, feed)
        except Exception as error:
            if "internal error" in str(error):
                return f"{device}: {error}"
    return verdict
