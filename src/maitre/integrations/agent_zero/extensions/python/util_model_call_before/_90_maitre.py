"""Has a call to the utility model wait its turn."""

from typing import Any

from helpers.extension import Extension

from maitre.integrations.agent_zero.model import wrap


class MaitreUtility(Extension):  # type: ignore[misc]
    async def execute(self, call_data: dict[str, Any], **_: object) -> None:
        wrap(self.agent, call_data, utility=True)
