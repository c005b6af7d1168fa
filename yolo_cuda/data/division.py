"""Which photos training learns from and which it validates on, so that no photo or copy of one does both."""

from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import NamedTuple

from yolo_cuda.data.catalog import Catalog, Part
from yolo_cuda.data.formats.splits import UNSPLIT
from yolo_cuda.data.holdout import hold_out
from yolo_cuda.data.identity import origin_id, twin_groups
from yolo_cuda.data.records import Problem, Record, counted, have_boxes, listed, warning
from yolo_cuda.data.scan import Scanner
from yolo_cuda.data.seen import SeenPhotos
from yolo_cuda.data.source import Source

_UNSORTED = (UNSPLIT, "default")  # the latter is CVAT's name for what is in no subset


class Roles(NamedTuple):
    """What each part of a dataset is for."""

    pool: list[Part]  # to train on
    divided: list[Part]  # those of the pool that have no validation split, so that a fifth of them is held out
    val: list[Part]


def assign_roles(catalog: Catalog) -> Roles:
    pool = [Part(source, split) for source in catalog.sources for split in _training_splits(source)]
    val = catalog.parts_named("val")
    if not pool:
        pool = val or catalog.parts_named("test")
        return Roles(pool, pool, [])
    with_pool = _families(part.source for part in pool)
    if any(with_pool.isdisjoint(_families([part.source])) for part in val):
        return Roles(pool, [], val)  # validation photos that come without training photos are meant for all
    with_val = _families(part.source for part in val)
    with_train = _families(part.source for part in pool if part.split in ("train", "trainval"))

    def has_val(part: Part) -> bool:
        family = _families([part.source])
        return not with_val.isdisjoint(family) and (part.split not in _UNSORTED or with_train.isdisjoint(family))

    return Roles(pool, [part for part in pool if not has_val(part)], val)


def _training_splits(source: Source) -> list[str]:
    if own := [name for name in ("train", "trainval") if name in source.splits]:
        return [own[0], *(name for name in _UNSORTED if name in source.splits)]
    return [name for name in source.splits if name not in ("val", "test")]


def _families(sources: Iterable[Source]) -> set[Hashable]:
    """Sources share their splits if they lie in one folder, or were found together and have one format."""
    return {key for source in sources for key in (source.path, (source.given, source.format))}


class Division:
    """Makes the training and the validation records. `seen` is what the starting weights have trained on."""

    def __init__(self, catalog: Catalog, roles: Roles, scanner: Scanner, problems: list[Problem]) -> None:
        self._catalog, self._roles, self._scanner, self._problems = catalog, roles, scanner, problems
        self._held_out: dict[SeenPhotos | None, set[Path]] = {}

    def train(self, seen: SeenPhotos | None) -> list[Record]:
        pool = self._catalog.records(self._roles.pool)
        self._scanner.inspect("train", pool)  # now, so that the ids below need no reading of their own
        held, leaks = self.held_out(seen), self.leaks()
        records = [record for record in pool if record.photo not in held]
        if not have_boxes(record for record in records if record.photo not in leaks):
            # If even the paths are all the same, the user means to overfit.
            val = {record.photo.resolve() for record in self._catalog.records(self._roles.val)}
            leaks = {record.photo for record in records if record.photo.resolve() in val}
        rest = [record for record in records if record.photo not in leaks]
        if rest:
            self._note_leaks(leaks)
        return rest or records

    def val(self, seen: SeenPhotos | None) -> list[Record]:
        own, held = self._catalog.records(self._roles.val), self.held_out(seen)
        self._scanner.inspect("val", own)
        if seen:
            own = self._unseen(own, seen)
        return own + [record for record in self._catalog.records(self._roles.divided) if record.photo in held]

    def unused(self) -> dict[Part, list[Record]]:
        """The photos that only further splits list, such as a `trainval` beside `train`."""
        roles, unused = self._roles, {}
        for source in self._catalog.sources:
            parts = [Part(source, split) for split in source.splits]
            if further := [part for part in parts if part.split not in ("val", "test") and part not in roles.pool]:
                known = {record.photo for record in self._catalog.records(set(parts) - set(further))}
                for part in further:
                    unused[part] = [record for record in self._catalog.records([part]) if record.photo not in known]
                    known.update(record.photo for record in unused[part])
        return {part: records for part, records in unused.items() if records}

    def held_out(self, seen: SeenPhotos | None) -> set[Path]:
        if seen not in self._held_out:
            self._held_out[seen] = self._hold_out(seen) if self._roles.divided else set()
        return self._held_out[seen]

    def _hold_out(self, seen: SeenPhotos | None) -> set[Path]:
        ids = self._scanner.ids(self._catalog.records(self._roles.pool))
        groups = dict(zip(ids, twin_groups(ids.items()), strict=True))
        pools: dict[Hashable, list[Record]] = {}
        for part in self._roles.divided:
            key = part.source.given, part.source.format, part.split
            pools.setdefault(key, []).extend(self._catalog.records([part]))
        whole = self._catalog.records(set(self._roles.pool) - set(self._roles.divided))
        barred = {groups[photo] for photo in (*self.leaks(), *(record.photo for record in whole))}
        learnt = {groups[photo] for photo in ids if seen and seen.has_trained_on_twin(photo, ids[photo])}
        # Validating on known photos, which `Dataset.note_overlap` warns of, is better than not training at all.
        apart = {photo: number for number, photo in enumerate(ids)}
        for keys, ruled_out in ((groups, barred | learnt), (groups, barred), (apart, set())):
            chosen = hold_out(list(pools.values()), keys, ruled_out)
            held = [record for pool in pools.values() for record in pool if keys[record.photo] in chosen]
            if self._roles.val or have_boxes(held):
                break
        return {record.photo for record in held}

    def leaks(self) -> set[Path]:
        """The photos of the pool that have a twin in a validation split, or in another source's test split."""
        tests = self._catalog.parts_named("test") if len(self._catalog.sources) > 1 else []
        owners: dict[int, set[Part]] = {}
        for part in (*self._roles.val, *(part for part in tests if part not in self._roles.pool)):
            for photo, content in self._scanner.ids(part.source.listed(part.split)).items():
                for key in filter(None, (content, origin_id(photo))):
                    owners.setdefault(key, set()).add(part)
        leaks = set()
        for part in self._roles.pool if owners else ():
            # Roboflow splits before it copies, so within one export a shared name is only a namesake.
            own_test, own_val = {Part(part.source, "test")}, {Part(part.source, "val")}
            own = own_test if part in self._roles.divided else own_test | own_val
            for photo, content in self._scanner.ids(self._catalog.records([part])).items():
                if owners.get(content, own_test) - own_test or owners.get(origin_id(photo) or 0, own) - own:
                    leaks.add(photo)
        return leaks

    def _note_leaks(self, leaks: set[Path]) -> None:
        for part in self._roles.pool if leaks else ():
            if photos := [record.photo.name for record in self._catalog.records([part]) if record.photo in leaks]:
                cause = f"{len(photos):,} photos of {part.split} are also in val or test, or have a copy there"
                self._problems.append(
                    warning(f"{part.source.path}: {cause}, so they are not trained on: {listed(photos)}")
                )

    def _unseen(self, records: list[Record], seen: SeenPhotos) -> list[Record]:
        ids = self._scanner.ids(records)
        rest = [record for record in records if not seen.has_trained_on(ids[record.photo])]
        if len(rest) < len(records):
            has_rest = have_boxes(rest)
            cause = f"the starting weights have trained on {counted(len(records) - len(rest), 'photo')} of val"
            outcome = "which validation leaves out" if has_rest else "so AP there is too high"
            self._problems.append(warning(f"{self._roles.val[0].source.path}: {cause}, {outcome}"))
            return rest if has_rest else records
        return records
