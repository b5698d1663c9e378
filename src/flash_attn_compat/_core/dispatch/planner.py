"""From a request to its plan. A plan is looked up first, and only a miss is checked and routed.

The key is the call's form. Its lengths are checked whenever they differ from those of that form's last call.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from ..checks import check_device
from . import first_use
from .backend import Backend
from .cache import Cache
from .fields import Spec, flat, replaced
from .forms import Reader
from .router import BACKEND_NAMES, Choice, Route, check_route, choose, warn_if_incomplete, warn_if_unfused
from .shortcuts import Description
from .tensors import without_autocast

# Named tuples. A request has at least the fields q, needs_grad and backend, and a method `label`.
Request = TypeVar("Request", bound=Any)
Facts = TypeVar("Facts", bound=Any)


class Plan(NamedTuple):
    """A call that has been checked and routed."""

    backend: Any
    kernel: Any

    def forward(self, request: Any) -> Any:
        if self.backend.ignores_autocast:
            return self.kernel.forward(request)
        return without_autocast(request.q, self.kernel.forward, request)


class _Form(NamedTuple):
    checks: tuple[Callable[[Any], None], ...]
    plans: dict[tuple[Any, ...], Cache[Plan]]  # by the backends that were asked, and then by their regimes


class Planner(Reader, ABC, Generic[Request, Facts]):
    miniature_type: ClassVar[Any]  # for the first-use check, if a backend is ever `unproven`
    warns: ClassVar[bool] = True  # when a call gets no fused kernel

    def __init__(self) -> None:
        super().__init__()
        self.backends: Sequence[Any] = ()
        self._forms: Cache[_Form] = Cache()  # by form and traits
        self._latest: Cache[tuple[Hashable, _Form]] = Cache()  # by form: the lengths that last passed its checks

    @abstractmethod
    def check(self, facts: Facts) -> None:
        """Raise for bad dtypes, options and shapes. The devices have been checked, and the lengths will be."""

    @abstractmethod
    def is_empty(self, request: Request) -> bool:
        """Whether there is nothing to compute. Vendors' kernels reject such calls, so the reference takes them."""

    def pin(self, call: Any) -> str:
        return flat(call)["backend"]

    def traits(self, request: Request) -> Hashable:
        """What belongs to the form, though it is read from the axes in `lengths`."""
        return self.is_empty(request)

    def use(self, *backends: Backend[Facts]) -> None:
        """Take these backends, in order of preference. The last is the reference, which serves every call."""
        self.backends = backends
        BACKEND_NAMES.extend(backend.name for backend in backends if backend.name not in BACKEND_NAMES)
        self.forget_plans()

    @property
    def reference(self) -> Any:
        return self.backends[-1]

    def forget_plans(self) -> None:
        """For when a backend's availability changes."""
        self._forms.clear()
        self._latest.clear()

    def facts(self, request: Request) -> Facts:
        specs = {name: Spec(x.shape, x.dtype, x.device) for name, x in self.tensors(request).items()}
        return self.facts_type._make(replaced(request, **specs))

    def plan(self, request: Request, description: Description | None = None) -> Plan:
        """For a request that has been admitted and is about to run. Describing it checks its memory."""
        key, lengths, _ = description or self.describe(request, False, admitted=True)  # type: ignore[misc]
        checked, form = self._latest.get(key) or (None, None)
        if form is None or lengths != checked:
            whole = key, self.traits(request)
            form = self._forms.get(whole) or self._forms.keep(whole, _Form(self.check_whole(self.facts(request)), {}))
            for check in form.checks:
                check(request)
            self._latest.keep(key, (lengths, form))
        for backends in tuple(form.plans):  # another thread may add one
            if plan := form.plans[backends].get(backends and _regimes(backends, request)):
                return plan
        plan, asked = self.choose_plan(self.facts(request), self.is_empty(request))
        return plan if asked is None else form.plans.setdefault(asked, Cache()).keep(_regimes(asked, request), plan)

    def route(self, request: Request) -> Route:
        facts = self.facts(request)
        self.check_whole(facts)
        (backend, route, _), verdict = self._choose(facts)
        return route if backend is None else replace(route, details=(*backend.details(facts), *verdict.failures))

    def check_whole(self, facts: Facts) -> tuple[Callable[[Any], None], ...]:
        """Returns the checks that each later call of this form must pass again."""
        self.check_devices(facts)
        self.check(facts)
        given = (self.lengths[name].check for name in self.tensors(facts) if name in self.lengths)
        checks = tuple(dict.fromkeys(filter(None, given)))
        for check in checks:
            check(facts)
        return checks

    def check_devices(self, call: Any) -> None:
        for name, x in self.tensors(call).items():
            check_device(call.label(name), x, call.q.device)

    def _choose(self, facts: Facts, is_empty: bool = False) -> tuple[Choice, first_use.Verdict]:
        failed: dict[str, Sequence[str]] = {}
        while True:
            choice = choose(self.backends, facts, self.pin(facts), failed)
            if choice.backend is None or is_empty:
                return choice, first_use.Verdict(self.reference)
            if (verdict := first_use.verdict(self, choice.backend, facts)).candidate is not None:
                return choice, verdict
            failed[choice.backend.name] = verdict.failures

    def choose_plan(self, facts: Facts, is_empty: bool = False) -> tuple[Plan, tuple[Any, ...] | None]:
        """Also returns the backends on whose regimes the plan depends, or None if it holds for this call alone."""
        (backend, route, asked), verdict = self._choose(facts, is_empty)
        check_route(route, self.pin(facts))
        if self.warns and not route.pinned:
            warn_if_unfused(route, facts.q.device)
            warn_if_incomplete(self.backends, facts.q.device)
        plan = Plan(self.reference if is_empty else backend, verdict.candidate.kernel(facts))
        return plan, asked if verdict.final else None


def _regimes(backends: tuple[Any, ...], request: Any) -> Hashable:
    return tuple([backend.regime(request) for backend in backends])
