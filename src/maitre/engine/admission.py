"""Asking the hooks whether a call may go. The first refusal wins, and leaves an audit row."""

import logging

from maitre.config.resolve import Config
from maitre.core.errors import CallError
from maitre.core.extensions import AdmissionHook, Call, Decision, admission_hooks
from maitre.engine.extensions import ExtensionError, load_hooks, name_of, run_extension
from maitre.engine.purse import Purse

log = logging.getLogger("maitre")


class Admission:
    def __init__(self, config: Config) -> None:
        self._configured = load_hooks(config)
        self._patience = config.file.server.hook_timeout
        self.failures: dict[str, str] = {}  # by hook, until it next answers

    async def admit(self, purse: Purse) -> None:
        """The budget's hook goes first, then the config's, the entry points' and the registered ones."""
        await purse.admit()
        if self._configured or admission_hooks:
            call = purse.call()
            for hook in [*self._configured, *(hook for hook in admission_hooks if hook not in self._configured)]:
                if not (decision := await self._ask(hook, call)).admit:
                    reason = str(decision.reason or "it gave no reason")[:1000].encode(errors="replace").decode()
                    error = CallError("admission_denied", f"Refused by {name_of(hook)}: {reason}", final=True)
                    raise purse.refused(error, name_of(hook))

    async def _ask(self, hook: AdmissionHook, call: Call) -> Decision:
        name = name_of(hook)
        try:
            decision = await run_extension(hook, call, patience=self._patience)
            if not isinstance(decision, Decision):
                raise ExtensionError(f"returned {type(decision).__name__}, not a maitre.Decision")
        except ExtensionError as error:
            problem = f"The hook {name} {error}, so calls are refused"
            if self.failures.get(name) != problem:
                log.error("%s", problem, exc_info=error.__cause__)
            self.failures[name] = problem
            return Decision(False, f"the hook {error}; `maitre logs` has the details")
        self.failures.pop(name, None)
        return decision
