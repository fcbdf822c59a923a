"""The guards of one compiled function. While all guards hold, retracing gives the same graph."""

from collections.abc import Callable, Collection, Iterable

from ..engine import Unreplayable
from ..modules.variables import Variable
from .guard_builder import GuardBuilder
from .guards import Guard, Slot

_MAX_INTERPRETED_CALLS = 8  # compiling the check costs about as much as 100 interpreted calls


class GuardSet:
    """Guards on everything that a call of `methods` on `roots` can read.

    The values of `variables` are inputs of the compiled function, so they may change. The
    constructor raises `Unreplayable` if the code can read something that cannot be guarded.
    """

    def __init__(
        self,
        roots: Collection[object],
        methods: Iterable[str],
        variables: Collection[Variable] = (),
    ) -> None:
        self._builder = builder = GuardBuilder(roots, methods, variables)
        self._guards = builder.guards
        self._removed_slots: set[tuple[int, str]] = set()
        #: Whether any reachable function lies outside the packages that are declared stateless.
        self.has_user_code = builder.has_user_code
        #: Whether the code assigns only local variables and reads only immutable values.
        self.is_arithmetic = builder.is_arithmetic
        self._reset_check()

    def is_valid(self) -> bool:
        """Return whether every guard holds. This runs on each `step` and `predict` call."""
        try:
            return self._compiled_check() if self._compiled_check else self._interpret_check()
        except LookupError, AttributeError, ValueError:  # a key, attribute or cell was deleted
            return False

    def require_cheap(self, row_count: int) -> None:
        """Raise `Unreplayable` if `is_valid` would take longer than numpy on `row_count` rows."""
        costs = [cost for cost in self._builder.costs if self._is_guarded(cost[1].slot)]
        if sum(byte_count for byte_count, _, _ in costs) > 100_000 + 1000 * row_count:
            _, source, value = max(costs, key=lambda cost: cost[0])
            description = source.describe(value)
            raise Unreplayable(
                f"guarding {description} on every call would be slower than eager execution; store "
                "large arrays in a Buffer"
            )

    def find_failures(self) -> list[Guard]:
        """Return the guards whose values have changed."""
        return [guard for guard in self._guards if guard.has_changed()]

    def restore_values(self) -> list[Guard]:
        """Undo changes to guarded variables and containers, and return the guards that failed."""
        failures = self.find_failures()
        for guard in failures:
            if guard.restore:
                guard.restore(guard.expected)
        return failures

    def can_reach(self, obj: object) -> bool:
        """Return whether the code can access `obj`."""
        return id(obj) in self._builder.visited

    def is_private(self, slot: Slot) -> bool:
        """Return whether the code can access the contents of `slot` only through that attribute."""
        return slot.key not in self._builder.aliased_slots

    def replace_guards(self, slots: Collection[Slot], others: Iterable[Guard]) -> None:
        """Remove the guards of `slots`, and add `others`.

        Raises `Unreplayable` if another attribute has an array that cannot be guarded.
        """
        keys = {slot.key for slot in slots}
        self._removed_slots |= keys
        retained = [guard for guard in self._guards if not (guard.slot and guard.slot.key in keys)]
        self._guards = [*retained, *others]
        self._reset_check()
        for slot, error in self._builder.deferred_errors:
            if self._is_guarded(slot):
                raise error

    def _is_guarded(self, slot: Slot | None) -> bool:
        return slot is None or slot.key not in self._removed_slots

    def _reset_check(self) -> None:
        # The length of each namespace detects added attributes, such as an overridden method.
        self._lengths = [*map(len, self._builder.namespaces)]
        self._call_count = 0
        self._compiled_check: Callable[[], bool] | None = None

    def _interpret_check(self) -> bool:
        self._call_count += 1
        if self._call_count > _MAX_INTERPRETED_CALLS:
            self._compiled_check = self._compile_check()
        lengths = [*map(len, self._builder.namespaces)]
        return lengths == self._lengths and not any(map(Guard.has_changed, self._guards))

    def _compile_check(self) -> Callable[[], bool]:
        """Compile all the guards into one Python expression, which is faster than a loop."""
        constants: dict[str, object] = {}

        def format_condition(template: str, *operands: object) -> str:
            names = [f"constant_{id(operand)}" for operand in operands]
            constants.update(zip(names, operands, strict=True))
            return template.format(*names)

        pairs = zip(self._builder.namespaces, self._lengths, strict=True)
        conditions = [format_condition("len({}) == {}", *pair) for pair in pairs]
        for guard in self._guards:
            template = "{}() == {}" if guard.by_value else "{}() is {}"
            template, *operands = guard.condition or (template, guard.read, guard.expected)
            conditions.append(format_condition(template, *operands))
        conjunction = " and ".join(dict.fromkeys(conditions)) or "True"
        return eval(f"lambda: True if {conjunction} else False", constants)  # branches directly
