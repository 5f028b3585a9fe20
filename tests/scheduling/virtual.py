"""A scheduler in virtual time."""

import math

from maitre.core.usage import Usage
from maitre.scheduling import messages as m
from maitre.scheduling.scheduler import Scheduler
from maitre.scheduling.settings import Settings
from maitre.scheduling.view import view


class Virtual:
    def __init__(self, **settings):
        self.scheduler = Scheduler(Settings(**{"slots": 1} | settings))
        self.now = 1000.0
        self.wake = math.inf
        self.effects = []
        self.granted = {}  # id: time, in order
        self.running = []

    def send(self, *events):
        effects, self.wake = self.scheduler.step(events, self.now)
        assert self.wake > self.now
        self.effects += effects
        for effect in effects:
            if isinstance(effect, m.Granted):
                self.granted[effect.ticket.id] = self.now
                self.running.append(effect.ticket.id)

    def arrive(self, *ids, **ticket):
        for id in ids:
            self.send(m.Arrive(m.Ticket(id, **ticket)))

    def finish(self, id=None, prompt=0, output=0, cached=None, **result):
        id = id or self.running[0]
        self.running.remove(id)
        self.send(m.Leave(id, m.Result(Usage(prompt, output, cached), answered=True, **result)))

    def sleep(self, seconds):
        end = self.now + seconds
        while self.wake <= end:
            self.now = self.wake
            self.send()
        self.now = end

    def drain(self):
        """Finish calls until none is left, and return the order of all grants."""
        while self.running or (self.scheduler.waiters and self.wake < math.inf):
            self.finish() if self.running else self.sleep(self.wake - self.now + 1e-9)
        return list(self.granted)

    def of(self, kind):
        return [effect for effect in self.effects if isinstance(effect, kind)]

    def view(self):
        self.send()
        return view(self.scheduler, self.now)
