"""The loaded kernels behind each plan, which every call on one device shares."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ptxwheel.fattn.launch.requests import attention_request, classifier_request, merge_request
from ptxwheel.fattn.planning.plan import Plan
from ptxwheel.loader.kernel import Kernel, Request


class Launchers(NamedTuple):
    attend: Callable[..., None]
    merge: Callable[..., None] | None


class Functions:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._loaded: dict[object, Launchers] = {}

    def load(self, plan: Plan, needed_next: Iterable[Request]) -> Launchers:
        """Assemble the plan's modules side by side, and `needed_next` too if that makes the caller wait."""
        merges = plan.merge_grid is not None
        key = plan.tile.module, plan.tile.slots, plan.features, merges, plan.classifies_mask
        if key not in self._loaded:
            requests = [attention_request(plan.tile, plan.features)]
            requests += [merge_request(plan.features.dtype)] if merges else []
            requests += [classifier_request(plan.features.mask)] if plan.classifies_mask else []
            modules = self.kernel.assemble(requests, expected=needed_next).wait()
            merge = modules[1].function("merge").launcher() if merges else None
            self._loaded[key] = Launchers(modules[0].function("attention").launcher(), merge)
        return self._loaded[key]
