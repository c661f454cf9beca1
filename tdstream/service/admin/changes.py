"""Creating a stream and changing its spec, without ever overwriting what its stored data depends on."""

from collections.abc import Callable
from dataclasses import replace

from tdstream.errors import ConflictError, ServiceError
from tdstream.service.manifest import Stall
from tdstream.service.plan import MEGABYTE, Plan
from tdstream.service.publishing.subscription import note_failure
from tdstream.spec import Spec
from tdstream.store.catalog import Catalog, ModelRecord, Record
from tdstream.store.estimates import Estimates
from tdstream.store.log import Log, Position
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
    if plan.spec.models.keys() != spec.models.keys() or plan.spec.retain_mb != spec.retain_mb:
        key = "retain_mb" if plan.spec.models.keys() == spec.models.keys() else "models"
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


def _preferences(spec: Spec) -> dict[str, object]:
    """The settings that no stored data depends on. By now the models can differ only in their ridge."""
    return {
        "columns": spec.columns,
        "backlog_mb": spec.backlog_mb,
        "publish_seconds": spec.publish_seconds,
        "models": spec.models,
    }


def change(plan: Plan, edit: Callable[[Spec], Spec]) -> Plan:
    """Applies `edit` to the stored spec, and again if someone else changed that first."""
    catalog = plan.catalog
    while True:
        plan = plan.latest()
        old, spec = plan.record, edit(plan.spec)
        _check_compatible(plan.spec, spec)
        if (new := _record(spec, old)) == old:
            return plan
        spec.check_memory()
        added = set(new.models.values()) - set(old.models.values())
        catalog.add_models(old.name, added)
        if catalog.swap(old.name, old, new):
            catalog.drop_models(old.name, set(old.models.values()) - set(new.models.values()))
            _outdate_estimates(plan, spec)
            return Plan(catalog, new, plan.lineages)
        catalog.drop_models(old.name, added)


def _outdate_estimates(plan: Plan, spec: Spec) -> None:
    """A failure that answers no request makes a learner solve again, and meanwhile marks the estimate as stale."""
    for name in plan.spec.models.keys() & spec.models.keys():
        estimates = Estimates(plan.shards[0], plan.record.models[name].id)
        if plan.spec.models[name].options.ridge != spec.models[name].options.ridge and estimates.posted().version:
            stall = Stall.of(ServiceError("its ridge has changed, and it has not been solved since"))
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
    given = Spec.from_stored(spec.to_stored()).models  # compared as stored: a tuple comes back as a list
    for name in stored.models.keys() & given.keys():
        old, new = (models[name].model_dump(by_alias=True) for models in (stored.models, given))
        for key in (key for key in old if old[key] != new[key] and key != "ridge"):
            raise ConflictError(
                f"models.{name}.{key}: stream {spec.name} has learned this model with {old[key]!r:.80}; "
                "give the changed model a new name, or remove the old one first"
            )


def _record(spec: Spec, old: Record | None) -> Record:
    kept = old.models if old else {}
    models = {name: kept.get(name) or ModelRecord(random_id(), model.algorithm) for name, model in spec.models.items()}
    identity, state = (old.id, old.state) if old else (random_id(), "creating")
    return Record(spec.name, identity, spec.to_stored(), spec.shards, int(spec.backlog_mb * MEGABYTE), models, state)
