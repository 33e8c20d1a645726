"""Tracks the LauncherConfigs, their revisions, and which one has another's next template."""

from msgspec import structs

from controller.launcher.kai import staged_gang
from controller.model import names
from controller.model.configs import Config
from controller.model.names import Ref
from controller.state.counting import either, index, put
from controller.state.history import History, Rollout, StagedHash
from controller.state.options import Options
from controller.state.revisions import DryRun, Revision, revise


class Templates:
    def __init__(self, options: Options, history: History) -> None:
        self.configs: dict[Ref, Config] = {}
        self.revisions: dict[Ref, Revision] = {}
        """A next config's revision is built under its live config's name and UID."""
        self.existing: dict[str, set[str]] = {}
        """The names of the configs in each namespace."""
        self._options, self._history = options, history
        self._next_configs: dict[Ref, set[str]] = {}  # by live config

    def next_of(self, live: Ref) -> Ref | None:
        """Returns the config that holds this one's next template, if there is exactly one."""
        candidates = self._next_configs.get(live, ())
        return Ref(live[0], min(candidates)) if len(candidates) == 1 else None

    def staging_of(self, live: Ref) -> Revision | None:
        """Returns the next config's revision, unless the live one has its template already."""
        config = self.next_of(live) if self._next_configs else None
        revision, current = self.revisions.get(config) if config else None, self.revisions.get(live)
        return revision if revision and current and revision.hash != current.hash else None

    def live_of(self, config: Ref) -> Ref:
        """Returns the config whose keys get the launchers of this one's template."""
        target = self.configs[config].options.next_for if config in self.configs else None
        return Ref(config[0], target) if target else config

    def apply(self, old: Config | None, new: Config | None, now: float) -> set[Ref]:
        """Indexes a change of a config. Returns the configs whose keys must be planned again."""
        ref = either(old, new).meta.ref
        put(self.configs, ref, new)
        if old and new and _inputs(old) == _inputs(new):
            return set()
        index(self.existing, ref[0], ref[1], new is not None)
        related = {ref}
        for config, present in ((old, False), (new, True)):
            if config and (target := config.options.next_for):
                in_use = present and config.meta.deletion_timestamp is None
                index(self._next_configs, Ref(ref[0], target), ref[1], in_use)
                related.add(Ref(ref[0], target))
        lives = {*related, *(live for live in self._history.staged if live[0] == ref[0])}
        related |= {Ref(ref[0], n) for live in related for n in self._next_configs.get(live, ())}

        # Live ones go first, as a promotion takes over the dry run of the next template.
        in_order = sorted(related, key=lambda each: self.live_of(each) != each)
        changed = {each for each in in_order if self._revise(each, now)}
        changed |= {self.live_of(each) for each in changed}
        changed |= {live for live in lives if self.update_staged(live, now)}
        is_rewired = not (old and new and old.options.next_for == new.options.next_for)
        return changed | (related if is_rewired else set())

    def set_dry_run(self, config: Ref, dry_run: DryRun) -> None:
        self.revisions[config] = structs.replace(self.revisions[config], dry_run=dry_run)
        self._history.touch()

    def update_staged(self, live: Ref, now: float) -> bool:
        """Brings the hashes that count as staged up to date. Returns whether they changed."""
        before, current = self._history.staged.get(live, {}), self.revisions.get(live)
        after = {}
        for digest, staged in before.items() if current else ():
            # A relist may skip a promotion. If it did, these launchers are old ones by now.
            if current and current.hash not in ("", staged.live_hash):
                continue
            holder = self.revisions.get(Ref(live[0], staged.next_config))
            # An error in the next config changes nothing.
            in_error = holder and holder.options.is_next and holder.malformed
            formers = self._history.former_templates.get(live, ())
            # Launchers of a template that was live before count as old again, to allow a rollback.
            if not in_error and any(each.template_hash == digest for each in formers):
                continue
            if staged.until is None and not in_error:
                staged = structs.replace(staged, until=now + self._options.policy_grace)
            after[digest] = staged
        for name in sorted(self._next_configs.get(live, ())):
            revision = self.revisions.get(Ref(live[0], name))
            if current and revision and revision.hash not in ("", current.hash):
                after[revision.hash] = StagedHash(name, current.hash)
        if after == before:
            return False
        put(self._history.staged, live, after or None)
        self._history.touch()
        return True

    def _revise(self, ref: Ref, now: float) -> bool:
        config, previous = self.configs.get(ref), self.revisions.get(ref)
        # While a config is being deleted, the garbage collector would undo each create.
        if config is None or config.meta.deletion_timestamp is not None:
            revision = None
        elif config.options.is_next:
            revision = self._revise_next(config, previous)
        else:
            revision = revise(config, previous, self._options)
            promoted = self.revisions.get(self.next_of(ref) or ref)
            if revision.untried and promoted and promoted.hash == revision.hash:
                revision = structs.replace(revision, dry_run=promoted.dry_run)
        put(self.revisions, ref, revision)

        digest = revision.hash if revision else ""
        if revision is None and previous:
            self._history.forget_config(ref)
        if digest != (previous.hash if previous else ""):
            self._history.end_refusals_of(ref)
            if revision and previous and not revision.options.is_next:
                self._history.replaced_template(ref, previous.hash, digest, now)
            if revision and digest and (previous or revision.options.is_next):
                self._history.rollouts[ref] = Rollout(digest, now)
            self._history.touch()
        return revision != previous

    def _revise_next(self, config: Config, previous: Revision | None) -> Revision:
        options, path = config.options, f"metadata.annotations[{names.NEXT_FOR}]"
        ref = Ref(config.meta.namespace, options.next_for or "")
        live = self.configs.get(ref)
        if error := options.errors.get(names.NEXT_FOR):
            return Revision(None, error=error, options=options)
        if live is None or live.meta.deletion_timestamp is not None:
            error = f'{path}: LauncherConfig "{ref[1]}" does not exist'
            return Revision(None, error=error, options=options)
        if live.options.is_next:
            error = f'{path}: "{ref[1]}" is itself a next config; name the live one'
            return Revision(None, error=error, options=options)

        revision = revise(structs.replace(config, meta=live.meta), previous, self._options)
        if (template := revision.template) and template.gang:
            gang = staged_gang(template.gang, template.hash)
            revision = structs.replace(revision, template=structs.replace(template, gang=gang))
        if rivals := sorted(self._next_configs[ref] - {config.meta.name}):
            error = f'{path}: "{rivals[0]}" is a next config for "{ref[1]}" too; keep one of them'
            return structs.replace(revision, error=error)
        return revision


def _inputs(config: Config) -> object:
    meta = config.meta
    return config.pod_template, config.error, meta.uid, meta.annotations, meta.deletion_timestamp
