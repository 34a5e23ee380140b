"""Says in words what a head samples on an input, what runs once, and what takes the rest."""

from collections.abc import Iterator

from torch import nn

from .capture.bind import Knowledge
from .capture.bound import Bound
from .capture.interceptor import Site
from .capture.switches import Kind
from .core.masks import Masks
from .core.moments import Request
from .core.tolerance import Rule
from .graph.graph import Drop, draws
from .run.route import GraphRoute
from .run.subsets import Subsets
from .run.whole import Whole

MOST_NAMES = 12


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _sources(
    bound: Bound, knowledge: Knowledge, names: dict[nn.Module, str], live: set[int]
) -> Iterator[tuple[str, ...]]:
    trace = bound.done.mode.trace
    kinds = {switch: knowledge.verdict(switch).kind for switch in trace.reads}
    optional = [one for one, kind in kinds.items() if kind not in (Kind.DROPOUT, Kind.TRAINING)]
    drawing = {one.module(): kinds[one].value for one in optional if trace.reads[one]}

    def row(site: Site, owners: tuple[nn.Module, ...], state: str) -> tuple[str, ...]:
        owner, operation = owners[0] if owners else bound.call.module, site.operation
        if not isinstance(operation, Drop):
            return names[owner], f"{drawing.get(owner, 'noise')} ({site.name})", "own", state
        rate = f"{round(operation.rate, 4) or operation.rate or site.own_rate:g}"
        return names[owner], "dropout added by p" if site.added else site.name, rate, state

    for index, site in trace.sites():
        state = "sampled" if trace.events[index].results[0] in live else "off: it reaches no output"
        yield row(site, trace.owners[index], state)
    for site, owners in trace.skipped:
        if site.own_rate or not site.is_inside_layer:
            yield row(
                site, owners, "off: it is switched off" if site.own_rate else "off: its rate is 0"
            )
    for switch in optional:
        if not trace.reads[switch] and (module := switch.module()) is not None:
            how = "p turns it off" if kinds[switch] is Kind.LAYER else "name it in p to turn it on"
            yield names[module], kinds[switch].value, "own", f"off: {how}"


def _once(bound: Bound, names: dict[nn.Module, str], live: set[int]) -> str:
    if bound.slow:
        return "nothing"
    trace = bound.done.mode.trace
    drawn = [trace.events[index].results[0] for index, _ in trace.sites()]
    sampled = trace.descendants(drawn) & live
    is_sampled = [not sampled.isdisjoint(event.results) for event in trace.events]
    mixed = {one for owners, own in zip(trace.owners, is_sampled) if own for one in owners}
    whole = [[one for one in owners if one not in mixed][-1:] for owners in trace.owners]
    found = list(dict.fromkeys(names[own[0]] for own in whole if own))
    listed = ", ".join(found[:MOST_NAMES]) + (", ..." if len(found) > MOST_NAMES else "")
    count = f"{is_sampled.count(False)} of {len(is_sampled)} operations"
    return f"{count}, with all of {listed}" if found else count


def _route(route: GraphRoute | None, obstacle: str, masks: Masks, request: Request) -> str:
    if route is None:
        return f"the whole module, once for each sample, because {obstacle}"
    if not any(draws(node.operation) for node in route.graph.nodes):
        return "nothing, since no dropout is on"
    program = route.program(masks.shared, request)
    if program.whole:
        x, *tensors = operands = program.whole.operands(route.tensors)
        return program.whole.job(operands, masks.shared, request).describe(x, tensors, masks)
    obstacle = obstacle or route.obstacle(masks.shared, request)
    assert not isinstance(program.runner, Whole)
    return program.runner.describe() + (
        f"; it is not fused, because {obstacle}" if obstacle else ""
    )


def _stopping(route: GraphRoute | None, rule: Rule, request: Request) -> str:
    if route and Subsets(route.graph, route.tensors, request.samples).axes:
        return f"Stops early at tolerance={rule.tolerance!r}: each row by itself"
    return (
        f"Stops early at tolerance={rule.tolerance!r}: all rows together, since this call does not "
        "show them to be independent"
    )


def explanation(
    bound: Bound,
    knowledge: Knowledge,
    direct: GraphRoute | None,
    masks: Masks,
    request: Request,
    rule: Rule | None,
) -> str:
    """`bound` has the modules in its trace. `direct` is the route that a call takes instead."""
    if bound.route is None:
        return "With these arguments the module stops before its last layer. Nothing is sampled."
    names = {module: name or "(the module)" for name, module in bound.call.module.named_modules()}
    tracer = bound.done.mode
    live = tracer.trace.possible_ancestors(map(tracer.value_of, bound.plain_outputs()))
    sources = list(dict.fromkeys(_sources(bound, knowledge, names, live)))
    route = _route(direct or bound.replay, "" if direct else bound.obstacle, masks, request)
    return "\n".join(
        [
            "Randomness:",
            *_table([("module", "kind", "rate", "state"), *sources]),
            f"Runs once: {_once(bound, names, live)}",
            f"Runs for {'at most ' * bool(rule)}{request.samples} samples: {route}",
            *([_stopping(direct or bound.replay, rule, request)] if rule else []),
        ]
    )
