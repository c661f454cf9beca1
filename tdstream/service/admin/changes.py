"""Creating a stream and changing its spec, without ever overwriting what its stored data depends on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from tdstream.errors import ConflictError, ServiceError
from tdstream.service.admin.pinning import pinned
from tdstream.service.admin.stored_spec import stored_text
from tdstream.service.manifest import Manifest, Stall
from tdstream.service.plan import MEGABYTE, Plan
from tdstream.service.publishing.subscription import note_failure
from tdstream.spec import Spec
from tdstream.store.catalog import Catalog, ModelRecord, Record
from tdstream.store.estimates import Estimates
from tdstream.store.log import Log, Position
from tdstream.store.revisions import Revisions
from tdstream.store.server import random_id
from tdstream.store.settings import check_servers

_FIXED = ("states", "terminal_states", "state_size", "state", "actions", "rewards", "shards")


def create(catalog: Catalog, spec: Spec) -> Plan:
    spec.check_memory()
    check_servers(catalog.shards(_record(spec, None)))
    while (record := catalog.get(spec.name)) is None:
        catalog.swap(spec.name, None, _record(spec, None))
    if record.state in ("restoring", "deleting"):
        raise ConflictError(f"stream {spec.name} is part way through {record.state}; wait, or delete it")
    plan = Plan(catalog, record)
    _check_compatible(plan.spec, spec)
    for key in _differences(plan.spec, spec):
        raise ConflictError(
            f"{key}: stream {spec.name} exists and differs here; use a new name, or make it match with "
            "`tdstream create --update SPEC` or client.update(spec)"
        )
    if record.state == "creating":
        catalog.furnish(record)
        for shard in plan.shards:
            Log(shard).look()  # makes the log, so that even its first deletion shows
        catalog.swap(spec.name, record, replace(record, state="ready"))
    return change(plan, lambda stored: stored.model_copy(update=_preferences(spec)))


def _differences(stored: Spec, spec: Spec) -> Iterator[str]:
    """The keys that only `update` may change. A size that the spec leaves out is no difference."""
    if stored.models.keys() != spec.models.keys():
        yield "models"
    for name in spec.models:
        old, new = stored.table_of(name), spec.table_of(name)
        yield from (f"models.{name}.{key}" for key in new if old[key] != new[key])
    for key in ("retain_mb", "history_mb"):
        if key in spec.model_fields_set and getattr(stored, key) != getattr(spec, key):
            yield key


def _preferences(spec: Spec) -> dict[str, object]:
    """The settings that no stored data depends on. By now the models can differ only in their ridge."""
    return {
        "columns": spec.columns,
        "backlog_mb": spec.backlog_mb,
        "publish_seconds": spec.publish_seconds,
        "models": spec.models,
        "bounds": spec.bounds,
        "watch": spec.watch,
    }


def change(plan: Plan, edit: Callable[[Spec], Spec], force: bool = False) -> Plan:
    """Applies `edit` to the stored spec, and again if someone else changed that first."""
    catalog = plan.catalog
    while True:
        plan = plan.latest()
        old, spec = plan.record, edit(plan.spec)
        _check_compatible(plan.spec, spec)
        if (new := _revised(plan, spec)) == old:
            return plan
        spec.check_memory()
        added = set(new.models.values()) - set(old.models.values())
        with ExitStack() as stack:
            if discarded := _discarded(plan, spec):
                pin = stack.enter_context(pinned(plan))
                if plan.latest() is not plan:
                    continue
                for name in () if force else discarded:
                    _refuse_loss(plan, name, name in spec.models, pin.manifests)
            catalog.add_models(old.name, added)
            if catalog.swap(old.name, old, new):
                catalog.drop_models(old.name, set(old.models.values()) - set(new.models.values()))
                _outdate_estimates(plan, spec)
                return Plan(catalog, new, plan.lineages)
        catalog.drop_models(old.name, added)


def _changed_tables(plan: Plan, spec: Spec) -> list[str]:
    return [
        name for name in spec.models if name in plan.spec.models and spec.table_of(name) != plan.spec.table_of(name)
    ]


def _discarded(plan: Plan, spec: Spec) -> list[str]:
    """The models whose sums the change lets go of. Going back to the table that still serves costs nothing."""
    rebuilt = [name for name in _changed_tables(plan, spec) if not plan.serves_table(name, spec.table_of(name))]
    return [name for name in plan.spec.models if name in rebuilt or name not in spec.models]


def _refuse_loss(plan: Plan, name: str, is_rebuilt: bool, manifests: Sequence[Manifest]) -> None:
    if (variant := plan.serving(name)) and (gone := sum(each.rows_gone(variant) for each in manifests)):
        learned = sum(each.state_of(variant).transitions for each in manifests)
        cure = "Add the changed model under a new name, which keeps both" if is_rebuilt else "Keep it"
        raise ConflictError(
            f"models.{name}: nothing was changed, because {gone:,} of the {learned:,} rows that this model has learned "
            f"have left the log, and could not be learned again. {cure}; or give force (--force), and lose them"
        )


def _revised(plan: Plan, spec: Spec) -> Record:
    old, new, changed = plan.record, _record(spec, plan.record), _changed_tables(plan, spec)
    revision, revisions = old.revision + bool(changed), dict[str, Revisions]()
    for name, model in new.models.items():
        own = plan.revisions(name) if name in old.models else Revisions(revision, revision)
        if name in changed:
            own = own._replace(wanted=revision, first_table=own.first_table or plan.spec.table_of(name))
        revisions |= {model.id: own} if own != Revisions() else {}
    bounds = old.bounds
    if (table := spec.bounds or {}) != (bounds[-1][1] if bounds else {}):
        bounds = [*bounds, [int(1000 * Log(plan.shards[0]).look().now), table]]
    text = old.spec if spec.to_stored() == plan.spec.to_stored() else new.spec  # another release may have written it
    return replace(new, spec=text, revision=revision, revisions=revisions, forgotten=old.forgotten, bounds=bounds)


def _outdate_estimates(plan: Plan, spec: Spec) -> None:
    """A failure that answers no request makes a learner solve again, and meanwhile marks the estimate as stale."""
    for name in plan.spec.models.keys() & spec.models.keys():
        estimates = Estimates(plan.shards[0], plan.record.models[name].id)
        before, after = plan.spec.solving_options(name), spec.solving_options(name)
        changed = [key for key in after if before[key] != after[key]]
        posted = estimates.posted()
        if (changed and posted.failure) or ((changed or plan.spec.watch != spec.watch) and posted.version):
            what = f"its {changed[0]} has" if changed else "the watched states have"
            stall = Stall.of(ServiceError(f"{what} changed, and it has not been solved since"))
            note_failure(estimates, "", stall, [Position()] * len(plan.shards))


def _check_compatible(stored: Spec, spec: Spec) -> None:
    for key in _FIXED:
        if getattr(stored, key) != getattr(spec, key):
            raise ConflictError(
                f"{key}: stream {spec.name} exists with {getattr(stored, key)!r:.80}, which cannot change; "
                "use a new name, or delete the stream"
            )
    if list(stored.state or ()) != list(spec.state or ()):
        raise ConflictError(
            f"state: stream {spec.name} exists with its columns in the order {', '.join(stored.state or ()):.200}, "
            "which cannot change; list them in that order"
        )
    for name in stored.models.keys() & spec.models.keys():
        if (algorithm := stored.models[name].algorithm) != spec.models[name].algorithm:
            raise ConflictError(
                f"models.{name}.algorithm: stream {spec.name} has this model as {algorithm}; add the other under a "
                "new name, and it will learn what is retained"
            )
        if spec.columns.silence and stored.solving_options(name).get("censored"):
            raise ConflictError(
                f"columns.silence: rows that stream {spec.name} already has would lack their silence, and the gain of "
                f"model {name} would be wrong; push the log to a new stream, or delete this one first"
            )


def _record(spec: Spec, old: Record | None) -> Record:
    kept = old.models if old else {}
    models = {name: kept.get(name) or ModelRecord(random_id(), model.algorithm) for name, model in spec.models.items()}
    identity, state = (old.id, old.state) if old else (random_id(), "creating")
    sizes, bounds = (spec.shards, int(spec.backlog_mb * MEGABYTE)), [[0, spec.bounds]] if spec.bounds else []
    return Record(spec.name, identity, stored_text(spec), *sizes, models, state, bounds=bounds)
