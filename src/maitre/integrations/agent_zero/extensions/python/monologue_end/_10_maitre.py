"""Gives up the agent's lease at the end of its turn.

Agent Zero closes the stream of its last reply early too, which the gateway takes for the middle of a turn.
"""

from helpers.extension import Extension

from maitre.integrations.agent_zero.model import end_turn


class MaitreTurnEnd(Extension):  # type: ignore[misc]
    async def execute(self, **_: object) -> None:
        await end_turn(self.agent)
